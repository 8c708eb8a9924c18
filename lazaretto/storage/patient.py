"""A store that outwaits outages."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from lazaretto.storage.store import PAGE, Store

T = TypeVar("T")


class Patience(Protocol):
    def __call__(self, call: Callable[[], T]) -> T:
        """Repeat `call` for as long as it raises `Unavailable`."""


class PatientStore:
    def __init__(self, store: Store, patiently: Patience) -> None:
        self._store, self._patiently = store, patiently
        self.url, self.overlap, self.packs = store.url, store.overlap, store.packs

    def create(self, key: str, data: bytes) -> bool:
        return self._patiently(lambda: self._store.create(key, data))

    def get(self, key: str) -> bytes | None:
        return self._patiently(lambda: self._store.get(key))

    def delete(self, *keys: str) -> None:
        self._patiently(lambda: self._store.delete(*keys))

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        return self._patiently(lambda: self._store.names(folder, after=after, limit=limit))
