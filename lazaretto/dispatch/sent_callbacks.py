"""Which callbacks a delivery had sent before it was held up, so that no later run repeats them."""

import json
from typing import Any, NamedTuple

from lazaretto.storage.log.writer import Log


class SentCallback(NamedTuple):
    """`result` is the callback's `AsyncResult` as a tuple, if it has one."""

    result: Any


class SentCallbacks:
    """Belongs to one run. A delivery that goes through at once makes no request for it."""

    def __init__(self, log: Log) -> None:
        self._store = log.reader.store
        self._folder = log.reader.told_folder
        # Unless this run has itself recorded the ending, another may have tried before it.
        self._may_be_late = log.state.since > log.state.progressed
        self._unsaved: dict[str, Any] = {}

    def find(self, name: str) -> SentCallback | None:
        """What an earlier run has saved under `name`."""
        found = self._store.get(self._key(name)) if self._may_be_late else None
        return SentCallback(json.loads(found)) if found else None

    def add(self, name: str, result: Any) -> None:
        self._unsaved[name] = result

    def save(self) -> None:
        for name in [*self._unsaved]:
            self._store.create(self._key(name), json.dumps(self._unsaved[name]).encode())
            del self._unsaved[name]

    def _key(self, name: str) -> str:
        return f"{self._folder}/sent-{name}"
