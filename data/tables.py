"""Reads CSV and TSV as spreadsheets save them: with any separator, empty rows, and a title above the header."""

import csv
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from common.errors import Refusal

Skip = Callable[[str, str], None]  # is told why something is left out, and where
IsHeader = Callable[[list[str]], bool]
_SEPARATORS = ",;\t|"
_HEADER_LINES = 20  # the header must come within this many lines


def read(path: Path, lines: Iterator[str], usual: str, is_header: IsHeader, skip: Skip) -> Iterator[tuple[int, dict]]:
    """Yields (line, record) for each row below the header. The separator `usual` is tried first."""
    first_lines = list(itertools.islice(lines, _HEADER_LINES))
    if not "".join(first_lines).strip():
        return
    above, separator, names = _find_header(path, first_lines, usual, is_header)
    if "".join(first_lines[:above]).strip(_SEPARATORS + " \n"):
        skip("text above a table's header", f"{path}:1")
    named = [name.lower() for name in names if name]
    if len(set(named)) < len(named):
        raise Refusal(f"{path}:{above + 1}: two columns have the same name, among {', '.join(named)}")
    header = first_lines[above]
    spaced = header.count(separator + " ") == header.count(separator) > 0  # as in "id, text"
    below = itertools.chain(first_lines[above + 1 :], lines)
    rows = csv.reader(below, delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        line = above + 2 + rows.line_num
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            advice = "are the quotes paired, and doubled within a cell?"
            raise Refusal(f"{path}:{line}: bad table: {error}; {advice}") from None
        spanned = "\t".join(cells).split("\n")
        each_is_a_row = len(names) > 1 and all(text.count("\t") == len(names) - 1 for text in spanned)
        if separator == "\t" and len(spanned) > 1 and each_is_a_row:
            raise Refusal(
                f"{path}:{line}: a quotation mark opens a cell that swallows {len(spanned) - 1} more rows; if the "
                'mark is text, put the cell in quotation marks and double its own (""), or save the table as JSON'
            )
        if "".join(cells[len(names) :]).strip():
            raise Refusal(f"{path}:{line}: the row has more cells than the header; quote any cell with {separator!r}")
        if "".join(cells).strip() and [cell.strip("\ufeff ") for cell in cells] != names:  # cat repeats headers
            cells += [""] * (len(names) - len(cells))
            yield line, {name or f"column {i + 1}": cell for i, (name, cell) in enumerate(zip(names, cells))}


def _find_header(path: Path, lines: list[str], usual: str, is_header: IsHeader) -> tuple[int, str, list[str]]:
    """Returns the number of lines above the header, the separator, and the columns' names."""
    for above, line in enumerate(lines):
        for separator in usual + _SEPARATORS:
            cells = next(csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            if is_header(names):
                return above, separator, names
    first = next(line for line in lines if line.strip()).strip()
    raise Refusal(
        f"{path}:1: the table has no header with known fields, such as prompt or text, in its first {_HEADER_LINES} "
        f"lines; it begins {first[:80]!r}. Add one, or give --rename=OLD:NEW, --text_field or --convert=FILE.py"
    )
