"""A corner of a store that is a store of its own."""

from lazaretto.storage.backends.base import PAGE, Store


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
