"""Finding the jobs that others have named in the store's inbox."""

import time
from collections.abc import Callable

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.storage.cache.client import Cache

# Whoever leaves an item may die before it rings the bell.
_LEASES_BETWEEN_LISTINGS = 6


def read_inbox_soon(cache: Cache) -> None:
    """Have the next supervisor that comes round list the inbox, whoever's turn it was."""
    cache.end_turn("inbox-listing")
    cache.end_turn("inbox")


class InboxReader:
    """The part of a supervisor that lists the inbox, but seldom unless its bell has rung."""

    def __init__(
        self, dispatcher: Dispatcher, lease: float, examine: Callable[[str], bool]
    ) -> None:
        self._cache = dispatcher.cache
        self._inbox = dispatcher.catalog.inbox
        self._lease = lease
        self._examine = examine
        # When each item was first seen.
        self._first_seen: dict[str, float] = {}

    def read(self) -> None:
        if not self._cache.turn("inbox", self._lease / 2):
            return
        rung = self._inbox.answer_bell()
        if not (rung or self._cache.turn("inbox-listing", _LEASES_BETWEEN_LISTINGS * self._lease)):
            return
        items = [*self._inbox.all()]
        if rung or items:
            self._cache.end_turn("inbox-listing")
        now = time.monotonic()
        seen = {}
        for item in items:
            seen[item.name] = self._first_seen.get(item.name, now)
            # A reminder is left before its writer appends, so one look may be too early.
            old = now - seen[item.name] > self._lease
            if self._examine(item.job_id) and old and not item.request:
                self._inbox.remove(item)
        self._first_seen = seen
