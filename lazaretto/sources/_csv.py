"""Reads CSV files, and writes their failed rows to a file that can be corrected and read again."""

import copy
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel

from lazaretto.errors import UsageError
from lazaretto.evidence.masking import RawCells, RawLine, Unaligned
from lazaretto.formatting.text import csv_rows, without_guard
from lazaretto.sources.base import ERROR_COLUMN, Rejects, Source
from lazaretto.sources.text.cells import Habits, ModelBuilder
from lazaretto.sources.text.columns import NOT_DATA, ROWS_AHEAD, judged, without_footer
from lazaretto.sources.text.layout import Layout, Wishes, find_layout, study
from lazaretto.sources.text.rows import Cells, header_key, rows, sound_rows
from lazaretto.sources.text.scanner import Line, Lines
from lazaretto.sources.text.source import Ordinary, PathLike, TextItem, TextSource

M = TypeVar("M", bound=BaseModel)

# Among the habits of columns: the header is in quotes, so quotes are no ordinary characters.
_WHOLE_FILE = ""
# How programs keep Excel from dropping the zeros of a number.
_AS_FORMULA = re.compile(r'\A="([^"]*)"\Z')
UNCORRECTED = f"has not been corrected. If it is right as it is, clear its {ERROR_COLUMN}."


class CsvOptions(TypedDict, total=False):
    """The keywords of `csv`, for editors."""

    encoding: str
    delimiter: str
    header: int | tuple[int, int] | Literal[False]
    names: Sequence[str]
    decimal: Literal[".", ","]
    date_format: str
    quoting: bool
    footer: int


@overload
def csv(path: PathLike, **options: Unpack[CsvOptions]) -> Source[dict[str, str]]: ...
@overload
def csv(path: PathLike, *, model: type[M], **options: Unpack[CsvOptions]) -> Source[M]: ...
def csv(path: PathLike, *, model: type[BaseModel] | None = None, **options: Any) -> Source[Any]:
    """Read the rows of a CSV file, as dicts of strings or as pydantic models.

    The delimiter and the header line are detected. Where the file is ambiguous, an error names the
    option to pass. Headers are stripped and lower-cased, but `row["Name"]` works in any case. Blank
    rows are ignored. A row that is malformed, looks like a total, or does not fit the model, is a
    poison unit.

    A unit's key is its row's number among the data rows. A resume seeks to the next row. If a
    finished row has changed, the job is parked as `source_changed`.

    Args:
        path: A local path or an `s3://` URL. The file may be gzipped.
        model: A pydantic model to convert each row to. Columns are matched to its fields, ignoring
            case, spaces, hyphens and underscores.
        **options: The options below.

    Keyword Args:
        encoding (str): The file's encoding. UTF-8, UTF-16 and UTF-32 are recognised. Any other
            file parks the job until this is given.
        delimiter (str): The character between cells. By default a comma, semicolon, tab or `|` is
            detected.
        header (int | tuple | False): The header's line number, from 1, or `False` if there is no
            header. `(1, 2)` is its first and last line: the first has the names.
        names (Sequence[str]): Column names to use instead of the header's. Required with
            `header=False`.
        decimal (str): The decimal mark, `"."` or `","`, for a model's number fields.
        date_format (str): A `strptime` format, such as `"%d/%m/%Y"`, for a model's date fields.
        quoting (bool): `False` treats quotes as ordinary characters. `True` lets a quoted cell span
            lines, even if they look like separate rows.
        footer (int): How many rows at the end to ignore, such as totals. Blank rows do not count.
            With 0, every row is data, whatever it looks like.

    Example:
        ```python
        orders = sources.csv("s3://inbox/orders.csv", model=Order)
        job.map("import", import_order, orders, on_poison="skip")
        ```
    """
    return Table(path, model, **options)


class Row(dict[str, str]):
    """A CSV row. Its keys are lower-cased headers, and look-ups ignore case and extra spaces."""

    # It holds nothing but its cells, so its digest need look no further.
    _is_plain_dict = True

    def _spelling(self, name: object) -> str | None:
        wanted = header_key(name) if isinstance(name, str) else None
        return next((each for each in self if header_key(each) == wanted), None)

    def __missing__(self, name: str) -> str:
        if (spelling := self._spelling(name)) is None:
            raise KeyError(name)
        return self[spelling]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._spelling(name) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def with_cell(self, name: str, text: str) -> Self:
        changed = copy.copy(self)
        changed[self._spelling(name) or name] = text
        return changed


class UnfitRow(Row):
    """A row that does not fit the model. It can be converted again once a cell is patched."""

    read: Callable[[Row], tuple[Any, str | None]]

    def to_model(self) -> tuple[Any, str | None]:
        return self.read(self)


