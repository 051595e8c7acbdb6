"""Fetches, compares and runs tokenizers. Each is kept as Hugging Face's files, so any checkpoint can carry one."""

import importlib.util
import json
import re
import tempfile
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from common import hub
from common.errors import Refusal
from data.fields import as_list

Tokenizer = Any  # a fast tokenizer from transformers, which takes seconds to import
_GENERIC = "PreTrainedTokenizerFast"


def _of_vocab(vocab: dict[str, int], pre_tokenizer: dict | None) -> hub.Files:
    spec: dict[str, Any] = {"version": "1.0", "added_tokens": [], "pre_tokenizer": pre_tokenizer}
    spec["decoder"] = pre_tokenizer or {"type": "Fuse"}
    spec["model"] = {"type": "BPE", "vocab": vocab, "merges": []}
    config = {"tokenizer_class": _GENERIC, "clean_up_tokenization_spaces": False}
    return {"tokenizer.json": hub.to_json(spec), "tokenizer_config.json": hub.to_json(config)}


def of_characters(ids: dict[str, int]) -> hub.Files:
    return _of_vocab(ids, None)


def of_bytes() -> hub.Files:
    """An id is a byte's value. Byte-level vocabularies spell the unprintable bytes with the letters from U+0100 on."""
    hidden = [b for b in range(256) if b <= 32 or 127 <= b <= 160 or b == 173]
    vocab = {chr(256 + hidden.index(b) if b in hidden else b): b for b in range(256)}
    return _of_vocab(vocab, {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})


def present(files: hub.Files) -> bool:
    return bool({"tokenizer.json", "tokenizer.model", "vocab.json"} & files.keys())


def fetch(name: str) -> hub.Files:
    """Returns the tokenizer's files, complete enough to load without their model's config."""
    if name == "bytes":
        return of_bytes()
    repo = "openai-community/gpt2" if name == "gpt2" else name
    folder = hub.fetch(repo, ["config.json", "tekken.json", *hub.TOKENIZER_FILES])
    files = hub.read_files(folder)
    if not present(files):
        advice = "; its tekken.json is not read, so name a release of the model that has a tokenizer.json"
        raise Refusal(f"{name} has no tokenizer" + (advice if (folder / "tekken.json").exists() else ""))
    if "tokenizer.json" in files and b"stral" in hub.read_files(folder, ("config.json",)).get("config.json", b""):
        files["tokenizer.json"] = _fix_mistral_regex(folder, files["tokenizer.json"])
    config = hub.parse_json(files.get("tokenizer_config.json", b"{}"), f"{name}/tokenizer_config.json")
    if "tokenizer_class" not in config:
        kind = "GPT2Tokenizer" if name == "gpt2" else type(_from_folder(folder)).__name__
        files["tokenizer_config.json"] = hub.to_json(config | {"tokenizer_class": kind})
    return files


def _fix_mistral_regex(folder: Path, published: bytes) -> bytes:
    """Some of Mistral's files split words otherwise than the model was trained to. transformers knows which."""
    fixed = _from_folder(folder, _GENERIC, fix_mistral_regex=True).backend_tokenizer
    spec = json.loads(published)
    pre_tokenizer = json.loads(fixed.to_str())["pre_tokenizer"]
    changed = getattr(fixed, "fix_mistral_regex", False) and pre_tokenizer != spec.get("pre_tokenizer")
    return hub.to_json(spec | {"pre_tokenizer": pre_tokenizer}) if changed else published


def _from_folder(folder: Path, kind: str = "AutoTokenizer", **options: bool) -> Tokenizer:
    import transformers

    only_sentencepiece = (folder / "tokenizer.model").exists() and not (folder / "tokenizer.json").exists()
    if only_sentencepiece and not all(map(importlib.util.find_spec, ("sentencepiece", "google"))):
        raise Refusal("the tokenizer has only a tokenizer.model, which needs: pip install sentencepiece protobuf")
    try:
        return getattr(transformers, kind).from_pretrained(folder, trust_remote_code=False, **options)
    except Exception as error:  # the loaders raise bare Exceptions too
        raise Refusal(f"the tokenizer cannot be loaded: {str(error).strip()[:300]}") from None


def load(files: hub.Files) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        for name in files.keys() & hub.TOKENIZER_FILES:
            (Path(folder) / name).write_bytes(files[name])
        tokenizer = _from_folder(Path(folder))
        round_trip = tokenizer.decode(tokenizer.encode("one two\n    three", add_special_tokens=False))
        if "tokenizer.json" in files and "one two" not in round_trip:  # the config names the wrong class
            tokenizer = _from_folder(Path(folder), _GENERIC)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Refusal(f"{type(tokenizer).__name__} has no fast form (tokenizer.json), which nanomega needs")
    tokenizer.backend_tokenizer.no_truncation()  # some are published with these turned on
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def special_token_pattern(tokenizer: Tokenizer) -> re.Pattern | None:
    spellings = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))) if spellings else None


