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
    """The rows of a CSV file: dicts of text, or else `model`s.

    A row that is malformed, or does not fit the model, is a poison unit.

    Args:
        path: a local path or an `s3://` URL. The file may be gzipped.
        model: a pydantic model for each row.
        encoding: by default it is found from the file.
        delimiter: by default it is found from the file.
        header: the header's line, or False for none. By default it is found.
        names: replace the header's, and are needed with `header=False`.
        decimal: "." or ",", where a model could read a number both ways.
        date_format: as for `strptime`, where a model could read a date two ways.
        quoting: with False, quotes are ordinary characters. With True they quote, even across lines
            that look like rows of their own.
        footer: so many of the last rows that are not blank are no data.
    """
    return Table(path, model, **options)


class Row(dict[str, str]):
    """Headers are kept in lower case without stray spaces, and are found in any spelling."""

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
    """One that does not fit the model. It can be read again once a cell has been patched."""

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
            return named, "repeats the header, as files that were joined do."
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
