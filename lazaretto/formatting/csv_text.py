"""CSV in which no cell is a formula to a spreadsheet."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from lazaretto.formatting.text import as_json, plain

# A spreadsheet would run such text, and quoting does not stop that. A number is no formula. Text
# that has a guard of its own gets a second, so that taking one off always gives the text back.
_FORMULA = re.compile(r"'*+(?!-[\d.,]*\d(?:[eE][-+]?\d+)?\Z)(?:\s*[-=+@]|[\t\r])")


class _Echo:
    """A file that makes `writerow` return its line."""

    def write(self, line: str) -> str:
        return line


def csv_lines(
    columns: Sequence[str], rows: Iterable[dict[str, Any]], *, terminal: bool = False
) -> Iterator[str]:
    """The headings, and then each row. For a `terminal`, what that would obey is written out."""
    if not terminal:
        # Without a byte order mark, Excel reads UTF-8 as the machine's old code page.
        yield "\ufeff"
    yield from csv_rows(chain([columns], (map(row.get, columns) for row in rows)), ",", terminal)


def csv_rows(
    rows: Iterable[Iterable[Any]], delimiter: str, terminal: bool = False
) -> Iterator[str]:
    writer = csv.writer(_Echo(), delimiter=delimiter)
    return (writer.writerow([_cell(value, terminal) for value in row]) for row in rows)


def _cell(value: Any, terminal: bool) -> str:
    if isinstance(value, str):
        text = plain(value, lines=True) if terminal else value
    elif isinstance(value, float):
        text = json.dumps(value)
    else:
        return "" if value is None else as_json(value, ensure_ascii=terminal)
    return f"'{text}" if _FORMULA.match(text) else text


def without_guard(cell: str) -> str:
    """Return the text that a cell of such a file was written from."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell
