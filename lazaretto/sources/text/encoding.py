"""Which encoding a file has, and decoding its lines."""

import codecs

from lazaretto.errors import UsageError

# No mark and no sign of UTF-8: each line that is not UTF-8 is read as Windows-1252.
WESTERN = "western"
WINDOWS_1252 = "Windows-1252"

_BOMS = (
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
_UNICODE = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
# One code page only. Given more, chardet takes a small file with "£5" or "Muñoz" for another.
_CANDIDATES = ("ascii", *_UNICODE, "cp1252")
# It knows UTF-16 only in a sample of some length.
_SHORTEST_SAMPLE = 64
_ADVICE = 'Correct it, or name the file\'s encoding, as in encoding="cp1250".'


def detect(sample: bytes, given: str | None, name: str) -> tuple[str, int]:
    """The encoding, and the length of its byte order mark."""
    for start, what in _NOT_TEXT.items():
        if sample.startswith(start):
            raise UsageError(f"{name} is {what}. Save it as text, plain or gzipped.")
    for bom, encoding in _BOMS:
        if sample.startswith(bom):
            return encoding, len(bom)
    if given:
        try:
            found = codecs.lookup(given).name
        except LookupError:
            raise UsageError(
                f'There is no encoding {given!r}. Give a Python codec name, such as "cp1250".'
            ) from None
        return {"utf-16": "utf-16-le", "utf-32": "utf-32-le", "utf-8-sig": "utf-8"}.get(
            found, found
        ), 0
    import chardet  # only jobs that read text pay for this

    sample *= 1 + _SHORTEST_SAMPLE // max(1, len(sample))
    guess = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=_CANDIDATES, compat_names=False
    )["encoding"]
    return guess if guess and guess in _UNICODE else WESTERN, 0


def transport(encoding: str) -> str:
    """A codec that finds the ends of lines and gives their bytes back exactly."""
    return encoding if encoding.startswith(("utf-16", "utf-32")) else "latin-1"


def decode(raw: bytes, encoding: str) -> tuple[str, str | None, bool]:
    """The line's text; why that cannot be trusted, if so; and whether Windows-1252 was assumed."""
    try:
        return raw.decode("utf-8" if encoding == WESTERN else encoding), None, False
    except UnicodeDecodeError:
        if encoding != WESTERN:
            return raw.decode(encoding, "replace"), f"is not valid {encoding}. {_ADVICE}", False
    text = raw.decode("cp1252", "replace")
    if "\ufffd" in text:
        return text, f"is neither UTF-8 nor {WINDOWS_1252}. {_ADVICE}", False
    return text, None, True
