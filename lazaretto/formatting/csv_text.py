"""CSV in which no cell is a formula to a spreadsheet."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from lazaretto.formatting.text import as_json, as_text, plain


class _Echo:
    """A file that makes `writerow` return its line."""

    def write(self, line: str) -> str:
        return line


def csv_lines(
    columns: Sequence[str], rows: Iterable[dict[str, Any]], *, terminal: bool = False
) -> Iterator[str]:
    """The headings, and then each row. For a `terminal`, what that would obey is written out."""
    writer = csv.writer(_Echo())
    for values in chain([columns], ([*map(row.get, columns)] for row in rows)):
        yield writer.writerow([_cell(value, terminal) for value in values])


def _cell(value: Any, terminal: bool) -> str:
    if not isinstance(value, str):
        return "" if value is None else as_json(value) if terminal else as_text(value)
    text = plain(value, lines=True) if terminal else value
    # A spreadsheet would run it, and quoting does not stop that.
    formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if formula else text
