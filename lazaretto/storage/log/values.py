"""Values too large for a record: each is a zstandard object, named by the SHA-256 of its JSON.

A loop's state may be compressed against an earlier one. Its object then begins with `like ` and
that one's name.
"""

import hashlib
from typing import Any

import zstandard
from pydantic_core import from_json, to_json

from lazaretto.errors import CorruptLog
from lazaretto.model.events import Stored
from lazaretto.storage.backends.base import Store
from lazaretto.storage.log.segments import decompress

INLINE_BYTES = 32 * 1024
_INLINE_STATE_BYTES = 1024
_LIKE = b"like "
_NAME_ENDS = 69
_LONGEST_CHAIN = 200

# Names and JSON: a whole value first, then each one that rests on the one before it.
Chain = list[tuple[str, bytes]]


class Values:
    """Stores and reads one job's values, in its records or beside them.

    Attributes:
        written: if it is set, each object that is stored is added to it, by its key.
    """

    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = folder
        self.written: dict[str, bytes] | None = None
        self._shared: tuple[str, list[Any]] = "", []

    def keep(self, value: Any, room: int = INLINE_BYTES) -> Stored:
        """Make a JSON value fit for a record. One above `room` is durable when this returns."""
        data = to_json(value)
        if len(data) > room:
            return self._put(data, [])
        return Stored(value=value)

    def keep_all(self, values: list[Any]) -> list[Stored]:
        """As `keep` for each, but with at most one object between them."""
        if len(values) == 1:
            return [self.keep(values[0])]
        blob = self.keep(values).blob
        return [
            Stored(blob=blob, item=n) if blob else Stored(value=v) for n, v in enumerate(values)
        ]

    def keep_state(self, value: Any, turn: int, chain: Chain) -> Stored:
        """As `keep`, for a loop. `chain` is that of the state before, and becomes this one's.

        Turn 7 (111 in binary) rests on 6 (110), and that on 4 (100), which is whole. So reading
        any state takes log n objects, and n states that each add a little take n log n of room.
        """
        if len(data := to_json(value)) <= _INLINE_STATE_BYTES:
            return Stored(value=value)
        del chain[turn.bit_count() - 1 :]
        return self._put(data, chain)

    def _put(self, data: bytes, chain: Chain) -> Stored:
        name = hashlib.sha256(data).hexdigest()
        kept = Stored(blob=name, size=len(data))
        known = [each for each, _ in chain]
        if name in known:
            del chain[known.index(name) + 1 :]
            return kept
        key = f"{self._folder}/{name}"
        frame = _compressed(data, chain)
        is_new = self._store.create(key, frame)
        if self.written is not None:
            self.written[key] = frame
        if not is_new:
            if stored := self.chain(name):  # which may rest on other states than ours would
                chain[:] = stored
                return kept
            # The unit is being run again because this very object was damaged.
            self._store.delete(key)
            self._store.create(key, frame)
        chain.append((name, data))
        return kept

    def read(self, stored: Stored, seq: int) -> Any:
        """The inverse of `keep`, for a value that record `seq` holds."""
        if stored.blob is None:
            return stored.value
        if stored.item is not None:
            if (shared := self._shared)[0] != stored.blob:
                self._shared = shared = stored.blob, self.read(Stored(blob=stored.blob), seq)
            return shared[1][stored.item]
        if not (chain := self.chain(stored.blob)):
            raise CorruptLog(seq, "points to a value that is missing or damaged")
        return from_json(chain[-1][1])

    def chain(self, name: str | None) -> Chain:
        """Empty if any of it is missing or damaged."""
        frames: list[tuple[str, bytes]] = []
        while name and len(frames) < _LONGEST_CHAIN:
            stored = self._store.get(f"{self._folder}/{name}") or b""
            rests = stored.startswith(_LIKE) and stored[len(_LIKE) : _NAME_ENDS].isalnum()
            frames.append((name, stored[_NAME_ENDS:] if rests else stored))
            name = stored[len(_LIKE) : _NAME_ENDS].decode() if rests else None
        chain: Chain = []
        for name, frame in reversed(frames):
            try:
                data = decompress(frame, _dictionary(chain))
            except zstandard.ZstdError:
                return []
            if hashlib.sha256(data).hexdigest() != name:
                return []
            chain.append((name, data))
        return chain


def _dictionary(chain: Chain) -> zstandard.ZstdCompressionDict | None:
    raw = zstandard.DICT_TYPE_RAWCONTENT
    return zstandard.ZstdCompressionDict(chain[-1][1], dict_type=raw) if chain else None


def _compressed(data: bytes, chain: Chain) -> bytes:
    if not chain:
        return zstandard.compress(data, 3)
    # Window and tables wide enough to find any part of the earlier state.
    bits = (len(chain[-1][1]) + len(data)).bit_length()
    table = min(bits - 1, 24)
    wide = zstandard.ZstdCompressionParameters.from_level(
        3, window_log=min(bits, 30), hash_log=table, chain_log=table
    )
    compressor = zstandard.ZstdCompressor(dict_data=_dictionary(chain), compression_params=wide)
    return _LIKE + chain[-1][0].encode() + compressor.compress(data)
