"""Tokenizers. Each is kept as Hugging Face's files, bytes and characters too, so any checkpoint can carry one."""

import importlib.util
import json
import re
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common import hub
from common.errors import Refusal

_GPT2 = "openai-community/gpt2"
_GENERIC = "PreTrainedTokenizerFast"


def _of_table(vocab: dict[str, int], splitter: dict[str, Any] | None) -> hub.Files:
    table: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": splitter,
        "decoder": splitter or {"type": "Fuse"},
    }
    config = {"tokenizer_class": _GENERIC, "clean_up_tokenization_spaces": False}
    table["model"] = {"type": "BPE", "vocab": vocab, "merges": []}
    return {"tokenizer.json": hub.to_json(table), "tokenizer_config.json": hub.to_json(config)}


def of_characters(ids: dict[str, int]) -> hub.Files:
    return _of_table(ids, None)


def of_bytes() -> hub.Files:
    """An id is a byte's value. Byte-level tables spell the unprintable bytes with the letters from U+0100 on."""
    hidden = [b for b in range(256) if b <= 32 or 127 <= b <= 160 or b == 173]
    vocab = {chr(256 + hidden.index(b) if b in hidden else b): b for b in range(256)}
    return _of_table(vocab, {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})


def present(files: hub.Files) -> bool:
    return bool({"tokenizer.json", "tokenizer.model", "vocab.json"} & files.keys())


def fetch(name: str) -> hub.Files:
    """The files of the tokenizer `name`, complete enough to load without their model's config."""
    if name == "bytes":
        return of_bytes()
    folder = hub.fetch(_GPT2 if name == "gpt2" else name, ["config.json", "tekken.json", *hub.TOKENIZER_FILES])
    if not present(files := hub.read_files(folder)):
        only = "; its tekken.json is not read, so name a release of the model that has a tokenizer.json"
        raise Refusal(f"{name} has no tokenizer{only * (folder / 'tekken.json').exists()}")
    if "tokenizer.json" in files and b"stral" in hub.read_files(folder, ("config.json",)).get("config.json", b""):
        files["tokenizer.json"] = _with_mistrals_splitter(folder, files["tokenizer.json"])
    config = hub.parse_json(files.get("tokenizer_config.json", b"{}"), f"{name}/tokenizer_config.json")
    if "tokenizer_class" not in config:
        kind = "GPT2Tokenizer" if name == "gpt2" else type(_from_folder(folder)).__name__
        files["tokenizer_config.json"] = hub.to_json(config | {"tokenizer_class": kind})
    return files


def _with_mistrals_splitter(folder: Path, published: bytes) -> bytes:
    """Some of Mistral's files split words otherwise than the model was trained to. transformers knows which."""
    fixed = _from_folder(folder, _GENERIC, fix_mistral_regex=True).backend_tokenizer
    splitter, table = json.loads(fixed.to_str())["pre_tokenizer"], json.loads(published)
    is_fixed = getattr(fixed, "fix_mistral_regex", False) and splitter != table.get("pre_tokenizer")
    return hub.to_json(table | {"pre_tokenizer": splitter}) if is_fixed else published


def _loses_text(codec: Any) -> bool:
    text = "one two\n    three"
    return "one two" not in codec.decode(codec.encode(text, add_special_tokens=False))


def _from_folder(folder: Path, kind: str = "AutoTokenizer", **options: bool) -> Any:
    import transformers

    only_sentencepiece = (folder / "tokenizer.model").exists() and not (folder / "tokenizer.json").exists()
    if only_sentencepiece and not all(map(importlib.util.find_spec, ("sentencepiece", "google"))):
        raise Refusal("the tokenizer has only a tokenizer.model, which needs: pip install sentencepiece protobuf")
    try:
        return getattr(transformers, kind).from_pretrained(folder, trust_remote_code=False, **options)
    except Exception as error:  # the loaders raise bare Exceptions too
        raise Refusal(f"the tokenizer cannot be loaded: {str(error).strip()[:300]}") from None


def load(files: hub.Files) -> Any:
    """transformers' tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        for name in files.keys() & hub.TOKENIZER_FILES:
            (Path(folder) / name).write_bytes(files[name])
        codec = _from_folder(Path(folder))
        if "tokenizer.json" in files and _loses_text(codec):  # its class has rebuilt it as another kind of tokenizer
            codec = _from_folder(Path(folder), _GENERIC)
    if not hasattr(codec, "backend_tokenizer"):
        raise Refusal(f"{type(codec).__name__} has no fast form (tokenizer.json), which nanomega needs")
    codec.backend_tokenizer.no_truncation()  # some are published with these turned on
    codec.backend_tokenizer.no_padding()
    return codec


def spelling_of_specials(spellings: Iterable[str]) -> re.Pattern | None:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first))) if longest_first else None


def backend(codec: Any, *, specials: bool) -> Any:
    """The fast form, reading a special token's spelling as that token or as text. It is shared, so ask at each use."""
    codec.backend_tokenizer.encode_special_tokens = not specials
    return codec.backend_tokenizer


