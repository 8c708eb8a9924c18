"""What the text sources share: a cursor into a file, and noticing that the file has changed."""

import gzip
import logging
import os
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.evidence.masking import storable
from lazaretto.sources.alignment import realign
from lazaretto.sources.base import BuiltIn
from lazaretto.sources.entry import Entry
from lazaretto.sources.text import encoding as encodings
from lazaretto.sources.text.raw import RawFile, Touched
from lazaretto.sources.text.scanner import Line, Lines, Spot, checksum
from lazaretto.values.identity import identity

T = TypeVar("T")

PathLike = str | os.PathLike[str]

_SAMPLE = 256 * 1024
_CHEAP_TO_COUNT = 2 * 2**20

logger = logging.getLogger("lazaretto")


class Found(NamedTuple):
    """An item and its lines. `fault` finishes a sentence that begins with their numbers."""

    lines: list[Line]
    item: Any
    fault: str | None = None
    # What the source has learnt of the file by now, to be kept in the cursor.
    learnt: Any = None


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
        self._has_warned = False

    def layout(self, sample: Lines) -> Any:
        """JSON data on how to read this file, from its first lines. It is kept in the cursor."""

    @abstractmethod
    def parse(self, lines: Lines, cursor: dict[str, Any], *, from_top: bool) -> Iterator[Found]:
        """The items in `lines`, which follow `cursor`. One is put after the last line of each."""

    def notice(self, cursor: Any) -> str:
        if not (cursor and "guessed" in cursor):
            return ""
        return (
            f"The encoding of {self.name} was guessed: it is read as {cursor['guessed']}. If its "
            'text looks wrong, name the right one, as in encoding="cp1250".'
        )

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
        from_top = "spot" not in cursor
        if from_top:
            cursor = cursor | self._survey(file)
        elif self._encoding and encodings.transport(cursor["encoding"]) == "latin-1":
            # It may have been given only now, as a poison line asked.
            cursor = cursor | {"encoding": encodings.detect(b"", self._encoding, self.name)[0]}
            cursor.pop("guessed", None)
        spot = Spot(*cursor["spot"])
        file.bytes.seek(spot.offset)
        lines = Lines(file.bytes, cursor["encoding"], spot)
        for found in self.parse(lines, cursor, from_top=from_top):
            first = found.lines[0].end.line
            end = found.lines[-1].end
            number = cursor.get("number", 0) + 1
            cursor = cursor | {
                "spot": [*end],
                "passed": cursor["passed"] + 1,
                "last": identity("".join(line.text for line in found.lines).rstrip("\r\n")),
                "number": number,
            }
            if found.learnt:
                cursor["learnt"] = found.learnt
            if lines.guessed:
                cursor["guessed"] = encodings.WINDOWS_1252
            if "guessed" in cursor and not self._has_warned:
                self._has_warned = True
                logger.warning("%r", self.notice(cursor))
            where = f"Line {first}" if first == end.line else f"The row on lines {first}-{end.line}"
            fault = next(filter(None, [*(line.fault for line in found.lines), found.fault]), None)
            fault = fault and f"{where} of {self.name} {fault}"
            yield Entry(str(number), found.item, cursor, fault, self.due, cursor["last"])

    def _survey(self, file: RawFile) -> dict[str, Any]:
        sample = file.bytes.read(_SAMPLE)
        encoding, bom = encodings.detect(sample, self._encoding, self.name)
        start = Spot(bom, zlib.crc32(sample[:bom]))
        file.bytes.seek(bom)
        first_lines = Lines(file.bytes, encoding, start)
        layout = self.layout(first_lines)
        first_lines.let_go()
        found = {"encoding": encoding, "layout": layout, "stamp": file.stamp}
        if not (bom or self._encoding) and encodings.transport(encoding) != "latin-1":
            found["guessed"] = encoding
        return found | {"spot": [*start], "passed": 0}
