"""Finds a model's or a tokenizer's files: in a folder, or on the Hugging Face hub."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from common.errors import Refusal

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
_NANOGPT_NAMES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
Files = dict[str, bytes]


def fetch(name: str, files: list[str], commit: str | None = None) -> Path:
    """Returns the folder `name`, or else one with those `files` that the hub has for NAME or NAME@REVISION.

    The hub's folder is named after its commit. Pass that back for more files, as the model may change in between.
    """
    path = Path(name).expanduser()
    if path.exists():
        if not path.is_dir():
            raise Refusal(f"{name} is a file; name the model's folder")
        return path.resolve()  # a link such as `latest` may move on while the files are read
    if name.startswith(("/", ".", "~")) or name.partition("@")[0].count("/") > 1 or name.endswith(("/latest", "/best")):
        raise Refusal(f"there is no folder {name}")
    repository, _, revision = name.partition("@")
    repository = f"openai-community/{repository}" if repository in _NANOGPT_NAMES else repository
    from huggingface_hub import errors

    try:
        return _download(repository, ["config.json", "adapter_config.json", *files], commit or revision or None)
    except errors.GatedRepoError:
        raise Refusal(f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise Refusal(f"{repository} has no revision {commit or revision}") from None
    except Exception as error:  # the client's errors have no common base
        why = str(error).strip().partition("\n")[0][:200]
        raise Refusal(f"{name} is no folder here, and the hub does not have it or is out of reach ({why})") from None


def _download(repository: str, files: list[str], revision: str | None) -> Path:
    """If the hub does not answer, its cache is taken as it is. Whatever reads a file says so if that is missing."""
    from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache, utils

    try:
        listed = list_repo_files(repository, revision=revision)
    except Exception:
        for file in files:
            if isinstance(cached := try_to_load_from_cache(repository, file, revision=revision), str):
                return Path(cached).parent
        raise
    if not (present := [file for file in dict.fromkeys(files) if file in listed]):
        raise Refusal("it has none of a model's or a tokenizer's files")
    large = any(file.endswith(".safetensors") for file in present)
    with contextlib.nullcontext() if large else utils.disable_progress_bars(), ThreadPoolExecutor(8) as pool:
        folder = Path(hf_hub_download(repository, present[0], revision=revision)).parent
        list(pool.map(partial(hf_hub_download, repository, revision=folder.name), present[1:]))
    return folder


def read_files(folder: Path, names: tuple[str, ...] = TOKENIZER_FILES) -> Files:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def parse_json(data: bytes, name: object) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except ValueError as error:
        raise Refusal(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(f"{name} must hold a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Refusal(f"{path} is missing")
    return parse_json(path.read_bytes(), path)


def to_json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"