def vocabulary(files: hub.Files) -> dict[str, int]:
    """The ordinary tokens. A base model and its chat model often name their special ones differently."""
    text = files.get("tokenizer.json") or load(files).backend_tokenizer.to_str().encode()
    table = hub.parse_json(text, "tokenizer.json")
    vocab = table.get("model", {}).get("vocab", {})
    vocab = vocab if isinstance(vocab, dict) else {entry[0]: i for i, entry in enumerate(vocab)}
    added = {token["id"] for token in table.get("added_tokens") or ()}
    return {token: i for token, i in vocab.items() if i not in added}


def check_same(data: hub.Files, model: hub.Files, data_name: str, model_name: str) -> None:
    if present(data) and present(model):
        ours, theirs = vocabulary(data), vocabulary(model)
        moved = any(theirs.get(token, i) != i for token, i in ours.items())
        if moved or len(ours.items() ^ theirs.items()) > len(theirs) // 100:
            raise Refusal(
                f"the data set {data_name} was made with another tokenizer (vocabulary of {len(ours):,}) than "
                f"{model_name}'s ({len(theirs):,}); prepare it again with --tokenizer={model_name}"
            )


def stop_ids(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def gpt2_encoding(files: hub.Files) -> Any:
    """tiktoken's GPT-2, from the hub's copy of the vocabulary, as many clusters cannot reach tiktoken's own host."""
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    byte, table = vocabulary(of_bytes()), json.loads(files["vocab.json"])
    ranks = {bytes(byte[c] for c in token): i for token, i in table.items() if token != "<|endoftext|>"}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


class Text:
    """Encodes documents. Text that spells a special token stays text."""

    def __init__(self, name: str, chat_template: str | None = None) -> None:
        self.name, self.files = name, fetch(name)
        if chat_template is not None:
            self.files["chat_template.jinja"] = chat_template.encode()
            config = hub.parse_json(self.files["tokenizer_config.json"], "tokenizer_config.json")
            if "chat_template" in config:  # where some programs look for it
                self.files["tokenizer_config.json"] = hub.to_json(config | {"chat_template": chat_template})
        self._codec: Any = None
        self._encode: Callable[[str], Any]
        self._begin: list[int] = []
        self._specials: re.Pattern | None = None
        if name == "bytes":
            self.size, self.end, self._encode = 256, None, lambda text: np.frombuffer(text.encode(), np.uint8)
        elif name == "gpt2":
            self.size, self.end, self._encode = 50257, 50256, gpt2_encoding(self.files).encode_ordinary
            self._specials = spelling_of_specials(["<|endoftext|>"])
        else:
            plain = partial(backend, self.codec, specials=False)
            self.size, self.end = max(self.codec.get_vocab().values()) + 1, self.codec.eos_token_id
            self._encode = lambda text: plain().encode_batch_fast([text], add_special_tokens=False)[0].ids
            added = self.codec.added_tokens_decoder.values()
            self._specials = spelling_of_specials(token.content for token in added if token.special)
            framed = plain().encode("a")
            self._begin = framed.ids[: framed.special_tokens_mask.index(0)] if 0 in framed.special_tokens_mask else []
        self.dtype = np.dtype(np.uint16 if self.size <= 2**16 else np.uint32)

    @property
    def codec(self) -> Any:
        self._codec = self._codec or load(self.files)
        return self._codec

    def spells_a_special(self, text: str) -> bool:
        return bool(self._specials and self._specials.search(text))

    def document(self, text: str, first: bool = True, last: bool = True, specials: bool = False) -> np.ndarray:
        """A document, or a piece of one. It ends with the end token, or with a newline where there is none.

        With `specials`, the spelling of a special token is that token, and the text may bring its own begin and end.
        """
        if specials:
            ids = backend(self.codec, specials=True).encode(text, add_special_tokens=False).ids
            begin = self._begin if first and ids[: len(self._begin)] != self._begin else []
            end = [self.end] if last and self.end not in (None, ids[-1]) else []
            return np.array([*begin, *ids, *end], self.dtype)
        if last and self.end is None and not text.endswith("\n"):
            text += "\n"
        ids = self._encode(text)
        if not first and len(lead := self._encode("\n")) > 1:  # this tokenizer puts a space before any text
            ids = self._encode("\n" + text)[len(lead) :]
        end = [self.end] if last and self.end is not None else []
        return np.concatenate([np.asarray(part, self.dtype) for part in (self._begin if first else [], ids, end)])