class Table(TextSource[Any]):
    """Reads the rows of a CSV file, for `csv`."""

    kind = "csv"

    def __init__(
        self,
        path: PathLike,
        model: type[BaseModel] | None,
        *,
        encoding: str | None = None,
        delimiter: str | None = None,
        header: int | Sequence[int] | None = None,
        names: Sequence[str] | None = None,
        decimal: Literal[".", ","] | None = None,
        date_format: str | None = None,
        quoting: bool | None = None,
        footer: int | None = None,
    ) -> None:
        super().__init__(path, encoding)
        first, last = _header_lines(header, has_names=bool(names))
        if (decimal or date_format) and not model:
            raise UsageError(
                "decimal= and date_format= need model=. Without one, every cell stays text."
            )
        if names and (
            isinstance(names, str) or len({*names} - {""}) != len([*filter(None, names)])
        ):
            raise UsageError("names= is a list of different names, one for each column.")
        if (delimiter is not None and len(delimiter) != 1) or decimal not in (None, ".", ","):
            raise UsageError('delimiter= is one character, and decimal= is "." or ",".')
        if not isinstance(quoting, bool | None):  # csv.QUOTE_NONE is 3, and so would be true
            raise UsageError("quoting= is True, or False if quotes are ordinary characters.")
        if footer is not None and (type(footer) is not int or footer < 0):
            raise UsageError("footer= is the number of rows at the end that are not data.")
        self._typist = typist = ModelBuilder(model, decimal, date_format) if model else None
        required, known = (typist.required, typist.known) if typist else ((), ())
        self._wishes = Wishes(delimiter, first, names, required, known, quoting, footer, last)
        self.due = model or Row
        self.has_model = model is not None

    @property
    def reference(self) -> str:
        """Name the file, with the options that would have made the finished rows other rows."""
        given = (*self._wishes[:3], *filter(None, [self._wishes.header_ends]))
        return super().reference + ("" if given == (None,) * 3 else f" {json.dumps(given)}")

    def layout(self, sample: Lines) -> Any:
        layout = find_layout(sample, self._wishes, self.name, checks=not self._is_of_format_1)
        if self._typist and not layout.names:
            raise UsageError(
                f"{self.name} has no header, and so none of its model's columns. If it was cut "
                "short or is still being written, retry once it is whole."
            )
        return [*layout]

    def _wishes_for(self, layout: Layout) -> Wishes:
        is_rejects = ERROR_COLUMN in layout.names
        return self._wishes._replace(quoting=True, footer=0) if is_rejects else self._wishes

    def study(self, sample: Lines, layout: Any) -> Any:
        layout = Layout(*layout)
        return layout, *study(sample, layout, self._wishes_for(layout))

    def parse(self, lines: Lines, cursor: dict[str, Any], studied: Any) -> Iterator[TextItem]:
        layout, _, columns = studied
        wishes = self._wishes_for(layout)
        habits = dict(cursor.get("learnt", {}))
        line = cursor["spot"][2]
        above = [*islice(lines, max(0, layout.header_ends - line))]
        if above and above[-1].text.startswith('"') and above[-1].text.rstrip().endswith('"'):
            habits[_WHOLE_FILE] = ["quoted"]
        quoting = _quoting(wishes, habits)
        names = [name for name in layout.names if name != ERROR_COLUMN]
        widths = _widths(layout)

        def filled(source: Iterator[Line]) -> Iterator[Cells]:
            cut = rows(
                source, layout.delimiter, spaced=layout.spaced, quoting=quoting, widths=widths
            )
            return (row for row in cut if row.fault or row.filled)

        def every_row() -> Iterator[Cells]:
            return filled(islice(lines.from_top(), layout.header_ends, None))

        footer = wishes.footer or 0
        data = without_footer(filled(lines), footer)
        verdicts: Iterator[tuple[Cells, str | None]] = zip(data, repeat(None))
        if wishes.footer != 0 and not self._is_of_format_1:
            before = max(line, layout.header_ends)
            verdicts = judged(data, every_row, columns, before, footer, self.name)
        for row, not_data in verdicts:
            cells, uncorrected = self._cells(row, layout)
            row = row if cells is row.cells else row._replace(cells=cells)
            item, fault = self._item(row, names, layout.delimiter, {} if not_data else habits)
            if not_data and not row.fault:
                fault = f"{fault} It {not_data}" if isinstance(item, RawCells) else not_data
            elif uncorrected and not isinstance(item, RawCells):
                item, fault = RawLine(layout.delimiter.join(cells)), uncorrected
                item.columns = names
            yield TextItem(row.lines, item, fault, dict(habits), cells)

    def parse_ordinary(self, texts: list[str], cursor: dict[str, Any], studied: Any) -> Ordinary:
        layout, _, columns = studied
        widths = _widths(layout)
        names = layout.names[: widths[0]]
        if not (names and all(names)) or ERROR_COLUMN in names:
            return Ordinary([], [])
        quoting = _quoting(self._wishes, cursor.get("learnt", {}))
        table, ends = sound_rows(
            texts, layout.delimiter, spaced=layout.spaced, quoting=quoting, widths=widths
        )
        width, initial, may_differ = len(names), names[0][0], columns.may_differ
        has_formula = '="' in "".join(texts)
        count = 0
        for cells in table:
            if len(cells) != width and (len(cells) not in widths or any(cells[width:])):
                break
            first = cells[0]
            if not first.strip().strip("\x1a") and not Cells([], cells).filled:
                break
            if may_differ(cells) or (initial in first.lower() and header_key(first) == names[0]):
                break
            if has_formula and any(map(_AS_FORMULA.match, cells)):
                break
            count += 1
        # Totals and a footer are known only by what does not follow them.
        del table[max(0, count - ROWS_AHEAD - (self._wishes.footer or 0)) :]
        return Ordinary([*map(Row, map(zip, repeat(names), table))], ends)

    def as_model(self, item: Any, text: str, learnt: Habits, studied: Any) -> Any:
        assert self._typist
        model, fault = self._typist.build(item, studied[0].delimiter, learnt)
        return None if fault else model

    def _as_rejects(self, failed: list[tuple[TextItem, str]], studied: Any) -> Rejects:
        """Return the failed rows as a CSV file, with a column for their errors.

        The header is one of the rows `above` the data, unless the user has named the columns.
        """
        layout, above, _ = studied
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
                error += _checksum_of_cells(cells)
            table.append([*cells[:width], *[""] * (width - len(cells)), error, *cells[width:]])
        return Rejects("csv", "".join(csv_rows(table, layout.delimiter)).encode("utf-8-sig"))

    def _cells(self, row: Cells, layout: Layout) -> tuple[list[str], str | None]:
        """Return the row's cells without what was added to them for a spreadsheet's sake."""
        if ERROR_COLUMN in layout.names and not row.fault:
            place = layout.names.index(ERROR_COLUMN)
            own = [*map(without_guard, row.cells[:place] + row.cells[place + 1 :])]
            # It was malformed, and its error still ends with the checksum of these very cells.
            is_uncorrected = "".join(row.cells[place : place + 1]).endswith(_checksum_of_cells(own))
            return own, UNCORRECTED if is_uncorrected else None
        if '="' in row.lines[0].text and not self._is_of_format_1:
            return [_AS_FORMULA.sub(r"\1", cell) for cell in row.cells], None
        return row.cells, None

    def _item(
        self, row: Cells, names: list[str], delimiter: str, habits: Habits
    ) -> tuple[Any, str | None]:
        cells = row.cells
        named = Row((name, cell) for name, cell in zip(names, cells, strict=False) if name)
        needed = _needed(names)
        unnamed = [c for at, c in enumerate(cells) if at >= len(names) or not names[at]]
        if row.fault or len(cells) < needed or any(cell.strip() for cell in unnamed):
            raw = RawLine(cells[0]) if row.fault else RawCells(cells)
            raw.columns = names
            return raw, row.fault or f"has {len(cells)} cells, but the header has {needed}."
        may_repeat = len(named) > 1 and header_key(cells[0]) == names[0]
        if may_repeat and all(header_key(cell) == name for name, cell in named.items()):
            return named, "repeats the header, perhaps because several files were joined."
        if not self._typist:
            return named, None
        item, fault = self._typist.build(named, delimiter, habits)
        if fault:
            item = UnfitRow(named)
            item.read = partial(self._typist.build, delimiter=delimiter, habits={})
        return item, fault


def _header_lines(header: Any, *, has_names: bool) -> tuple[int | None, int | None]:
    match header:
        case None:
            return None, None
        case int(line) if line > 0 or (line == 0 and has_names):
            return line, None
        case [int(first), int(last)] if 0 < first <= last:
            return first, last
    raise UsageError(
        "header= is a line number from 1, its first and last line as in (1, 2), or False together "
        "with names=[...]."
    )


def _quoting(wishes: Wishes, habits: Habits) -> bool | None:
    return True if wishes.quoting is None and _WHOLE_FILE in habits else wishes.quoting


def _widths(layout: Layout) -> range:
    return range(_needed(layout.names), len(layout.names) + 1)


def _needed(names: list[str]) -> int:
    """Return how many cells a row must have. Empty columns at the end may be left out."""
    needed = len(names)
    while needed and not names[needed - 1]:
        needed -= 1
    return needed


def _checksum_of_cells(cells: list[str]) -> str:
    """Return a checksum that ignores empty cells at the end, which spreadsheets add and drop."""
    text = "\0".join(cells).rstrip("\0")
    return f" [{zlib.crc32(text.encode(errors='replace')):08x}]"
