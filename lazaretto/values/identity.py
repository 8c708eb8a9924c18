"""A digest of an item that is the same in every process."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import Any
from uuid import UUID

from lazaretto.evidence.masking import fields_of

_SCALARS = (int, float, complex, Decimal, UUID, PurePath, date, time, timedelta, range, Enum)
# An item may point at something huge that all items share.
_PIECES = 2000
_DEPTH = 8


def essence(item: object) -> bytes:
    """A few bytes that stand for `item`, and show where they end. Quick for the commonest."""
    if type(item) is int and item.bit_length() <= 128:
        return b"i%x;" % item
    if type(item) is str and len(item) < 200 and item.isascii():
        return b"s%d:%s" % (len(item), item.encode())
    return b"d%s" % identity(item).encode()


def identity(item: object) -> str:
    """Objects count by their type and public attributes: a `repr` may hold an address."""
    digest = hashlib.blake2b(digest_size=8)
    for piece in islice(_pieces(item, _DEPTH), _PIECES):
        data = piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return digest.hexdigest()


def _pieces(item: Any, depth: int) -> Iterator[str | bytes]:
    if isinstance(item, str):
        yield f"'{item}"
    elif type(item) is int:
        yield hex(item)
    elif item is None or isinstance(item, _SCALARS):
        yield str(item)
    elif depth == 0:
        return
    elif (fields := fields_of(item)) is not None:
        yield f"{{{len(fields)}"
        if len(fields) <= _PIECES:
            for name in sorted(fields, key=lambda n: n if isinstance(n, str) else identity(n)):
                yield from _pieces(name, depth - 1)
                yield from _pieces(fields[name], depth - 1)
    elif isinstance(item, Sequence) and not isinstance(item, bytes | bytearray | memoryview):
        yield f"[{len(item)}"
        for each in item:
            yield from _pieces(each, depth - 1)
    elif isinstance(item, set | frozenset):
        yield f"<{len(item)}"
        if len(item) <= _PIECES:
            yield from sorted(repr(list(islice(_pieces(each, 2), 50))) for each in item)
    else:
        yield type(item).__name__
        with suppress(TypeError, ValueError, BufferError), memoryview(item) as view:
            if "O" not in view.format:
                yield view.tobytes()
        public = {n: v for n, v in getattr(item, "__dict__", {}).items() if n[0] != "_"}
        yield from _pieces(public, depth - 1)
