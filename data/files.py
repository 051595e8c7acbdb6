"""A user's files as a stream of values, each with its line: text in pieces, and records of JSON, Parquet or tables."""

import contextlib
import glob
import gzip
import io
import itertools
import json
import mimetypes
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import Refusal
from data import store, tables

RECORD_LIMIT = 1 << 26  # characters in one JSON record
_READ = 1 << 18
_JSON = (".json", ".jsonl", ".ndjson", ".jsonlines")
_TABLES = {".csv": ",", ".tsv": "\t"}
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_ABOUT = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_TRAIN = re.compile(r"train[-_.](.*\.)?(parquet|jsonl?|csv|tsv)")
_HELD_OUT = re.compile(r"(test|val|valid|validation|dev)[-_.](.*\.)?(parquet|jsonl?|csv|tsv)")
_NO_TEXT = re.compile("[\0\ud800-\udfff]")
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with cat have byte-order marks in the middle
_CUT = re.compile(r".*\S\n(?=\S)|.*\S(?= \S)", re.DOTALL)  # the last place where tokenizers split anyway


Skip = Callable[[str, str], None]  # hears why something is left out, and where


class Piece(NamedTuple):
    """Some of a document's text."""

    text: str
    first: bool = True
    last: bool = True


def expand(inputs: list[str], out: Path, skip: Skip) -> list[Path]:
    """The files that the inputs name, each once, in a fixed order. A path that exists is never a glob."""
    found: dict[Path, Path] = {}
    for word in map(os.path.expanduser, inputs):
        matches = [word] if os.path.exists(word) else sorted(glob.glob(word, recursive=True))
        if not matches:
            raise Refusal(f"{word}: no such file or folder, and no file matches it")
        for match in map(Path, matches):
            paths = _data_among(list(_walk(match, out.resolve(), skip)), skip) if match.is_dir() else [match]
            for path in paths:
                found.setdefault(path.resolve(), path)
    return list(found.values())


def _walk(folder: Path, out: Path, skip: Skip, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    here = folder.resolve()
    if here in above:  # a link has led back up
        return
    for path in sorted(folder.iterdir()):
        if path.resolve() == out or (here == out and path.name in (*store.FILES, "tokenizer", ".lock")):
            continue  # what an earlier run of this command wrote
        if path.name.startswith(".") or path.name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"):
            skip("hidden or system file", str(path))
        elif path.is_dir():
            yield from _walk(path, out, skip, (*above, here))
        else:
            yield path


def _data_among(paths: list[Path], skip: Skip) -> Iterator[Path]:
    """Of a folder's files, which may be a data set as it is downloaded from the hub."""
    has_records = any(_suffix(path) in (*_JSON, *_TABLES, ".parquet") for path in paths)
    has_train = any(_TRAIN.match(path.name) for path in paths)
    for path in paths:
        kind = mimetypes.guess_type(path.name)[0] or ""
        if kind.startswith(("image/", "audio/", "font/")) or kind in ("video/mp4", "application/pdf"):
            skip("picture or other file that is no text", str(path))
        elif has_records and _ABOUT.fullmatch(path.name):
            skip("description of the data set", str(path))
        elif has_train and _HELD_OUT.match(path.name):
            skip("held-out split, which --val can name", str(path))
        else:
            yield path


def _suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zst|zstd)$", "", path.name.lower())).suffix


def read(
    path: Path,
    advance: Callable[[int], object],
    is_header: Callable[[list[str]], bool] = any,
    skip: Skip = lambda why, where: None,
) -> Iterator[tuple[int, Any]]:
    """(line, Piece or record) for all that the file holds. `advance` hears how many of its bytes have been read."""
    suffix = _suffix(path)
    with open(path, "rb") as raw:
        compression = _COMPRESSIONS.get(raw.peek(4)[:4]) or _COMPRESSIONS.get(raw.peek(2)[:2])
        file = _decompressed(raw, compression)
        try:
            if suffix == ".parquet" or file.peek(5)[:5] == b"PAR1\x15":
                values = _parquet(path, file)
            else:
                values = _from_text(path, _decode(path, file), is_header, skip)
            done = 0
            for line, value in values:
                yield line, value
                if raw.seekable() and not raw.closed:
                    advance(max(0, raw.tell() - done))
                    done = max(done, raw.tell())
        except (EOFError, OSError, zlib.error) as error:
            if not compression:
                raise
            raise Refusal(f"{path}: the {compression} data is damaged or cut short ({error})") from None


def _decompressed(raw: Any, compression: str | None) -> Any:
    if compression == "zstd":
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))
    return gzip.GzipFile(fileobj=raw) if compression else raw


def _from_text(path: Path, chunks: Iterator[str], is_header: Callable, skip: Skip) -> Iterator[tuple[int, Any]]:
    suffix = _suffix(path)
    if suffix in _TABLES:
        return tables.read(path, chunks, _TABLES[suffix], is_header, skip, RECORD_LIMIT)
    first = next(chunks, "")
    # With no telling name (a pipe, say), a first line that is a JSON object decides.
    as_json = suffix in _JSON or (not suffix and re.match(r'\s*(\[\s*)?\{\s*"', first))
    return _json(path, first, chunks) if as_json else _pieces(first, chunks)