def encode(tokenizer: Tokenizer, text: str, specials: bool) -> list[int]:
    """With `specials`, a special token's spelling is read as that token, and otherwise as text."""
    tokenizer.backend_tokenizer.encode_special_tokens = not specials
    return tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def vocabulary(files: hub.Files) -> dict[str, int]:
    """Leaves out the special tokens, which a base model and its chat model often name differently."""
    text = files.get("tokenizer.json") or load(files).backend_tokenizer.to_str().encode()
    spec = hub.parse_json(text, "tokenizer.json")
    vocab = spec.get("model", {}).get("vocab", {})
    vocab = vocab if isinstance(vocab, dict) else {entry[0]: i for i, entry in enumerate(vocab)}
    added = {token["id"] for token in spec.get("added_tokens") or ()}
    return {token: i for token, i in vocab.items() if i not in added}


def added_tokens(files: hub.Files) -> dict[int, str]:
    spec = hub.parse_json(files.get("tokenizer.json", b"{}"), "tokenizer.json")
    return {token["id"]: token["content"] for token in spec.get("added_tokens") or ()}


def check_same(data: hub.Files, model: hub.Files, data_name: str, model_name: str) -> None:
    if present(data) and present(model):
        data_vocab, model_vocab = vocabulary(data), vocabulary(model)
        moved = any(model_vocab.get(token, i) != i for token, i in data_vocab.items())
        if moved or len(data_vocab.items() ^ model_vocab.items()) > len(model_vocab) // 100:
            raise Refusal(
                f"the data set {data_name} was made with another tokenizer (vocabulary of {len(data_vocab):,}) than "
                f"{model_name}'s ({len(model_vocab):,}); prepare it again with --tokenizer={model_name}"
            )


def misread_token(held: dict[int, str], model: hub.Files, may_be_new: bool) -> str | None:
    """`held` has the special tokens in some data. Says which of them means something else to the model, if any does.

    With `may_be_new`, a token may take an id that the model has no use for, as when a base model learns to chat.
    """
    if not (held and "tokenizer.json" in model):
        return None
    special = added_tokens(model)
    own = {i: token for token, i in vocabulary(model).items()} | special
    config = hub.parse_json(model.get("tokenizer_config.json", b"{}"), "tokenizer_config.json")
    in_use = repr([config.get(key) for key in ("chat_template", "bos_token", "eos_token")])
    in_use += model.get("chat_template.jinja", b"").decode()
    for i, token in held.items():
        is_free = i not in own or (i in special and own[i] not in in_use)
        if own.get(i) != token and (token in own.values() or not (may_be_new and is_free)):
            return f"the data's {token} has the id {i}, which is {own.get(i, 'no token')} to that model"
    return None


def stop_ids(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [] if ids is None else as_list(ids)


def gpt2_encoding(files: hub.Files) -> Any:
    """Builds tiktoken's GPT-2 from the hub's vocabulary, as many clusters cannot reach tiktoken's own host."""
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    byte_of = vocabulary(of_bytes())
    vocab = json.loads(files["vocab.json"])
    ranks = {bytes(byte_of[letter] for letter in token): i for token, i in vocab.items() if token != "<|endoftext|>"}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


class Text:
    """Encodes documents. Text that spells a special token stays text."""

    def __init__(self, name: str, chat_template: str | None = None) -> None:
        self.name = name
        self.files = fetch(name)
        if chat_template is not None:
            self.files["chat_template.jinja"] = chat_template.encode()
            config = hub.parse_json(self.files["tokenizer_config.json"], "tokenizer_config.json")
            if "chat_template" in config:  # some programs look for it there
                self.files["tokenizer_config.json"] = hub.to_json(config | {"chat_template": chat_template})
        self._encode: Callable[[str], Any]
        self._bos: list[int] = []
        self._special: re.Pattern | None = None
        if name == "bytes":
            self.vocab_size = 256
            self.eos = None
            self._encode = lambda text: np.frombuffer(text.encode(), np.uint8)
        elif name == "gpt2":
            self.vocab_size = 50257
            self.eos = 50256
            self._encode = gpt2_encoding(self.files).encode_ordinary
            self._special = re.compile(re.escape("<|endoftext|>"))
        else:
            self.vocab_size = max(self.tokenizer.get_vocab().values()) + 1
            self.eos = self.tokenizer.eos_token_id
            self._encode = partial(encode, self.tokenizer, specials=False)
            self._special = special_token_pattern(self.tokenizer)
            sample = self.tokenizer.backend_tokenizer.encode("a")
            if 0 in sample.special_tokens_mask:
                self._bos = sample.ids[: sample.special_tokens_mask.index(0)]
        self.dtype = np.dtype(np.uint16 if self.vocab_size <= 2**16 else np.uint32)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load(self.files)

    def special_tokens_in(self, text: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._special.findall(text))) if self._special else ()

    def document(self, text: str, first: bool, last: bool, specials: bool) -> np.ndarray:
        """Encodes a document, or a piece of one. It ends with EOS, or with a newline where there is no such token."""
        bos = self._bos if first else []
        eos = [self.eos] if last and self.eos is not None else []
        if specials:  # the text may bring its own BOS and EOS
            ids = encode(self.tokenizer, text, specials=True)
            bos = [] if ids[: len(bos)] == bos else bos
            eos = [] if ids[-1:] == eos else eos
        else:
            if last and not eos and not text.endswith("\n"):
                text += "\n"
            ids = self._encode(text)
            if not first and len(newline := self._encode("\n")) > 1:  # this tokenizer puts a space before any text
                ids = self._encode("\n" + text)[len(newline) :]
        return np.concatenate([np.asarray(part, self.dtype) for part in (bos, ids, eos)])
