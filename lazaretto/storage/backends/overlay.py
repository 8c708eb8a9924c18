"""A store for trying things out on."""

from lazaretto.storage.backends.base import PAGE, Store
from lazaretto.storage.backends.memory import MemoryStore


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
