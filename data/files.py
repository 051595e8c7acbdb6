"""Finds a user's files and streams them: plain text in pieces, and JSON, Parquet or tables as records."""

import contextlib
import csv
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
from data.tables import IsHeader, Skip

RECORD_LIMIT = 1 << 26  # characters in one JSON record, or in a table's cell
_READ = 1 << 18
_JSON = (".json", ".jsonl", ".ndjson", ".jsonlines")
_TABLES = {".csv": ",", ".tsv": "\t"}
_RECORDS = (*_JSON, *_TABLES, ".parquet")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}  # by magic number
_DATASET_CARD = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_HELD_OUT = {"test", "val", "valid", "validation", "dev", "eval", "evaluation"}
_CHAT_RECORD = re.compile(
    r'\s*(\[\s*)?\{\s*(".*,\s*)?"(messages|conversations|prompt|instruction|question|chosen)"\s*:'
)
_PARQUET_BATCH = 1 << 22  # bytes
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with cat have byte-order marks in the middle
_CUT = re.compile(r".*\S\n(?=\S)|.*\S(?= \S)", re.DOTALL)  # the last place where tokenizers split anyway


class Piece(NamedTuple):
    """A piece is a document, or part of a long one."""

    text: str
    first: bool = True
    last: bool = True


def expand(inputs: list[str], out: Path, skip: Skip) -> list[Path]:
    """Returns the files that the inputs name, each once, in a fixed order. A path that exists is never a glob."""
    found: dict[Path, Path] = {}
    for word in map(os.path.expanduser, inputs):
        matches = [word] if os.path.exists(word) else sorted(glob.glob(word, recursive=True))
        if not matches:
            raise Refusal(f"{word}: no such file or folder, and no file matches it")
        for match in map(Path, matches):
            paths = _data_files(match, list(_walk(match, out.resolve(), skip)), skip) if match.is_dir() else [match]
            for path in paths:
                if path.name in store.FILES and path.with_name("train.bin").exists() and path.parent != out:
                    raise Refusal(
                        f"{path.parent} is a prepared data set, which train.py takes; name the files it came from"
                    )
                found.setdefault(path.resolve(), path)
    return list(found.values())


def _walk(folder: Path, out: Path, skip: Skip, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    here = folder.resolve()
    if here in above:  # a link has led back up
        return
    for path in sorted(folder.iterdir()):
        if path.resolve() == out or (here == out and path.name in (*store.FILES, "tokenizer", ".lock")):
            continue  # an earlier run of this command wrote it
        if path.name.startswith(".") or path.name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"):
            skip("hidden or system file", str(path))
        elif path.is_dir():
            yield from _walk(path, out, skip, (*above, here))
        else:
            yield path


def _words(path: Path) -> set[str]:
    return set(re.findall("[a-z]+", str(path).lower()))


def _data_files(folder: Path, paths: list[Path], skip: Skip) -> Iterator[Path]:
    """A folder may be a data set as it is downloaded from the hub, with a card, pictures and a test split."""
    splits = [path for path in paths if _suffix(path) in _RECORDS and not _DATASET_CARD.fullmatch(path.name)]
    has_records = bool(splits)
    if any("train" in _words(Path(path.name)) and _suffix(path) == ".txt" for path in paths):
        splits += [path for path in paths if _suffix(path) == ".txt"]
    unnamed = [path for path in splits if "train" not in _words(Path(path.name))]
    held_out = {path for path in unnamed if _words(path.relative_to(folder)) & _HELD_OUT}
    for path in paths:
        kind = mimetypes.guess_type(path.name)[0] or ""
        if kind.startswith(("image/", "audio/", "font/")) or kind in ("video/mp4", "application/pdf"):
            skip("picture or other file that is no text", str(path))
        elif has_records and _DATASET_CARD.fullmatch(path.name):
            skip("description of the data set", str(path))
        elif path in held_out and len(held_out) < len(splits):
            skip("held-out split, which --val can name", str(path))
        else:
            yield path


def _suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zst|zstd)$", "", path.name.lower())).suffix


def is_a_table(path: Path) -> bool:
    return _suffix(path) in (*_TABLES, ".parquet")


def read(path: Path, progress: Callable[[int], object], is_header: IsHeader, skip: Skip) -> Iterator[tuple[int, Any]]:
    """Yields (line, Piece or record). `progress` is told how many more of the file's bytes have been read."""
    with open(path, "rb") as raw:
        compression = _COMPRESSIONS.get(raw.peek(4)[:4]) or _COMPRESSIONS.get(raw.peek(2)[:2])
        file: Any = gzip.GzipFile(fileobj=raw) if compression == "gzip" else raw
        if compression == "zstd":
            import pyarrow

            file = io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))
        try:
            done = 0
            for line, value in _values(path, file, is_header, skip):
                yield line, value
                if raw.seekable() and not raw.closed:
                    progress(max(0, raw.tell() - done))
                    done = max(done, raw.tell())
        except (EOFError, OSError, zlib.error) as error:
            if not compression:
                raise
            raise Refusal(f"{path}: the {compression} data is damaged or cut short ({error})") from None


def _values(path: Path, file: Any, is_header: IsHeader, skip: Skip) -> Iterator[tuple[int, Any]]:
    suffix = _suffix(path)
    if suffix == ".parquet" or file.peek(5)[:5] == b"PAR1\x15":
        return _parquet(path, file)
    if suffix in _TABLES:
        csv.field_size_limit(RECORD_LIMIT)
        return tables.read(path, _decode(path, file, by_line=True), _TABLES[suffix], is_header, skip)
    chunks = _decode(path, file)
    first = next(chunks, "")
    is_json = suffix in _JSON or (not suffix and re.match(r'\s*(\[\s*)?\{\s*"', first))  # a pipe has no suffix
    is_json = is_json or (suffix == ".txt" and _CHAT_RECORD.match(first[:4096]))
    return _json(path, first, chunks) if is_json else _pieces(first, chunks)


