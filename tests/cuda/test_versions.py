"""What must not depend on the versions of torch and transformers."""

import json

import published
import pytest
from helpers import ROOT

from checkpoint.folder import open_folder
from zoo import families, mathematics, stock


@pytest.mark.oldest
def test_a_stored_fingerprint_still_holds():
    (folder,) = (ROOT / "tests/stored/fingerprinted/modules").glob("step-*")
    then = json.loads((folder / "mathematics.json").read_text())["units"]
    now = mathematics.fingerprint(open_folder(str(ROOT / "tests/stored/format1/checkpoint")).model)
    assert len(then) == 3 and not mathematics.difference(then, now)


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["openai/gpt-oss-20b", "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3.5-122B-A10B"])
def test_a_stock_model_passes_for_one(name):
    config = published.CONFIGS[name]
    assert stock.computes(families.text_of(config), families.read_config(config, name))
