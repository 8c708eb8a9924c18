"""Finds in the store the jobs that a supervisor has to look at.

They are those that others have named in the inbox and, by a slow sweep, any that every quicker way
has missed.
"""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import filterfalse

from lazaretto.dispatch.dispatcher import CLEAR_TURNS, Dispatcher
from lazaretto.errors import NewerFormat
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.log.reader import LogReader

# Whoever leaves an item may die before it rings the bell.
_LEASES_BETWEEN_LISTINGS = 6


def read_inbox_soon(cache: Cache) -> None:
    """Have the next supervisor that comes round list the inbox, whoever has the lock."""
    cache.unlock("inbox-listing")
    cache.unlock("inbox")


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
        if not self._cache.try_lock("inbox", self._lease / 2):
            return
        rung = self._inbox.answer_bell()
        if not (
            rung or self._cache.try_lock("inbox-listing", _LEASES_BETWEEN_LISTINGS * self._lease)
        ):
            return
        items = [*self._inbox.all()]
        if rung or items:
            self._cache.unlock("inbox-listing")
        now = time.monotonic()
        seen = {}
        for item in items:
            seen[item.name] = self._first_seen.get(item.name, now)
            # A reminder is left before its writer appends, so one look may be too early.
            old = now - seen[item.name] > self._lease
            if self._examine(item.job_id) and old and not item.request:
                self._inbox.remove(item)
        self._first_seen = seen


_SWEPT_AT_ONCE = 3
# Of the jobs that the sweep finds at rest, the share whose logs it reads all the same.
_SHARE_READ_AT_REST = 0.05
_NAMES_AT_ONCE = 100
_LEASES_BETWEEN_CLEARINGS = 60


class Sweeper:
    """The part of a supervisor that goes round the unfinished jobs, a few at a time."""

    def __init__(
        self, dispatcher: Dispatcher, lease: float, examine: Callable[[str], bool]
    ) -> None:
        self._dispatcher = dispatcher
        self._catalog = dispatcher.catalog
        self._schedule = dispatcher.schedule
        self._lease = lease
        self._examine = examine

    def sweep(self) -> None:
        """Look at the next few unfinished jobs, at a cost that does not grow with their number."""
        if self._dispatcher.cache.try_lock("sweep", 3 * self._lease):
            ids = self._catalog.page("live", self._schedule.bookmark("live"), _SWEPT_AT_ONCE)
            for job_id in filterfalse(self._is_in_good_hands, ids):
                if random.random() < _SHARE_READ_AT_REST or not self._is_at_rest(job_id):
                    self._examine(job_id)
            self._schedule.set_bookmark("live", ids[-1] if len(ids) == _SWEPT_AT_ONCE else "")
            if self._dispatcher.cache.try_lock(
                CLEAR_TURNS, _LEASES_BETWEEN_CLEARINGS * self._lease
            ):
                self._clear_turns()

    def _clear_turns(self) -> None:
        """Delete the keys of the exclusive names that no job uses now.

        It goes on for as long as pages are worth it.
        """
        turns = self._catalog.turns
        while True:
            names = turns.names(self._schedule.bookmark("turns"), _NAMES_AT_ONCE)
            cleared = 0
            for name in names:
                with suppress(NewerFormat):
                    cleared += turns.clear(name)
            is_last = len(names) < _NAMES_AT_ONCE
            self._schedule.set_bookmark("turns", "" if is_last else names[-1])
            if is_last or cleared < _NAMES_AT_ONCE / 10:
                return

    def _is_in_good_hands(self, job_id: str) -> bool:
        """Return whether a worker that lacks nothing runs the job, and so will tell of its end."""
        leases = self._dispatcher.leases
        lease_id = self._dispatcher.index.owner_of(job_id)
        lease = leases.find(lease_id) if lease_id and leases.alive(lease_id) else None
        return bool(lease and job_id in lease.held and not lease.cut_off_from and not lease.waiting)

    def _is_at_rest(self, job_id: str) -> bool:
        """Return whether Redis knows what the job waits for, and its log is as it was then."""
        if not (job := self._dispatcher.index.get(job_id)):
            return False
        if job.phase == "queued":
            sent = self._dispatcher.sent.get(job_id)
            is_awaited = bool(sent and sent.dispatch == job.since)
        elif job.phase == "waiting":
            timer = Due(str(job.since), job_id, backlog=job.parent.id if job.parent else "")
            is_awaited = job.stuck or job.in_review or self._schedule.has(timer)
        else:
            is_awaited = job.phase in ("quarantined", "paused")
        reader = LogReader(self._catalog.store, job_id)
        return is_awaited and not reader.fetch(job.seq + 1) and reader.holds(job.seq, job.hash)