def _too_large(path: Path, line: int) -> Refusal:
    return Refusal(f"{path}:{line}: a record is larger than the limit of {RECORD_LIMIT:,} characters; split it up")


def _decode(path: Path, file: Any, by_line: bool = False) -> Iterator[str]:
    """Yields the text, with every kind of line end as \\n. Bad bytes are decoded as surrogates to find their line."""
    encoding = json.detect_encoding(file.peek(4)[:4])  # tells UTF-8, UTF-16 and UTF-32 apart in any text
    reader = io.TextIOWrapper(file, encoding, "surrogateescape" if "8" in encoding else "surrogatepass")
    line = 1
    try:
        while text := (reader.readline(RECORD_LIMIT + 1) if by_line else reader.read(_READ)):
            if by_line and len(text) > RECORD_LIMIT:
                raise _too_large(path, line)
            if bad := _NOT_TEXT.search(text):
                line += text.count("\n", 0, bad.start())
                if bad[0] == "\0":
                    raise Refusal(f"{path}:{line}: the file has a NUL byte, so it is not text, JSON or Parquet")
                raise UnicodeError
            line += text.count("\n")
            yield text
    except UnicodeError:
        name = encoding.removesuffix("-sig").upper()
        raise Refusal(f"{path}:{line}: bytes that are not {name}; save the file as UTF-8") from None
    finally:
        if not reader.closed:
            reader.detach()  # or the reader would close the caller's file


def _pieces(text: str, chunks: Iterator[str]) -> Iterator[tuple[int, Piece]]:
    """Cuts a document into pieces. The cuts depend on the text alone, not on its encoding or the size of the reads."""
    line = 1
    first = True
    for chunk in itertools.chain(chunks, [""]):
        text += chunk
        while len(text) > _READ:
            match = _CUT.match(text, _READ - 8192, _READ)
            cut = match.end() if match else _READ
            yield line, Piece(text[:cut], first, last=False)
            line += text.count("\n", 0, cut)
            text = text[cut:]
            first = False
    yield line, Piece(text if text.endswith("\n") else text + "\n", first, last=True)


def _json(path: Path, text: str, chunks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Streams JSON values that come one after another or in arrays, however they are spread over lines."""
    decoder = json.JSONDecoder()
    at, line = 0, 1  # the position in `text`, and its line in the file
    array_line = 0  # where the open array began, if there is one
    expect_comma = False

    def read_more() -> bool:
        nonlocal text, at
        unread = len(text) - at
        more = "".join(itertools.islice(chunks, unread // _READ + 1))  # doubling keeps a long record linear
        text = text[at:] + more
        at = 0
        return bool(more)

    def move_to(end: int) -> None:
        nonlocal at, line
        line += text.count("\n", at, end)
        at = end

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
            at += 1
            expect_comma = False
            continue
        if expect_comma:
            raise Refusal(f"{path}:{line}: bad JSON: a comma is missing between two records")
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            end = len(text)
            error_line = line + text.count("\n", at, error.pos)
            cut_short = error.msg.startswith("Unterminated") or error.pos >= end - 12
            if not cut_short or end - at <= RECORD_LIMIT:
                if cut_short and read_more():
                    continue
                also = f" at line {error_line}" if error_line != line else ""
                raise Refusal(f"{path}:{line}: bad JSON: {error.msg.removesuffix(' at')}{also}") from None
        except (RecursionError, ValueError) as error:
            raise Refusal(f"{path}:{line}: bad JSON: {error}") from None
        if end - at > RECORD_LIMIT:
            raise _too_large(path, line)
        yield line, value
        move_to(end)
        expect_comma = bool(array_line)


def _from_arrow(value: Any, kind: Any, inside_a_tool: bool = False) -> Any:
    """Decodes JSON columns. Arrow gives every tool and call the keys of all the others, as nulls, which are dropped."""
    if getattr(kind, "extension_name", None) == "arrow.json" and value is not None:
        with contextlib.suppress(ValueError):
            return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_from_arrow(child, kind.value_type, inside_a_tool) for child in value]
    if not isinstance(value, dict):
        return value
    kept = {key: child for key, child in value.items() if child is not None or not inside_a_tool}
    tool_keys = ("tools", "functions", "arguments", "args", "parameters", "input")
    kinds = {field.name: field.type for field in kind}
    return {key: _from_arrow(child, kinds[key], inside_a_tool or key in tool_keys) for key, child in kept.items()}


def _parquet(path: Path, file: Any) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet

    row = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        first = 1
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            if group.total_byte_size > 4 * RECORD_LIMIT * group.num_rows > 0:  # it need not be read to know
                raise _too_large(path, first)
            first += group.num_rows
        for batch in table.iter_batches(1, use_threads=False):
            table.reader.set_batch_size(min(32, max(1, _PARQUET_BATCH * len(batch) // (batch.nbytes + 1))))
            for i in range(len(batch)) if batch.nbytes > RECORD_LIMIT else ():
                if batch.slice(i, 1).nbytes > RECORD_LIMIT:
                    raise _too_large(path, row + i + 1)
            for record in batch.to_pylist():
                row += 1
                yield row, _from_arrow(record, batch.schema)
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        raise Refusal(f"{path}:{row + 1}: bad Parquet: {error}") from None
