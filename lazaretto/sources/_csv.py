"""CSV files."""

import copy
import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, Self, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel

from lazaretto.errors import UsageError
from lazaretto.sources.base import Source
from lazaretto.sources.text.cells import Habits, ModelBuilder
from lazaretto.sources.text.layout import Layout, Wishes, find_layout, header_key
from lazaretto.sources.text.rows import Cells, rows
from lazaretto.sources.text.scanner import Lines
from lazaretto.sources.text.source import Found, PathLike, TextSource

M = TypeVar("M", bound=BaseModel)

# Among the habits of columns: the header is in quotes, so quotes are no ordinary characters.
_WHOLE_FILE = ""


class CsvOptions(TypedDict, total=False):
    """The keywords of `csv`, for editors."""

    encoding: str
    delimiter: str
    header: int | Literal[False]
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

    The encoding, delimiter and header line are detected. Where the file is ambiguous, an error
    names the option to pass. Headers are stripped and lower-cased, but `row["Name"]` works in any
    case. Blank rows are ignored. A row that is malformed, or does not fit the model, is a poison
    unit.

    A unit's key is its row's number among the data rows. A resume seeks to the next row. If a
    finished row has changed, the job is parked as `source_changed`.

    Args:
        path: A local path or an `s3://` URL. The file may be gzipped.
        model: A pydantic model to convert each row to. Columns are matched to its fields, ignoring
            case, spaces, hyphens and underscores.
        **options: The options below.

    Keyword Args:
        encoding (str): The file's encoding. By default UTF-8, UTF-16 and UTF-32 are detected, and
            anything else is read as Windows-1252.
        delimiter (str): The character between cells. By default a comma, semicolon, tab or `|` is
            detected.
        header (int | False): The header's line number, from 1, or `False` if there is no header.
        names (Sequence[str]): Column names to use instead of the header's. Required with
            `header=False`.
        decimal (str): The decimal mark, `"."` or `","`, for a model's number fields.
        date_format (str): A `strptime` format, such as `"%d/%m/%Y"`, for a model's date fields.
        quoting (bool): `False` treats quotes as ordinary characters. `True` lets a quoted cell span
            lines, even if they look like separate rows.
        footer (int): How many rows at the end to ignore, such as totals. Blank rows do not count.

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
    """What `csv` returns."""

    kind = "csv"

    def __init__(
        self,
        path: PathLike,
        model: type[BaseModel] | None,
        *,
        encoding: str | None = None,
        delimiter: str | None = None,
        header: int | None = None,
        names: Sequence[str] | None = None,
        decimal: Literal[".", ","] | None = None,
        date_format: str | None = None,
        quoting: bool | None = None,
        footer: int = 0,
    ) -> None:
        super().__init__(path, encoding)
        if header is not None and (header < 0 or (header == 0 and not names)):
            raise UsageError("header= is a line number from 1, or False together with names=[...].")
        if names and (
            isinstance(names, str) or len({*names} - {""}) != len([*filter(None, names)])
        ):
            raise UsageError("names= is a list of different names, one for each column.")
        if (delimiter is not None and len(delimiter) != 1) or decimal not in (None, ".", ","):
            raise UsageError('delimiter= is one character, and decimal= is "." or ",".')
        if not isinstance(quoting, bool | None):  # csv.QUOTE_NONE is 3, and so would be true
            raise UsageError("quoting= is True, or False if quotes are ordinary characters.")
        if type(footer) is not int or footer < 0:
            raise UsageError("footer= is the number of rows at the end that are not data.")
        self._typist = typist = ModelBuilder(model, decimal, date_format) if model else None
        required, known = (typist.required, typist.known) if typist else ((), ())
        self._wishes = Wishes(delimiter, header, names, required, known, quoting, footer)
        self.due = model or Row

    @property
    def reference(self) -> str:
        """With the options that would have made the finished rows other rows."""
        given = self._wishes[:3]
        return super().reference + ("" if given == (None,) * 3 else f" {json.dumps(given)}")

    def layout(self, sample: Lines) -> Any:
        layout = find_layout(sample, self._wishes, self.name)
        if self._typist and not layout.names:
            raise UsageError(
                f"{self.name} has no header, and so none of its model's columns. If it was cut "
                "short or is still being written, retry once it is whole."
            )
        return [*layout]

    def parse(self, lines: Lines, cursor: dict[str, Any], *, from_top: bool) -> Iterator[Found]:
        layout = Layout(*cursor["layout"])
        habits = dict(cursor.get("learnt", {}))
        above = [next(lines) for _ in range(layout.header_ends if from_top else 0)]
        if above and above[-1].text.startswith('"') and above[-1].text.rstrip().endswith('"'):
            habits[_WHOLE_FILE] = ["quoted"]
        quoting = self._wishes.quoting
        found = rows(
            lines,
            layout.delimiter,
            spaced=layout.spaced,
            quoting=True if quoting is None and _WHOLE_FILE in habits else quoting,
            widths=range(_needed(layout.names), len(layout.names) + 1),
        )
        # A row is data only once as many as the footer has have come after it.
        held: deque[Cells] = deque()
        for row in found:
            if row.filled or row.fault:
                held.append(row)
            if len(held) > self._wishes.footer:
                row = held.popleft()
                yield Found(row.lines, *self._item(row, layout, habits), learnt=dict(habits))

    def _item(self, row: Cells, layout: Layout, habits: Habits) -> tuple[Any, str | None]:
        names = layout.names
        cells = row.cells
        named = Row((name, cell) for name, cell in zip(names, cells, strict=False) if name)
        needed = _needed(names)
        unnamed = [c for at, c in enumerate(cells) if at >= len(names) or not names[at]]
        if row.fault:
            return cells[0], row.fault
        if len(cells) < needed or any(cell.strip() for cell in unnamed):
            return cells, f"has {len(cells)} cells, but the header has {needed}."
        if len(named) > 1 and all(header_key(cell) == name for name, cell in named.items()):
            return named, "repeats the header, perhaps because several files were joined."
        if not self._typist:
            return named, None
        item, fault = self._typist.build(named, layout.delimiter, habits)
        if fault:
            item = UnfitRow(named)
            item.read = partial(self._typist.build, delimiter=layout.delimiter, habits={})
        return item, fault


def _needed(names: list[str]) -> int:
    """How many cells a row must have: empty columns at the end may be left out."""
    return len("".join("x" if name else " " for name in names).rstrip())
