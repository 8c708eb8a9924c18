"""How a worker that cannot reach Redis shows that it lives: by writing to the store."""

import uuid

from lazaretto.storage.backends.base import Store

_FOLDER = "alive"
_LISTED = 10


class SignsOfLife:
    """One lease's signs. Each has a new name, so no clock is needed to tell that it is new."""

    def __init__(self, store: Store, lease_id: str) -> None:
        self._store = store
        self._prefix = f"{lease_id}."

    def names(self) -> list[str]:
        listed = self._store.names(_FOLDER, after=self._prefix, limit=_LISTED)
        return [name for name in listed if name.startswith(self._prefix)]

    def add(self, data: bytes) -> str:
        name = f"{self._prefix}{uuid.uuid4().hex}"
        self._store.create(f"{_FOLDER}/{name}", data)
        return name

    def read(self, name: str) -> bytes | None:
        return self._store.get(f"{_FOLDER}/{name}")

    def remove(self, names: list[str]) -> None:
        self._store.delete(*(f"{_FOLDER}/{name}" for name in names))
