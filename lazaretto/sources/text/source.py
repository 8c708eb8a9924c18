"""What the text sources share: a cursor into a file, and noticing that the file has changed."""

import copy
import gzip
import os
import zlib
from abc import abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self, TypeVar

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.evidence.masking import storable
from lazaretto.sources.base import (
    Block,
    BuiltIn,
    Entry,
    InBlocks,
    Rejects,
    pair_with_errors,
    positions_from,
)
from lazaretto.sources.iterable import realign
from lazaretto.sources.text import scanner as encodings
from lazaretto.sources.text.raw import RawFile, Touched
from lazaretto.sources.text.scanner import Chunk, Line, Lines, Spot, checksum
from lazaretto.values.digest import identity

T = TypeVar("T")

PathLike = str | os.PathLike[str]
Cursor = dict[str, Any]

_SAMPLE = 64 * 1024
_CHEAP_TO_COUNT = 2 * 2**20
# The items in so many bytes show how many lines an item has.
_COUNTED_FOR_FORECAST = 16 * 2**20
# So many items are read line by line, at the start and around any that is not ordinary.
_WITH_CARE = 16
# A chunk has room for so many items like those, and lies between these sizes in bytes.
_CHUNK_ITEMS = 100
_CHUNK_BYTES = 48 * 2**10, 2**20


class TextItem(NamedTuple):
    """An item and its lines. `fault` finishes a sentence that begins with their numbers."""

    lines: list[Line]
    item: Any
    fault: str | None = None
    # What the source has learnt of the file by now, to be kept in the cursor.
    learnt: Any = None
    # For a table: the row as it was cut, whatever was made of it.
    cells: Sequence[str] = ()

    @property
    def text(self) -> str:
        return "".join(line.text for line in self.lines)


class Ordinary(NamedTuple):
    """The items at the start of a chunk that need no care, and how many lines each ends after."""

    items: list[Any]
    ends: Sequence[int]


