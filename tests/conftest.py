import os
from itertools import groupby

import numpy as np
import pytest
import torch
from helpers import TEXT
from huggingface_hub import get_session
from huggingface_hub.constants import ENDPOINT, HF_HOME

from common import hub
from common.errors import Refusal


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for _, cases in groupby(items, lambda item: (item.path, item.originalname)):
        for case in list(cases)[1::2]:
            if case.get_closest_marker("every_other"):
                case.add_marker(pytest.mark.exhaustive)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)  # the tensors are tiny, and threads that spin make a busy machine crawl


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)  # downloads outlive the tests
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def tokens(tmp_path):
    """Bare token files, as nanoGPT writes them."""
    (folder := tmp_path / "tokens").mkdir()
    ids = np.frombuffer(TEXT.encode(), np.uint8).astype(np.uint16)
    ids[:1500].tofile(folder / "train.bin")
    ids[1500:].tofile(folder / "val.bin")
    return folder


def _hub_answers():
    try:
        get_session().head(ENDPOINT, timeout=10)
    except Exception:  # whatever the HTTP client raises when there is no answer
        return False
    return True


def _from_hub(name, *weights):
    try:
        hub.fetch(name, ["config.json", "generation_config.json", *hub.TOKENIZER_FILES, *weights])
    except Refusal as error:
        if os.environ.get("CI") or _hub_answers():  # then the fault may be ours
            raise
        pytest.skip(f"the hub is unreachable: {error}")
    return name


@pytest.fixture(scope="session")
def smollm():
    return _from_hub("HuggingFaceTB/SmolLM2-135M", "model.safetensors")


@pytest.fixture(scope="session")
def instruct():
    return _from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")


@pytest.fixture(scope="session")
def gpt2():
    return _from_hub("openai-community/gpt2")


@pytest.fixture(scope="session")
def gpt2_weights():
    return _from_hub("openai-community/gpt2", "model.safetensors")
