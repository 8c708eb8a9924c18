"""Writing the failed rows of a CSV file, and reading them again once they are corrected."""

import zlib
from collections.abc import Sequence

from lazaretto.evidence.masking import RawLine, Unaligned
from lazaretto.formatting.csv_text import csv_rows, without_guard
from lazaretto.sources.rejects import ERROR_COLUMN, Rejects
from lazaretto.sources.text.layout import Layout
from lazaretto.sources.text.rows import Cells, header_key
from lazaretto.sources.text.source import Found
from lazaretto.sources.text.table_rows import NOT_DATA

UNCORRECTED = f"has not been corrected. If it is right as it is, clear its {ERROR_COLUMN}."


def write(failed: Sequence[tuple[Found, str]], layout: Layout, above: list[Cells]) -> Rejects:
    """The header is one of the rows `above` the data, unless the user has named the columns."""
    names = [name for name in layout.names if name != ERROR_COLUMN]
    width = len(names)
    spelt = (row.cells[:width] for row in above)
    header = next((each for each in spelt if [*map(header_key, each)] == names), names)
    table = [[*header, ERROR_COLUMN]]
    for found, error in failed:
        is_text = isinstance(found.item, RawLine) and len(found.cells) == 1
        cells = found.item.split(layout.delimiter) if is_text else [*found.cells]
        # Filled up to the header's width, such a row would pass for a good one.
        if isinstance(found.item, Unaligned) or NOT_DATA in error or UNCORRECTED in error:
            error += _seal(cells)
        table.append([*cells[:width], *[""] * (width - len(cells)), error, *cells[width:]])
    return Rejects("csv", "".join(csv_rows(table, layout.delimiter)).encode("utf-8-sig"))


def read(cells: list[str], layout: Layout) -> tuple[list[str], bool]:
    """Return a row's own cells, and whether it is a malformed row that nobody has corrected."""
    place = layout.names.index(ERROR_COLUMN)
    own = [*map(without_guard, cells[:place] + cells[place + 1 :])]
    return own, "".join(cells[place : place + 1]).endswith(_seal(own))


def _seal(cells: list[str]) -> str:
    """Return a checksum that ignores empty cells at the end, which spreadsheets add and drop."""
    text = "\0".join(cells).rstrip("\0")
    return f" [{zlib.crc32(text.encode(errors='replace')):08x}]"
