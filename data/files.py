"""A user's files as a stream of values: text in pieces, and JSON or Parquet records, each with its line."""

import codecs
import glob
import gzip
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from data import store
from refusal import Refusal

RECORD_LIMIT = 1 << 26  # characters in one JSON record
_READ = 1 << 18
_JSON = (".json", ".jsonl", ".ndjson", ".jsonlines")
_TABLES = (".csv", ".tsv")
_MARKS = {  # UTF-32's begin like UTF-16's, so they come first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with cat have byte-order marks in the middle
_CUT = re.compile(r".*\S\n(?=\S)|.*\S(?= \S)", re.DOTALL)  # the last place where tokenizers split anyway


class Piece(NamedTuple):
    """Some of a document's text."""

    text: str
    first: bool = True
    last: bool = True


def expand(inputs: list[str], out: Path, skip: Callable[[str, str], None]) -> list[Path]:
    """The files that the inputs name, each once, in a fixed order. A path that exists is never a glob."""
    found: dict[Path, Path] = {}
    for word in map(os.path.expanduser, inputs):
        matches = [word] if os.path.exists(word) else sorted(glob.glob(word, recursive=True))
        if not matches:
            raise Refusal(f"{word}: no such file or folder, and no file matches it")
        for match in map(Path, matches):
            for path in _walk(match, out.resolve(), skip) if match.is_dir() else [match]:
                found.setdefault(path.resolve(), path)
    return list(found.values())


def _walk(folder: Path, out: Path, skip: Callable[[str, str], None], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    here = folder.resolve()
    for path in sorted(folder.iterdir()) if here not in above else ():
        if path.resolve() == out or (here == out and path.name in (*store.FILES, "tokenizer", ".lock")):
            continue  # what an earlier run of this command wrote
        if path.name.startswith(".") or path.name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"):
            skip("hidden or system file", str(path))
        elif path.is_dir():
            yield from _walk(path, out, skip, (*above, here))
        else:
            yield path


def read(path: Path, advance: Callable[[int], object]) -> Iterator[tuple[int, Any]]:
    """(line, Piece or record) for all that the file holds. `advance` hears how many of its bytes have been read."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with open(path, "rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            if suffix in _TABLES:
                raise Refusal(f"{path}:1: tables are not read; use JSON Lines or Parquet, or .txt to take it as text")
            if suffix == ".parquet" or file.peek(5)[:5] == b"PAR1\x15":
                values = _parquet(path, file)
            else:
                chunks = _decode(path, file)
                first = next(chunks, "")
                # With no telling name (a pipe, say), a first line that is a JSON object decides.
                as_json = suffix in _JSON or (not suffix and re.match(r'\s*(\[\s*)?\{\s*"', first))
                values = _json(path, first, chunks) if as_json else _pieces(first, chunks)
            done = 0
            for value in values:
                yield value
                if raw.seekable():
                    advance(-done + (done := max(done, raw.tell())))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise Refusal(f"{path}: the gzip data is damaged or cut short ({error})") from None


def _decode(path: Path, file: Any) -> Iterator[str]:
    """The text, with every kind of line end as \\n."""
    data = file.read(_READ)
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    even, odd = data[:64:2].count(0), data[1:64:2].count(0)
    if encoding == "utf-8-sig" and min(even, odd) == 0 and even + odd > max(1, len(data[:64]) // 4):  # with no mark
        encoding = "utf-16-be" if even else "utf-16-le"
    decoder, line, held = codecs.getincrementaldecoder(encoding)(), 1, ""
    while True:
        state = decoder.getstate()
        try:
            text = held + decoder.decode(data, final=not data)
        except UnicodeDecodeError:
            decoder.setstate(state)
            utf8 = encoding == "utf-8-sig"
            decoder.errors, bad = ("surrogateescape", "[\udc80-\udcff]") if utf8 else ("replace", "\ufffd")
            good = re.split(bad, decoder.decode(data, not data))[0]
            line += len(re.findall(r"\r\n?|\n", held + good))
            name = encoding.removesuffix("-sig").upper()
            raise Refusal(f"{path}:{line}: bytes that are not {name}; save the file as UTF-8") from None
        held = "\r" if data and text.endswith("\r") else ""  # its \n may be in the next read
        text = text.removesuffix(held)
        text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise Refusal(f"{path}:{line}: a NUL byte; this is no text, JSON or Parquet, or is UTF-16 with no mark")
        line += text.count("\n")
        if text:
            yield text
        if not data:
            return
        data = file.read(_READ)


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


def _parquet(path: Path, file: Any) -> Iterator[tuple[int, Any]]:
    import pyarrow
    import pyarrow.parquet

    row = 0
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for batch in table.iter_batches(256, use_threads=False):
            for record in batch.to_pylist():
                yield (row := row + 1), record
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Refusal(f"{path}:{row + 1}: bad Parquet: {error}") from None
