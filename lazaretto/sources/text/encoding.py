"""Which encoding a file has, and decoding its lines.

Only Unicode is recognised. No detector can tell one code page from another in a small file.
"""

import codecs
import json
import re
from collections.abc import Sequence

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


def detect(sample: bytes, given: str | None, name: str) -> str:
    """Return a codec that can start anywhere in the file, or `UNNAMED`. A mark outranks `given`."""
    for start, what in _NOT_TEXT.items():
        if sample.startswith(start):
            raise UsageError(f"{name} is {what}. Save it as text, plain or gzipped.")
    found = json.detect_encoding(sample)
    if found in _MARKED:
        return _with_byte_order(found, sample)
    if given or found in _WIDE:
        return named(given or found)
    # Without a mark, UTF-16 is known only if it begins with a Latin letter. Each line has a NUL.
    if 1 < sample.count(b"\n") <= sample.count(b"\0"):
        raise UsageError(
            f'{name} is full of NUL bytes. If it is UTF-16, give encoding="utf-16-le" or '
            '"utf-16-be". If they belong to its text, give encoding="utf-8".'
        )
    return UNNAMED


def named(given: str) -> str:
    try:
        return _with_byte_order(codecs.lookup(given).name, b"")
    except LookupError:
        raise UsageError(
            f'There is no encoding {given!r}. Give a Python codec name, such as "cp1250".'
        ) from None


def _with_byte_order(codec: str, sample: bytes) -> str:
    """A resume seeks past the mark, so its codec must not need one."""
    if codec not in _MARKED[1:]:
        return codec.removesuffix("-sig")
    return f"{codec}-be" if sample.startswith("\ufeff".encode(f"{codec}-be")) else f"{codec}-le"


def transport(encoding: str) -> str:
    """A codec that finds the ends of lines and gives their bytes back exactly."""
    return encoding if encoding in _WIDE else "latin-1"


def decode(raw: bytes, encoding: str) -> tuple[str, str | None]:
    """Return the line's text, and why that cannot be trusted, if so.

    Under `UNNAMED` it raises `UnicodeDecodeError` instead, since the fault is the whole file's.
    """
    codec = "utf-8" if encoding in (UNNAMED, WESTERN) else encoding
    try:
        return raw.decode(codec), None
    except UnicodeDecodeError:
        if encoding == UNNAMED:
            raise
    if encoding == WESTERN:
        return decode(raw, "cp1252")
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
