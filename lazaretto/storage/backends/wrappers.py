"""Wraps a store in one that adds a prefix, waits out outages, or remembers what it has read."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol, TypeVar

from lazaretto.storage.backends.base import PAGE, Preceding, Store, create_after

T = TypeVar("T")


class PrefixedStore:
    """A `Store` of another store's keys under one prefix."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._prefix = f"{folder}/"
        self.url = f"{store.url}/{folder}"
        self.overlap = store.overlap
        self.burst = store.burst
        self.packs = store.packs

    def create(self, key: str, data: bytes) -> bool:
        return self._store.create(self._prefix + key, data)

    def get(self, key: str) -> bytes | None:
        return self._store.get(self._prefix + key)

    def delete(self, *keys: str) -> None:
        self._store.delete(*(self._prefix + key for key in keys))

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        return self._store.names(self._prefix + folder, after=after, limit=limit)


class Retrier(Protocol):
    """Makes a call until it goes through."""

    def __call__(self, call: Callable[[], T]) -> T:
        """Repeat `call` for as long as it raises `Unavailable`."""


class RetryingStore:
    """A `Store` that hands each of another store's calls to a `Retrier`."""

    def __init__(self, store: Store, retrying: Retrier) -> None:
        self._store = store
        self._retrying = retrying
        self.url = store.url
        self.overlap = store.overlap
        self.burst = store.burst
        self.packs = store.packs

    def create(self, key: str, data: bytes) -> bool:
        return self._retrying(lambda: self._store.create(key, data))

    def create_after(self, key: str, data: bytes, earlier: Preceding) -> bool:
        return self._retrying(lambda: create_after(self._store, key, data, earlier))

    def get(self, key: str) -> bytes | None:
        return self._retrying(lambda: self._store.get(key))

    def delete(self, *keys: str) -> None:
        self._retrying(lambda: self._store.delete(*keys))

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        return self._retrying(lambda: self._store.names(folder, after=after, limit=limit))


_UNCHANGING = re.compile(r"logs/[^/]+/(records|segments|snapshots)/")
_MOST_BYTES = 32 * 2**20


class RememberingStore:
    """A `Store` for those who only look, which keeps the parts of logs that it read last.

    Any thread may use it.

    That an object is missing is never remembered. Nothing is to be decided by what this returns,
    since it does not see later damage.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.url = store.url
        self.overlap = store.overlap
        self.burst = store.burst
        self.packs = store.packs
        self._kept: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key]
        data = self._store.get(key)
        if data and _UNCHANGING.match(key):
            self._keep(key, data)
        return data

    def _keep(self, key: str, data: bytes) -> None:
        with self._lock:
            self._bytes += len(data) - len(self._kept.get(key, b""))
            self._kept[key] = data
            while self._bytes > _MOST_BYTES:
                self._bytes -= len(self._kept.popitem(last=False)[1])

    def create(self, key: str, data: bytes) -> bool:
        return self._store.create(key, data)

    def delete(self, *keys: str) -> None:
        self._store.delete(*keys)

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        return self._store.names(folder, after=after, limit=limit)
