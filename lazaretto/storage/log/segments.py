"""A segment: a block of records in one zstandard frame, from which each comes back exactly.

Checksums do not compress, so they are left out and worked out again. A line is `+` and a record's
body with `"prev":0` for the hash of the record before it, `!` and any other bytes in base64, or
empty for a record that is missing. The last line is the SHA-256 of all the records as they were.
"""

import base64
import hashlib
from collections.abc import Sequence

import zstandard

from lazaretto.model import records

# Part of the format: it says which segment holds a record.
RECORDS = 256
_IMPLIED = b'"prev":0'


def block_of(seq: int) -> int:
    """The number of the segment that holds record `seq`, from 1."""
    return (seq - 1) // RECORDS + 1


def seqs_of(block: int) -> range:
    return range((block - 1) * RECORDS + 1, block * RECORDS + 1)


def pack(block: Sequence[bytes | None]) -> bytes:
    lines = []
    before = None
    for data in block:
        line = b"+" + records.body_of(data).replace(_link(before), _IMPLIED, 1) if data else b""
        if data is not None and (b"\n" in line or _restore(line, before) != data):
            line = b"!" + base64.b64encode(data)
        lines.append(line)
        before = data
    return zstandard.compress(b"\n".join([*lines, _checksum(block)]), 9)


def unpack(segment: bytes) -> list[bytes | None] | None:
    """None if the bytes are not what was written."""
    block: list[bytes | None] = []
    try:
        *lines, checksum = decompress(segment).split(b"\n")
        for line in lines:
            block.append(_restore(line, block[-1] if block else None))
    except (zstandard.ZstdError, ValueError):
        return None
    return block if len(block) == RECORDS and checksum == _checksum(block) else None


def decompress(frame: bytes, like: zstandard.ZstdCompressionDict | None = None) -> bytes:
    # As a stream: damage to the size in a frame's header must not be taken at its word.
    return zstandard.ZstdDecompressor(like, 2**30).decompressobj().decompress(frame)


def _link(before: bytes | None) -> bytes:
    if not before or not before[:80].isascii():
        return _IMPLIED
    return b'"prev":"%s"' % records.digest(before).encode()


def _restore(line: bytes, before: bytes | None) -> bytes | None:
    if line.startswith(b"+"):
        return records.wrap(line[1:].replace(_IMPLIED, _link(before), 1))
    return base64.b64decode(line[1:]) if line else None


def _checksum(block: Sequence[bytes | None]) -> bytes:
    return hashlib.sha256(b"\0".join(data or b"" for data in block)).hexdigest().encode()
