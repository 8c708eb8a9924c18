"""A store for those who only look, and look at the same records again and again."""

import re
import threading
from collections import OrderedDict

from lazaretto.storage.backends.base import PAGE, Store

_UNCHANGING = re.compile(r"logs/[^/]+/(records|segments|snapshots)/")
_MOST_BYTES = 32 * 2**20


class RememberingStore:
    """Keeps the parts of logs that it has read last. Any thread may use it.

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
