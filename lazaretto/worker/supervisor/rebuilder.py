"""Filling Redis from the store, after it has lost its data."""

from collections.abc import Callable
from itertools import chain

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.naming import looks_like_child


class Rebuilder:
    """The part of a supervisor that finds every unfinished job again."""

    def __init__(self, dispatcher: Dispatcher, examine: Callable[[str], bool]) -> None:
        self._dispatcher = dispatcher
        self._rebuild = dispatcher.rebuild
        self._lease = dispatcher.lease_seconds
        self._examine = examine

    def rebuild(self) -> None:
        if not self._rebuild.intact() and self._dispatcher.cache.turn("rebuild", self._lease / 2):
            catalog = self._dispatcher.catalog
            self._rebuild.begin(ids := [*chain(catalog.ids("live"), catalog.ids("parked"))])
            # In a random order, a few jobs would wait for thousands of another's children.
            others = {job_id for job_id in ids if not looks_like_child(job_id)}
            for job_id in others if len(others) < len(ids) / 2 else ():
                self._read(job_id)
        while batch := self._rebuild.unread(1):
            self._read(batch[0])

    def _read(self, job_id: str) -> None:
        if not self._examine(job_id):
            self._dispatcher.schedule.add(Due("later", job_id), self._lease)
        self._rebuild.done(job_id)
