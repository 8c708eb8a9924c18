"""A store that outwaits outages."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from lazaretto.storage.backends.base import PAGE, Earlier, Store, create_after

T = TypeVar("T")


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

    def create_after(self, key: str, data: bytes, earlier: Earlier) -> bool:
        return self._retrying(lambda: create_after(self._store, key, data, earlier))

    def get(self, key: str) -> bytes | None:
        return self._retrying(lambda: self._store.get(key))

    def delete(self, *keys: str) -> None:
        self._retrying(lambda: self._store.delete(*keys))

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        return self._retrying(lambda: self._store.names(folder, after=after, limit=limit))
