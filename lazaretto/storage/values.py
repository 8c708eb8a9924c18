"""Values too large for a record: each is a zstandard object, named by the SHA-256 of its JSON."""

import hashlib
from typing import Any

import zstandard
from pydantic_core import from_json, to_json

from lazaretto.errors import CorruptLog
from lazaretto.model.events import Stored
from lazaretto.storage.segments import decompress
from lazaretto.storage.store import Store

INLINE_BYTES = 32 * 1024


class Values:
    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder

    def keep(self, value: Any) -> Stored:
        """Make a JSON value fit for a record. A large one is durable when this returns."""
        data = to_json(value)
        if len(data) <= INLINE_BYTES:
            return Stored(value=value)
        name = hashlib.sha256(data).hexdigest()
        key, frame = f"{self._folder}/{name}", zstandard.compress(data, 3)
        if not self._store.create(key, frame) and self._load(name) is None:
            # The unit is being run again because this very object was damaged.
            self._store.delete(key)
            self._store.create(key, frame)
        return Stored(blob=name, size=len(data))

    def read(self, stored: Stored, seq: int) -> Any:
        """The inverse of `keep`, for a value that record `seq` holds."""
        if stored.blob is None:
            return stored.value
        if (data := self._load(stored.blob)) is None:
            raise CorruptLog(seq, "points to a value that is missing or damaged")
        return from_json(data)

    def _load(self, name: str) -> bytes | None:
        try:
            data = decompress(self._store.get(f"{self._folder}/{name}") or b"")
        except zstandard.ZstdError:
            return None
        return data if hashlib.sha256(data).hexdigest() == name else None
