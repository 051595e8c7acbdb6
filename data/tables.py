"""CSV and TSV, as spreadsheets save them: with any of their separators, empty rows, and a title above the header."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from common.errors import Refusal

_SEPARATORS = ",;\t|"
_ABOVE = 20  # lines within which the header must come


def read(
    path: Path,
    chunks: Iterator[str],
    usual_separator: str,
    is_header: Callable[[list[str]], bool],
    skip: Callable[[str, str], None],
    limit: int,
) -> Iterator[tuple[int, dict[str, str]]]:
    """(line, record) for each row below the header, which is the first line that `is_header` accepts."""
    lines = _lines(chunks)
    first_lines = list(itertools.islice(lines, _ABOVE))
    if not "".join(first_lines).strip():
        return
    above, separator, names = _header(path, first_lines, usual_separator, is_header)
    if "".join(first_lines[:above]).strip(_SEPARATORS + " \n"):
        skip("text above a table's header", f"{path}:1")
    named = [name.lower() for name in names if name]
    if len(set(named)) < len(named):
        raise Refusal(f"{path}:{above + 1}: two columns have the same name, among {', '.join(named)}")
    csv.field_size_limit(limit)
    header = first_lines[above]
    spaced = header.count(separator + " ") == header.count(separator) > 0  # as people type; else spaces are the cell's
    below = itertools.chain(first_lines[above + 1 :], lines)
    rows = csv.reader(below, delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        line = above + 2 + rows.line_num
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise Refusal(
                f"{path}:{line}: bad table: {error}; are the quotes paired, and doubled within a cell?"
            ) from None
        pieces = "\t".join(cells).split("\n")
        if (
            separator == "\t"
            and len(pieces) > 1 < len(names)
            and all(it.count("\t") == len(names) - 1 for it in pieces)
        ):
            raise Refusal(
                f"{path}:{line}: a quotation mark opens a cell that swallows {len(pieces) - 1} more rows; if the "
                'mark is text, put the cell in quotation marks and double its own (""), or save the table as JSON'
            )
        if "".join(cells[len(names) :]).strip():
            raise Refusal(
                f"{path}:{line}: the row has more cells than the header; quote a cell that holds {separator!r}"
            )
        if "".join(cells).strip() and [cell.strip("\ufeff ") for cell in cells] != names:  # joined files repeat it
            cells += [""] * (len(names) - len(cells))
            yield line, {name or f"column {i + 1}": cell for i, (name, cell) in enumerate(zip(names, cells))}


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    unfinished = ""
    for chunk in chunks:
        whole, end, rest = chunk.rpartition("\n")
        if end:
            yield from io.StringIO(unfinished + whole + end, newline="\n")
            unfinished = ""
        unfinished += rest
    if unfinished:
        yield unfinished


def _header(
    path: Path, lines: list[str], usual: str, is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]]:
    """How many lines are above it, its separator, and its names."""
    for above, line in enumerate(lines):
        for separator in usual + _SEPARATORS:
            names = [
                name.strip() for name in next(csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True), [])
            ]
            if is_header(names):
                return above, separator, names
    first = next(line for line in lines if line.strip()).strip()
    raise Refusal(
        f"{path}:1: the table has no header that names known fields, such as prompt and completion, or text; it begins "
        f"{first[:80]!r}. Add one, or give --rename=THEIRS:OURS, --text_field or --convert=FILE.py"
    )
