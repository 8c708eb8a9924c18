"""Which encoding a file has, and decoding its lines without guessing."""

import codecs
import re

from lazaretto.errors import UsageError

# No mark and no sign of UTF-8: each line that is not UTF-8 may be Windows-1252.
WESTERN = "western"

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
}
# Other alphabets come out as runs of accents, and other Latin code pages as symbols inside words.
_NOT_WESTERN = re.compile(r"[^\x00-\x7f]{4}|[a-z][¡-¦¨-¬¯±³¶¸¹¼-¿ƒˆ˜†‡‰‹›„‚][a-z]|[a-z][ÃÂŽ][a-z]")  # noqa: RUF001


def detect(sample: bytes, given: str | None, name: str) -> tuple[str, int]:
    """The encoding, and the length of its byte order mark."""
    for start, what in _NOT_TEXT.items():
        if sample.startswith(start):
            raise UsageError(f"{name} is {what}. Save it as text, plain or gzipped.")
    for mark, encoding in _MARKS:
        if sample.startswith(mark):
            return encoding, len(mark)
    if given:
        try:
            found = codecs.lookup(given).name
        except LookupError:
            raise UsageError(f"There is no encoding {given!r}.") from None
        return {"utf-16": "utf-16-le", "utf-32": "utf-32-le", "utf-8-sig": "utf-8"}.get(
            found, found
        ), 0
    even, odd = (sample[first:2000:2].count(0) for first in (0, 1))
    if max(even, odd) > len(sample[:2000]) / 8 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-be" if even > odd else "utf-16-le", 0
    wide = [_is_utf8(line) for line in sample.splitlines() if not line.isascii()]
    return "utf-8" if wide and 2 * sum(wide) >= len(wide) else WESTERN, 0


def _is_utf8(line: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(line + b"\n"[: len(line) < 10_000])
    except UnicodeDecodeError:
        return False
    return True


def transport(encoding: str) -> str:
    """A codec that finds the ends of lines and gives their bytes back exactly."""
    return encoding if encoding.startswith(("utf-16", "utf-32")) else "latin-1"


def decode(raw: bytes, encoding: str) -> tuple[str, str | None]:
    """The line's text and, if that cannot be trusted, why."""
    advice = 'Correct it, or name the file\'s encoding, as in encoding="cp1250".'
    try:
        return raw.decode("utf-8" if encoding == WESTERN else encoding), None
    except UnicodeDecodeError:
        if encoding != WESTERN:
            return raw.decode(encoding, "replace"), f"is not valid {encoding}. {advice}"
    text = raw.decode("cp1252", "replace")
    if "\ufffd" in text or _NOT_WESTERN.search(text):
        return text, f"is neither UTF-8 nor, by the look of it, Windows-1252. {advice}"
    return text, None
