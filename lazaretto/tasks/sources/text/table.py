"""CSV files."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel

from lazaretto.errors import UsageError
from lazaretto.tasks.sources.base import Source
from lazaretto.tasks.sources.text.cells import Typist
from lazaretto.tasks.sources.text.layout import Layout, Wishes, find_layout, header_key
from lazaretto.tasks.sources.text.rows import Cells, rows
from lazaretto.tasks.sources.text.scanner import Lines
from lazaretto.tasks.sources.text.source import Found, PathLike, TextSource

M = TypeVar("M", bound=BaseModel)


class CsvOptions(TypedDict, total=False):
    encoding: str
    delimiter: str
    header: int | Literal[False]
    names: Sequence[str]
    decimal: Literal[".", ","]
    date_format: str


@overload
def csv(path: PathLike, **options: Unpack[CsvOptions]) -> Source[dict[str, str]]: ...
@overload
def csv(path: PathLike, *, model: type[M], **options: Unpack[CsvOptions]) -> Source[M]: ...
def csv(path: PathLike, *, model: type[BaseModel] | None = None, **options: Any) -> Source[Any]:
    """The rows of a local or `s3://` CSV file, gzipped or not: dicts of text, or else `model`s.

    The encoding, the delimiter and the header's line are found, unless given. `names` replaces
    the header, and is needed with `header=False`. `decimal` and `date_format` settle what a model
    could read two ways. A row that is malformed, or does not fit the model, is a poison unit.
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


class Table(TextSource[Any]):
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
        self._typist = Typist(model, decimal, date_format) if model else None
        self._wishes = Wishes(
            delimiter, header, names, self._typist.required if self._typist else ()
        )
        self.due = model or Row

    @property
    def reference(self) -> str:
        """With the options that would have made the finished rows other rows."""
        given = self._wishes[:3]
        return super().reference + ("" if given == (None,) * 3 else f" {json.dumps(given)}")

    def layout(self, sample: Lines) -> Any:
        return [*find_layout(sample, self._wishes, self.name)]

    def parse(self, lines: Lines, layout: Any, *, from_top: bool) -> Iterator[Found]:
        found = Layout(*layout)
        for _ in range(found.header_ends if from_top else 0):
            next(lines)
        for row in rows(lines, found.delimiter, spaced=found.spaced):
            if row.filled or row.fault:
                yield Found(row.lines, *self._item(row, found))

    def _item(self, row: Cells, layout: Layout) -> tuple[Any, str | None]:
        names, cells = layout.names, row.cells
        named = Row((name, cell) for name, cell in zip(names, cells, strict=False) if name)
        needed = len("".join("x" if name else " " for name in names).rstrip())
        unnamed = [c for at, c in enumerate(cells) if at >= len(names) or not names[at]]
        if row.fault:
            return cells[0], row.fault
        if len(cells) < needed or any(cell.strip() for cell in unnamed):
            return cells, f"has {len(cells)} cells, but the header has {needed}."
        if len(named) > 1 and all(header_key(cell) == name for name, cell in named.items()):
            return named, "repeats the header, as files that were joined do."
        return self._typist.build(named, layout.delimiter) if self._typist else (named, None)
