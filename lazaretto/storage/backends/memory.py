"""Keeps a store in memory, for jobs that run eagerly and for trying things out on a real store."""

from lazaretto.storage.backends.base import PAGE, Store


class MemoryStore:
    """A `Store` in memory."""

    url = "memory:"
    overlap = 1
    burst = 1
    packs = True

    def __init__(self) -> None:
        self._objects: dict[str, tuple[bytes]] = {}

    def create(self, key: str, data: bytes) -> bool:
        ours = (data,)
        return self._objects.setdefault(key, ours) is ours

    def get(self, key: str) -> bytes | None:
        return self._objects.get(key, (None,))[0]

    def delete(self, *keys: str) -> None:
        for key in keys:
            self._objects.pop(key, None)

    def objects(self) -> list[tuple[str, bytes]]:
        return [(key, data) for key, (data,) in self._objects.items()]

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        split = (key.rpartition("/") for key in list(self._objects))
        return sorted(name for home, _, name in split if home == folder and name > after)[:limit]


class OverlayStore(MemoryStore):
    """Reads through to a real store, and keeps every write to itself."""

    def __init__(self, real: Store) -> None:
        super().__init__()
        self._real = real
        self.overlap = real.overlap

    def get(self, key: str) -> bytes | None:
        return super().get(key) or self._real.get(key)

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        ours = super().names(folder, after=after, limit=limit)
        return sorted({*ours, *self._real.names(folder, after=after, limit=limit)})[:limit]
