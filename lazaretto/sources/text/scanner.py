"""Finds a file's encoding, and reads its lines, each with the exact place where it ends.

Only Unicode is recognised. No detector can tell one code page from another in a small file.
"""

import codecs
import io
import json
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat, takewhile
from typing import BinaryIO, NamedTuple

from lazaretto.errors import UnknownEncoding, UsageError
from lazaretto.evidence.masking import RawLine

# The file has no mark and no named encoding. It is UTF-8 for as long as no line shows otherwise.
UNNAMED = "unnamed"
# In a stage that format 1 has begun, each line that is not UTF-8 is read as Windows-1252.
WESTERN = "western"

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
}
# Python's codecs for text that begins with a byte order mark, and for text that does not.
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_WIDE = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_SHOWN = 200


def detect_encoding(sample: bytes, given: str | None, name: str) -> str:
    """Return a codec that can start anywhere in the file, or `UNNAMED`. A mark outranks `given`."""
    for start, what in _NOT_TEXT.items():
        if sample.startswith(start):
            raise UsageError(f"{name} is {what}. Save it as text, plain or gzipped.")
    found = json.detect_encoding(sample)
    if found in _MARKED:
        return _with_byte_order(found, sample)
    if given or found in _WIDE:
        return named_encoding(given or found)
    # Without a mark, UTF-16 is known only if it begins with a Latin letter. Each line has a NUL.
    if 1 < sample.count(b"\n") <= sample.count(b"\0"):
        raise UsageError(
            f'{name} is full of NUL bytes. If it is UTF-16, give encoding="utf-16-le" or '
            '"utf-16-be". If they belong to its text, give encoding="utf-8".'
        )
    return UNNAMED


def named_encoding(given: str) -> str:
    try:
        return _with_byte_order(codecs.lookup(given).name, b"")
    except LookupError:
        raise UsageError(
            f'There is no encoding {given!r}. Give a Python codec name, such as "cp1250".'
        ) from None


def _with_byte_order(codec: str, sample: bytes) -> str:
    """Return a codec that needs no byte order mark, since a resume seeks past that."""
    if codec not in _MARKED[1:]:
        return codec.removesuffix("-sig")
    return f"{codec}-be" if sample.startswith("\ufeff".encode(f"{codec}-be")) else f"{codec}-le"


def transport_codec(encoding: str) -> str:
    """Return a codec that finds the ends of lines and gives their bytes back exactly."""
    return encoding if encoding in _WIDE else "latin-1"


def _codec_of(encoding: str) -> str:
    return "utf-8" if encoding in (UNNAMED, WESTERN) else encoding


def decode_line(raw: bytes, encoding: str) -> tuple[str, str | None]:
    """Return the line's text, and why that cannot be trusted, if so.

    Under `UNNAMED` it raises `UnicodeDecodeError` instead, since the fault is the whole file's.
    """
    codec = _codec_of(encoding)
    try:
        return raw.decode(codec), None
    except UnicodeDecodeError:
        if encoding == UNNAMED:
            raise
    if encoding == WESTERN:
        return decode_line(raw, "cp1252")
    advice = 'Correct it, or name the file\'s encoding, as in encoding="cp1250".'
    return raw.decode(codec, "replace"), f"is not valid {codec}. {advice}"


def not_unicode(
    name: str, number: int, error: UnicodeDecodeError, first_lines: Sequence[str]
) -> UnknownEncoding:
    """Return the error for line `number`. The header, if there is one, is among `first_lines`."""
    around = error.object[max(0, error.start - _SHOWN // 2) :][:_SHOWN]
    line = RawLine(around.decode(errors="backslashreplace").strip())
    line.columns = re.split(r"[,;\t|\r\n]", "\n".join(first_lines))
    return UnknownEncoding(
        f"{name} is not Unicode, and its encoding is never guessed. Name it, and retry. Excel in "
        'Western Europe and the Americas writes encoding="cp1252". Others are "cp1250" (Central '
        'Europe), "cp1251" (Cyrillic) and "gbk" (Chinese). With "utf-8", only damaged lines are '
        f"poison units. Line {number} reads: {line}",
        line,
    )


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
        self._transport = transport_codec(encoding)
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
        is_cut = fault and self.encoding == UNNAMED
        try:
            text, undecodable = decode_line(raw, "utf-8" if is_cut else self.encoding)
        except UnicodeDecodeError as error:
            raise not_unicode(self._name, self._spot.line, error, self.first) from None
        if self._spot.line <= _FIRST_LINES:
            self.first.append(text[:10_000])
        # Files that were joined end to end have a byte order mark in the middle.
        return Line(text.removeprefix("\ufeff"), self._spot, fault or undecodable)

    def from_top(self) -> "Lines":
        """Return the file's lines from its first. These must have come to their end."""
        stream = self._text.buffer
        stream.seek(0)
        return Lines(stream, self.encoding, Spot(), self._name)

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


class Chunk:
    """The whole lines among a file's next bytes, up to the first that `Lines` must look at.

    Attributes:
        texts: the lines, with their endings.
    """

    def __init__(self, stream: BinaryIO, encoding: str, start: Spot, size: int) -> None:
        self.texts: list[str] = []
        self._start = self._latest = start
        if start.open or encoding in _WIDE:
            return
        stream.seek(start.offset)
        # The last may be cut off, if only between its CR and its LF.
        self._raw = stream.read(size).splitlines(keepends=True)[:-1]
        with suppress(UnicodeDecodeError):
            self.texts.extend(map(bytes.decode, self._raw, repeat(_codec_of(encoding))))
        if "\ufeff" in "".join(self.texts):
            self.texts = [*takewhile(lambda text: text[:1] != "\ufeff", self.texts)]

    def spot_after(self, count: int) -> Spot:
        """Return where so many of these lines end. It is quickest for one after another."""
        first, known = self._start.line, self._latest
        known = known if known.line <= first + count else self._start
        raw = b"".join(self._raw[known.line - first : count])
        spot = Spot(known.offset + len(raw), zlib.crc32(raw, known.crc), first + count)
        self._latest = spot
        return spot


def checksum(stream: BinaryIO, length: int) -> int | None:
    """Return the CRC of the next `length` bytes, or None if there are fewer."""
    crc = 0
    while length:
        if not (data := stream.read(min(length, 2**20))):
            return None
        crc = zlib.crc32(data, crc)
        length -= len(data)
    return crc
