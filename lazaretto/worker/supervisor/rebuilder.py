"""Filling Redis from the store, after it has lost its data."""

from collections.abc import Callable
from itertools import chain

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.storage.cache.schedule import Due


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
            self._rebuild.begin(chain(catalog.ids("live"), catalog.ids("parked")))
        while batch := self._rebuild.unread(1):
            if not self._examine(batch[0]):
                self._dispatcher.schedule.add(Due("later", batch[0]), self._lease)
            self._rebuild.done(batch[0])
