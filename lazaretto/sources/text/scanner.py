"""A file's lines, each with the exact place where it ends."""

import io
import zlib
from typing import BinaryIO, NamedTuple

from lazaretto.errors import UsageError
from lazaretto.sources.text import encoding as encodings

LONGEST_LINE = 64 * 2**20
_FIRST_LINES = 20


class Spot(NamedTuple):
    """A position in a file: after `offset` bytes, which have this `crc` and `line` lines."""

    offset: int = 0
    crc: int = 0
    line: int = 0
    # The last line had no ending, so what has been added since may be more of it.
    open: bool = False


class Line(NamedTuple):
    """One line as text, and where it ends in the file."""

    text: str
    end: Spot
    fault: str | None = None


class Lines:
    """Iterates over a stream's lines. LF, CRLF and CR each end a line, and are kept."""

    def __init__(self, stream: BinaryIO, encoding: str, start: Spot, name: str) -> None:
        self._name = name
        self.encoding = encoding
        self._transport = encodings.transport(encoding)
        self._text = io.TextIOWrapper(stream, self._transport, "surrogatepass", newline="")
        self._spot = start
        # The file's first lines, which say whether an undecodable one may hold a secret.
        self.first: list[str] = []

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> Line:
        if self._spot.open:
            self._piece()  # nothing, or the ending that the last line has been given since
        if not (raw := self._piece()):
            raise StopIteration
        fault: str | None = None
        if self._spot.open and len(raw) > LONGEST_LINE:
            while self._spot.open and self._piece():
                pass
            raw = raw[:400]
            fault = f"is longer than the limit of {LONGEST_LINE // 2**20} MiB."
        self._spot = self._spot._replace(line=self._spot.line + 1)
        # The cut may have split a character, which says nothing of the file.
        is_cut = fault and self.encoding == encodings.UNNAMED
        try:
            text, undecodable = encodings.decode(raw, "utf-8" if is_cut else self.encoding)
        except UnicodeDecodeError as error:
            raise encodings.not_unicode(self._name, self._spot.line, error, self.first) from None
        if self._spot.line <= _FIRST_LINES:
            self.first.append(text[:10_000])
        # Files that were joined end to end have a byte order mark in the middle.
        return Line(text.removeprefix("\ufeff"), self._spot, fault or undecodable)

    def from_top(self) -> "Lines":
        """Return the file's lines from its first. These must have come to their end."""
        stream = self._text.buffer
        stream.seek(0)
        # It is kept, since a wrapper that is dropped closes its stream.
        self._again = Lines(stream, self.encoding, Spot(), self._name)
        return self._again

    def let_go(self) -> None:
        """Leave the stream open for others."""
        self._text.detach()

    def _piece(self) -> bytes:
        try:
            piece = self._text.readline(LONGEST_LINE + 1)
        except UnicodeDecodeError:
            raise UsageError(f"The file is cut off, or is not {self.encoding}.") from None
        raw = piece.encode(self._transport, "surrogatepass")
        if raw:
            offset, crc, line, _ = self._spot
            ended = piece.endswith(("\n", "\r"))
            self._spot = Spot(offset + len(raw), zlib.crc32(raw, crc), line, not ended)
        return raw


def checksum(stream: BinaryIO, length: int) -> int | None:
    """Of the next `length` bytes. None if there are fewer."""
    crc = 0
    while length:
        if not (data := stream.read(min(length, 2**20))):
            return None
        crc = zlib.crc32(data, crc)
        length -= len(data)
    return crc
