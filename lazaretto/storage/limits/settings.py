"""What operators have set for limits. It is in the store, so that it outlasts Redis."""

from collections.abc import Callable

from lazaretto.model.limits import Setting
from lazaretto.storage.backends.base import Store, all_names
from lazaretto.storage.naming import job_key, newest_first, number_of


class LimitSettings:
    """Each change is an object of its own, and the one with the highest number holds."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, name: str) -> Setting:
        folder = _folder(name)
        for last in filter(number_of, self._store.names(folder, limit=1)):
            if data := self._store.get(f"{folder}/{last}"):
                return Setting.model_validate_json(data)
        return Setting()

    def change(self, name: str, decide: Callable[[Setting], Setting]) -> Setting:
        """Store what `decide` makes of the setting, asking again if another change was first."""
        self._store.create(f"limits/{job_key(name)}", name.encode())
        while True:
            old = self.get(name)
            new = decide(old).model_copy(update={"number": old.number + 1})
            key = f"{_folder(name)}/{newest_first(new.number)}"
            if self._store.create(key, new.model_dump_json().encode()):
                return new

    def names(self) -> list[str]:
        """Of the limits that have ever been set."""
        found = (self._store.get(f"limits/{key}") for key in all_names(self._store, "limits"))
        return [name.decode() for name in found if name]


def _folder(name: str) -> str:
    return f"limit-settings/{job_key(name)}"
