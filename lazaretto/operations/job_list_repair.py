"""Bringing the list of jobs in Redis up to date with the store, before it is read.

It misses what Redis has lost, and what was done without Redis. Its readers fix that, so that
workers never pay for reading finished jobs.
"""

import threading
from itertools import islice

from lazaretto.dispatch.listing import Listing
from lazaretto.model.summary import Summary
from lazaretto.storage.cache.index import Index
from lazaretto.storage.cache.job_list import MOST_JOBS, Listed
from lazaretto.storage.catalog import Catalog
from lazaretto.tasks.definition import Definitions

_BATCH = 64
# A process makes one comparison at a time, however many pages wait for it.
_COMPARING = threading.Lock()


class Repair:
    """Updates the list. Safe to stop at any point, and to run in several processes at once."""

    def __init__(
        self, catalog: Catalog, listing: Listing, index: Index, definitions: Definitions
    ) -> None:
        self._catalog = catalog
        self._listing = listing
        self._rows = listing.rows
        self._check = listing.check
        self._index = index
        self._definitions = definitions

    def is_needed(self) -> bool:
        """Costs two requests of the store, however many jobs it has."""
        # A job with a reminder may have been changed by somebody who has no Redis.
        reminded = self._catalog.inbox.reminded()
        if self._catalog.had_unlisted_deletions():
            self._check.withdraw()
        if not self._check.holds():
            return True
        if len(reminded) > _BATCH:  # Too many to read at every look, so only the new ones are.
            self._check.begin({*reminded} - self._rows.get(reminded).keys())
        elif reminded:
            self._read(reminded)
        return self._check.count_unread() > 0

    def run(self) -> None:
        with _COMPARING:
            if not self._check.holds():
                self._compare()
            while batch := self._check.unread(_BATCH):
                self._read(batch)

    def _compare(self) -> None:
        # Before the markers, or a job that is created meanwhile would be taken for deleted.
        rows = {row.call.id: row for row in self._rows}
        live = {*self._catalog.ids("live")}
        stored = {*islice(self._catalog.ids("jobs"), 4 * MOST_JOBS)}
        if len(stored) < 4 * MOST_JOBS:
            for job_id in rows.keys() - stored - live:
                self._rows.remove(job_id)
                del rows[job_id]
        missing = (live | stored) - rows.keys() - self._check.shards_among(stored)
        older = [*missing - live]
        room = max(0, MOST_JOBS - len(rows) - len(missing & live))
        self._rows.set_partial(len(older) > room)
        changed = {
            job_id for job_id, row in rows.items() if row.status.is_finished == (job_id in live)
        }
        changed |= {
            job.id for job in self._index.live() if job.id in rows and _is_behind(rows[job.id], job)
        }
        self._check.begin([*missing & live, *older[:room], *changed])

    def _read(self, job_ids: list[str]) -> None:
        rows = self._rows.get(job_ids)
        logs = {log.state.id: log for log in self._catalog.views(job_ids)}
        for job_id in job_ids:
            log = logs.get(job_id)
            # The row was read first, so it is ahead only of a store that has gone back in time.
            if not log or (job_id in rows and rows[job_id].status.seq > log.state.seq):
                self._rows.remove(job_id)
            if log and not log.state.is_shard:
                code = self._definitions.get(log.state.task)
                self._listing.put(log, self._catalog.summary(log.state), code)
        self._check.done(job_ids, [job_id for job_id, log in logs.items() if log.state.is_shard])


def _is_behind(row: Listed | None, job: Summary) -> bool:
    return row is None or row.status.since < job.since