def _decode(path: Path, file: Any) -> Iterator[str]:
    """The text, with every kind of line end as \\n. Bytes that cannot be decoded come through as lone surrogates."""
    encoding = json.detect_encoding(file.peek(4)[:4])  # UTF-8, UTF-16 or UTF-32, of any text
    reader = io.TextIOWrapper(file, encoding, "surrogateescape" if "8" in encoding else "surrogatepass")
    line = 1
    try:
        while text := reader.read(_READ):
            if bad := _NO_TEXT.search(text):
                line += text.count("\n", 0, bad.start())
                if bad[0] == "\0":
                    raise Refusal(f"{path}:{line}: a NUL byte; this is no text, JSON or Parquet")
                raise UnicodeError
            line += text.count("\n")
            yield text
    except UnicodeError:
        name = encoding.removesuffix("-sig").upper()
        raise Refusal(f"{path}:{line}: bytes that are not {name}; save the file as UTF-8") from None
    finally:
        if not reader.closed:
            reader.detach()  # or it would close the file, which is the caller's


def _pieces(text: str, chunks: Iterator[str]) -> Iterator[tuple[int, Piece]]:
    """One document. Its cuts depend on the text alone, not on the encoding or on the size of the reads."""
    line, first = 1, True
    for chunk in itertools.chain(chunks, [""]):
        text += chunk
        while len(text) > _READ:
            found = _CUT.match(text, _READ - 8192, _READ)
            cut = found.end() if found else _READ
            yield line, Piece(text[:cut], first, False)
            line, first, text = line + text.count("\n", 0, cut), False, text[cut:]
    yield line, Piece(text if text.endswith("\n") else text + "\n", first, True)


def _json(path: Path, text: str, chunks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Objects one after another, in arrays or not, however they are spread over lines."""
    decoder, at, line, array_line, expect_comma = json.JSONDecoder(), 0, 1, 0, False

    def read_more() -> bool:
        nonlocal text, at
        parts, size = [text[at:]], 0
        while size <= len(parts[0]) and (chunk := next(chunks, "")):  # doubling, so a long record is not quadratic
            parts.append(chunk)
            size += len(chunk)
        text, at = "".join(parts), 0
        return size > 0

    def move_to(end: int) -> None:
        nonlocal at, line
        at, line = end, line + text.count("\n", at, end)

    while True:
        move_to(_SPACE.match(text, at).end())  # type: ignore[union-attr]
        if at == len(text):
            if read_more():
                continue
            if array_line:
                raise Refusal(f"{path}:{line}: bad JSON: the file ends inside the array that line {array_line} opens")
            return
        if text[at] == ("]" if array_line else "[") or (expect_comma and text[at] == ","):
            array_line = {"[": line, "]": 0, ",": array_line}[text[at]]
            at, expect_comma = at + 1, False
            continue
        if expect_comma:
            raise Refusal(f"{path}:{line}: bad JSON: a comma is missing between two records")
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            end, where = len(text), line + text.count("\n", at, error.pos)
            cut_short = error.msg.startswith("Unterminated") or error.pos >= end - 12
            if not cut_short or end - at <= RECORD_LIMIT:
                if cut_short and read_more():
                    continue
                also = f" at line {where}" if where != line else ""
                raise Refusal(f"{path}:{line}: bad JSON: {error.msg.removesuffix(' at')}{also}") from None
        except (RecursionError, ValueError) as error:
            raise Refusal(f"{path}:{line}: bad JSON: {error}") from None
        if end - at > RECORD_LIMIT:
            raise Refusal(f"{path}:{line}: a record is larger than the limit of {RECORD_LIMIT:,} characters")
        yield line, value
        move_to(end)
        expect_comma = bool(array_line)


def _from_arrow(value: Any, kind: Any, inside_a_tool: bool = False) -> Any:
    """Decodes JSON columns. Arrow gives every tool and call the keys of all the others, as nulls, which are dropped."""
    if getattr(kind, "extension_name", None) == "arrow.json" and value is not None:
        with contextlib.suppress(ValueError):
            return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_from_arrow(part, kind.value_type, inside_a_tool) for part in value]
    if not isinstance(value, dict):
        return value
    kept = {key: part for key, part in value.items() if part is not None or not inside_a_tool}
    tool_keys = ("tools", "functions", "arguments", "args", "parameters", "input")
    kinds = {field.name: field.type for field in kind}
    return {key: _from_arrow(part, kinds[key], inside_a_tool or key in tool_keys) for key, part in kept.items()}


def _parquet(path: Path, file: Any) -> Iterator[tuple[int, Any]]:
    import pyarrow
    import pyarrow.parquet

    row = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for batch in table.iter_batches(256, use_threads=False):
            for record in batch.to_pylist():
                row += 1
                yield row, _from_arrow(record, batch.schema)
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        raise Refusal(f"{path}:{row + 1}: bad Parquet: {error}") from None