class TextSource(BuiltIn[T]):
    """The base of the sources that read a text file. A unit's key is its number.

    A resume seeks. If the file's stamp has changed, it first checks the bytes behind the cursor.
    """

    kind: str
    due: Any = Any
    has_model = False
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
    def parse(self, lines: Lines, cursor: Cursor, studied: Any) -> Iterator[TextItem]:
        """The items in `lines`, which follow `cursor`. One is put after the last line of each."""

    @abstractmethod
    def parse_ordinary(self, texts: list[str], cursor: Cursor, studied: Any) -> Ordinary:
        """Return the items that `parse` would find in these lines, as far as that is plain.

        It stops before anything odd. A model is left to `as_model`.
        """

    def as_model(self, item: Any, text: str, learnt: dict[str, Any], studied: Any) -> Any:
        """Return an ordinary item as the model, or None if it does not fit."""

    @abstractmethod
    def _as_rejects(self, failed: list[tuple[TextItem, str]], studied: Any) -> Rejects: ...

    def _rejects(self, errors: Mapping[str, list[str]], cursor: Any) -> Rejects | None:
        with RawFile(self._path) as file:
            start = self._survey(file, cursor or {})
            studied, first = self._studied(file, start)
            items = self._parsed(file, start, studied, first)
            failed = pair_with_errors(((found, _mark(found.text)) for found in items), errors)
            return None if failed is None else self._as_rejects(failed, studied)

    @property
    def reference(self) -> str:
        return f"{self.kind} {self._path}"

    def total(self) -> int | None:
        with RawFile(self._path) as file:
            if file.size * (20 if file.is_gzipped else 1) > _CHEAP_TO_COUNT:
                return None
        pieces = self._pieces(None)
        return sum(len([*each.items]) if isinstance(each, Block) else 1 for each in pieces)

    def _estimated_total(self, cursor: Any) -> int | None:
        with RawFile(self._path) as file:
            passed = 0
            for _, after in self._read(file, {}):
                passed = after["passed"]
                if (spot := Spot(*after["spot"])).offset > _COUNTED_FOR_FORECAST:
                    return round(file.estimated_lines() * int(passed) / spot.line)
        return passed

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
        return InBlocks(self._pieces(cursor))

    def _pieces(self, cursor: Any) -> Iterator[Entry[T] | Block]:
        cursor = cursor or {}
        while True:
            try:
                with RawFile(self._path) as file:
                    for piece, after in self._read(file, self._verified(file, cursor)):
                        cursor = after
                        yield piece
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

    def _read(self, file: RawFile, cursor: Cursor) -> Iterator[tuple[Entry[T] | Block, Cursor]]:
        """Yield what follows the cursor, each with the cursor after it.

        Lines are read in chunks for as long as they are ordinary. From there they are read one by
        one, just as a resume at that place would read them.
        """
        if "spot" not in cursor:
            cursor = cursor | self._survey(file, {})
        elif self._encoding and encodings.transport_codec(cursor["encoding"]) == "latin-1":
            # It may have been given only now, as an error asked. But a mark still outranks it.
            given = encodings.detect_encoding(file.start(_SAMPLE), self._encoding, self.name)
            cursor = cursor | {"encoding": given}
        studied, first = self._studied(file, cursor)
        with_care = _WITH_CARE
        while True:
            before = cursor
            for found in islice(self._parsed(file, cursor, studied, first), with_care):
                entry = self._careful_entry(cursor, found)
                yield entry, (cursor := entry.cursor)
            if (passed := cursor["passed"]) - before["passed"] < with_care:
                return
            size = (cursor["spot"][0] - before["spot"][0]) * _CHUNK_ITEMS // with_care
            size = min(max(size, _CHUNK_BYTES[0]), _CHUNK_BYTES[1])
            cursor = yield from self._in_chunks(file, cursor, studied, size)
            with_care = _WITH_CARE if cursor["passed"] - passed > _WITH_CARE else 2 * with_care

    def _careful_entry(self, cursor: Cursor, found: TextItem) -> Entry[T]:
        first, end = found.lines[0].end.line, found.lines[-1].end
        entry = self._entry(cursor, 1, found.text, end, found.item)
        if found.learnt:
            entry.cursor["learnt"] = found.learnt
        where = f"Line {first}" if first == end.line else f"The row on lines {first}-{end.line}"
        fault = next(filter(None, [*(line.fault for line in found.lines), found.fault]), None)
        entry.fault = fault and f"{where} of {self.name} {fault}"
        return entry

    def _in_chunks(
        self, file: RawFile, cursor: Cursor, studied: Any, size: int
    ) -> Generator[tuple[Entry[T] | Block, Cursor], None, Cursor]:
        """Yield as `_read` does, and return the cursor before an item that is not ordinary."""
        while True:
            chunk = Chunk(file.bytes, cursor["encoding"], Spot(*cursor["spot"]), size)
            items, ends = self.parse_ordinary(chunk.texts, cursor, studied)
            if not items:
                return cursor
            entry_at = partial(self._entry_in_chunk, cursor, chunk, ends)
            if not self.has_model:
                keys = positions_from(cursor["number"] + 1)
                cursor = entry_at(len(items) - 1, None).cursor
                yield Block(items, keys, entry_at), cursor
                continue
            # A model's validators are the user's code, which must not run ahead of the units.
            learnt = dict(cursor.get("learnt", {}))
            for index, item in enumerate(items):
                model = self.as_model(item, _text_at(chunk, ends, index), learnt, studied)
                if model is None:
                    return cursor
                entry = entry_at(index, model)
                if learnt:
                    entry.cursor["learnt"] = dict(learnt)
                yield entry, (cursor := entry.cursor)

    def _entry_in_chunk(
        self, cursor: Cursor, chunk: Chunk, ends: Sequence[int], index: int, item: Any
    ) -> Entry[T]:
        text = _text_at(chunk, ends, index)
        return self._entry(cursor, index + 1, text, chunk.spot_after(ends[index]), item)

    def _entry(self, cursor: Cursor, count: int, text: str, end: Spot, item: Any) -> Entry[T]:
        """Return the entry that is so many after `cursor`."""
        number = cursor.get("number", 0) + count
        mark = _mark(text)
        after = {"spot": [*end], "passed": cursor["passed"] + count, "last": mark, "number": number}
        return Entry(str(number), item, cursor | after, None, self.due, mark)

    def _studied(self, file: RawFile, cursor: Cursor) -> tuple[Any, list[str]]:
        """Return what `study` makes of the file, and the first lines that it has read."""
        top = self._lines(file, cursor["encoding"], Spot())
        return self.study(top, cursor["layout"]), top.first

    def _parsed(
        self, file: RawFile, cursor: Cursor, studied: Any, first: list[str]
    ) -> Iterator[TextItem]:
        lines = self._lines(file, cursor["encoding"], Spot(*cursor["spot"]))
        lines.first = first
        return self.parse(lines, cursor, studied)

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
        layout = known.get("layout") or self.layout(self._lines(file, encoding, Spot()))
        found = {"encoding": encoding, "layout": layout, "stamp": file.stamp}
        return found | {"spot": [*Spot()], "passed": 0}


def _text_at(chunk: Chunk, ends: Sequence[int], index: int) -> str:
    return "".join(chunk.texts[ends[index - 1] if index else 0 : ends[index]])


def _mark(text: str) -> str:
    return identity(text.rstrip("\r\n"))
