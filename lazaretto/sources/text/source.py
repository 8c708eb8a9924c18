"""What the text sources share: a cursor into a file, and noticing that the file has changed."""

import copy
import gzip
import os
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, Self, TypeVar

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.evidence.masking import storable
from lazaretto.sources.base import BuiltIn, Entry, Rejects, pair_with_errors
from lazaretto.sources.iterable import realign
from lazaretto.sources.text import scanner as encodings
from lazaretto.sources.text.raw import RawFile, Touched
from lazaretto.sources.text.scanner import Line, Lines, Spot, checksum
from lazaretto.values.digest import identity

T = TypeVar("T")

PathLike = str | os.PathLike[str]

_SAMPLE = 64 * 1024
_CHEAP_TO_COUNT = 2 * 2**20


class TextItem(NamedTuple):
    """An item and its lines. `fault` finishes a sentence that begins with their numbers."""

    lines: list[Line]
    item: Any
    fault: str | None = None
    # What the source has learnt of the file by now, to be kept in the cursor.
    learnt: Any = None
    # For a table: the row as it was cut, whatever was made of it.
    cells: Sequence[str] = ()


class TextSource(BuiltIn[T]):
    """The base of the sources that read a text file. A unit's key is its number.

    A resume seeks. If the file's stamp has changed, it first checks the bytes behind the cursor.
    """

    kind: str
    due: Any = Any
    _is_by_position = True

    def __init__(self, path: PathLike, encoding: str | None) -> None:
        self._path = os.fspath(path)
        self._encoding = encoding
        self.name = storable(os.path.basename(self._path))
        self._is_of_format_1 = False

    def _as_begun_in_format_1(self) -> Self:
        begun = copy.copy(self)
        begun._is_of_format_1 = True
        return begun

    def layout(self, sample: Lines) -> Any:
        """JSON data on how to read this file, from its first lines. It is kept in the cursor."""

    def study(self, sample: Lines, layout: Any) -> Any:
        """Return what `parse` needs to know of the first lines, and is too large for the cursor."""

    @abstractmethod
    def parse(self, lines: Lines, cursor: dict[str, Any], studied: Any) -> Iterator[TextItem]:
        """The items in `lines`, which follow `cursor`. One is put after the last line of each."""

    @abstractmethod
    def _as_rejects(self, failed: list[tuple[TextItem, str]], studied: Any) -> Rejects: ...

    def _rejects(self, errors: Mapping[str, list[str]], cursor: Any) -> Rejects | None:
        with RawFile(self._path) as file:
            start = self._survey(file, cursor or {})
            studied, items = self._found(file, start)
            failed = pair_with_errors(((found, _mark(found)) for found in items), errors)
            return None if failed is None else self._as_rejects(failed, studied)

    @property
    def reference(self) -> str:
        return f"{self.kind} {self._path}"

    def total(self) -> int | None:
        with RawFile(self._path) as file:
            if file.size * (20 if isinstance(file.bytes, gzip.GzipFile) else 1) > _CHEAP_TO_COUNT:
                return None
        return sum(1 for _ in self.read(None))

    def read(self, cursor: Any) -> Iterator[Entry[T]]:
        if cursor:  # now, and not when the first entry is asked for
            with RawFile(self._path) as file:
                cursor = self._verified(file, cursor)
        return self._follow(cursor)

    def read_changed(self, cursor: Any) -> Iterator[Entry[T]]:
        passed = self._realign(cursor)[0]
        last = next(islice(self._follow(None), passed - 1, None)).cursor if passed else {}
        return self._follow(last | {"number": cursor["number"]})

    def _realign(self, cursor: Any) -> tuple[int, str]:
        marks = (entry.cursor["last"] for entry in self._follow(None))
        return realign(marks, cursor["passed"], cursor["last"])

    def _follow(self, cursor: Any) -> Iterator[Entry[T]]:
        cursor = cursor or {}
        while True:
            try:
                with RawFile(self._path) as file:
                    for entry in self._entries(file, self._verified(file, cursor)):
                        cursor = entry.cursor
                        yield entry
                        file.watch()
                return
            except Touched:
                continue
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise UsageError(
                    f"{self.name} is a damaged or cut-off gzip file: {error}"
                ) from None

    def _verified(self, file: RawFile, cursor: Any) -> Any:
        if "spot" not in cursor or cursor["stamp"] == file.stamp:
            return cursor
        spot = Spot(*cursor["spot"])
        same = checksum(file.bytes, spot.offset) == spot.crc
        if not same or (spot.open and file.bytes.read(2).strip(b"\0")[:1] not in b"\r\n"):
            raise SourceChanged(f"{self.name} has changed. {self._realign(cursor)[1]}")
        return cursor | {"stamp": file.stamp}

    def _entries(self, file: RawFile, cursor: dict[str, Any]) -> Iterator[Entry[T]]:
        if "spot" not in cursor:
            cursor = cursor | self._survey(file, {})
        elif self._encoding and encodings.transport_codec(cursor["encoding"]) == "latin-1":
            # It may have been given only now, as an error asked. But a mark still outranks it.
            given = encodings.detect_encoding(file.start(_SAMPLE), self._encoding, self.name)
            cursor = cursor | {"encoding": given}
        for found in self._found(file, cursor)[1]:
            first = found.lines[0].end.line
            end = found.lines[-1].end
            number = cursor.get("number", 0) + 1
            cursor = cursor | {
                "spot": [*end],
                "passed": cursor["passed"] + 1,
                "last": _mark(found),
                "number": number,
            }
            if found.learnt:
                cursor["learnt"] = found.learnt
            where = f"Line {first}" if first == end.line else f"The row on lines {first}-{end.line}"
            fault = next(filter(None, [*(line.fault for line in found.lines), found.fault]), None)
            fault = fault and f"{where} of {self.name} {fault}"
            yield Entry(str(number), found.item, cursor, fault, self.due, cursor["last"])

    def _found(self, file: RawFile, cursor: dict[str, Any]) -> tuple[Any, Iterator[TextItem]]:
        """Return what `study` makes of the file, and the items after `cursor`."""
        spot = Spot(*cursor["spot"])
        top = self._lines(file, cursor["encoding"], Spot())
        studied = self.study(top, cursor["layout"])
        top.let_go()
        lines = self._lines(file, cursor["encoding"], spot)
        lines.first = top.first
        return studied, self.parse(lines, cursor, studied)

    def _lines(self, file: RawFile, encoding: str, start: Spot) -> Lines:
        file.bytes.seek(start.offset)
        return Lines(file.bytes, encoding, start, self.name)

    def _survey(self, file: RawFile, known: dict[str, Any]) -> dict[str, Any]:
        """Return the cursor before the first item. `known` is a later cursor, or empty."""
        encoding = known.get("encoding") or encodings.detect_encoding(
            file.start(_SAMPLE), self._encoding, self.name
        )
        if encoding == encodings.UNNAMED and self._is_of_format_1:
            encoding = encodings.WESTERN
        first_lines = self._lines(file, encoding, Spot())
        layout = known.get("layout") or self.layout(first_lines)
        first_lines.let_go()
        found = {"encoding": encoding, "layout": layout, "stamp": file.stamp}
        return found | {"spot": [*Spot()], "passed": 0}


def _mark(found: TextItem) -> str:
    return identity("".join(line.text for line in found.lines).rstrip("\r\n"))
