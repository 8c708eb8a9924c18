"""Answering questions about many jobs: from Redis if it can, and otherwise from their logs."""

import heapq
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from functools import cached_property
from typing import Protocol

from lazaretto.errors import Unavailable
from lazaretto.model.state import JobState
from lazaretto.model.summary import (
    Progress,
    QuarantineEntry,
    Running,
    Summary,
    entries,
    summarize,
    with_children,
)
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.index import Index
from lazaretto.storage.cache.job_sets import JobSet
from lazaretto.storage.cache.rebuild import Rebuild
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log

# Of more jobs than these, Redis is asked first, though it may be a moment behind their logs.
_MOST_READ = 40

logger = logging.getLogger("lazaretto")


class Entries(Protocol):
    """Entries in quarantine, which can be paged and grouped."""

    def entries(
        self, fingerprints: list[str] | None, offset: int, limit: int | None
    ) -> list[QuarantineEntry]:
        """Return a page of the entries with these fingerprints, or of all, oldest first."""

    def groups(self) -> list[tuple[QuarantineEntry, int, datetime]]:
        """Return each fingerprint's oldest entry, its number of entries, and the newest's time."""


class JobReader:
    """Reads jobs for one answer to an operator. `Channel.reader` makes it.

    It uses Redis if that can be reached and knows every unfinished job, and otherwise the store.
    It decides that once and keeps the logs that it has read, so make a new one for each answer.

    Args:
        unless_it_hangs: wraps requests to Redis that can be done without.
    """

    def __init__(
        self,
        catalog: Catalog,
        cache: Cache | None = None,
        unless_it_hangs: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._catalog = catalog
        self._cache = cache
        self._unless_it_hangs = unless_it_hangs
        self._logs: dict[str, Log] = {}
        self._summaries: dict[str, Summary] = {}
        # Children that are being started, whose logs are not read if Redis lacks them.
        self._on_their_way: set[str] = set()

    @cached_property
    def _index(self) -> Index | None:
        try:
            with self._unless_it_hangs():
                if self._cache and Rebuild(self._cache).complete():
                    return Index(self._cache)
        except Unavailable as error:
            logger.warning("Reading the store instead of Redis, which is slower. %s", error)
        return None

    def logs(self, job_ids: Iterable[str]) -> list[Log]:
        """Return the logs of those of these jobs that exist, reading each only once."""
        job_ids = [*job_ids]
        unread = [job_id for job_id in job_ids if job_id not in self._logs]
        self._logs |= {log.state.id: log for log in self._catalog.views(unread)}
        return [self._logs[job_id] for job_id in job_ids if job_id in self._logs]

    def in_redis(self, job_ids: list[str]) -> list[Summary]:
        """Return the summaries that Redis has of these jobs, without reading any log."""
        with suppress(Unavailable):
            return [*self._index.summaries(job_ids)] if self._index else []
        return []

    def summaries(self, job_ids: list[str]) -> list[Summary]:
        """Return the summaries of those of these jobs that exist, in the same order."""
        known = self._summaries
        unknown = [each for each in job_ids if not (each in known or each in self._on_their_way)]
        if len(unknown) > _MOST_READ:
            known |= {job.id: job for job in self.in_redis(unknown)}
        for log in self.logs(job_id for job_id in unknown if job_id not in known):
            known[log.state.id] = self.summary(log.state)
        return [known[job_id] for job_id in job_ids if job_id in known]

    def summary(self, state: JobState) -> Summary:
        """Summarize a job, with what its worker has reported and what its children add."""
        own = summarize(state)
        if own.state == "running" and self._cache:
            with suppress(Unavailable), self._unless_it_hangs():
                if (told := Index(self._cache).get(own.id)) and told.since == own.since:
                    progress = _with_reported(own.progress, told.progress, state)
                    own = own.model_copy(update={"progress": progress})
        if len(own.children) > _MOST_READ and self._index:
            self._summaries |= {job.id: job for job in self.in_redis(own.children)}
            if self._is_starting_children(state):
                self._on_their_way |= {*state.open_children}
        children = self.summaries(own.children)
        return with_children(own, children) if children else own

    def _is_starting_children(self, state: JobState) -> bool:
        """Say whether thousands of children may be unknown to Redis, with nothing to tell yet."""
        if state.phase == "running" and not state.ending:
            return True
        assert self._cache
        with suppress(Unavailable):
            front = JobSet(self._cache, "children", state.id).front()
            return bool(front.pending) or (state.phase == "waiting" and not front.label)
        return False

    def running(self, job_ids: list[str]) -> list[Running]:
        """Return what the workers of these jobs last saw them doing. Only Redis has that."""
        with suppress(Unavailable), self._unless_it_hangs():
            return Index(self._cache).running(job_ids) if self._cache and job_ids else []
        return []

    def unfinished(self) -> list[Summary]:
        """Return every job and shard that is not finished."""
        if self._index:
            return [*self._index.live()]
        logs = self.logs(self._catalog.ids("live"))
        return self.summaries([log.state.id for log in logs if log.state.phase != "finished"])

    def recent(self) -> list[Summary]:
        """Return the unfinished jobs and shards, and the last 1,000 to finish, or else all."""
        if self._index:
            return [*self._index.live(), *self._index.recent()]
        logs = self._catalog.views(self._catalog.ids("jobs"))
        return [self._catalog.summary(log.state) for log in logs]

    def newest_logs(self, count: int) -> list[Log]:
        """Return the logs of the jobs and shards that were created last, newest first."""
        ids = self._catalog.ids("jobs")
        # Redis has too few if it has lately been emptied.
        if self._index and len(known := self.recent()) >= count:
            ids = (job.id for job in heapq.nlargest(count, known, lambda job: str(job.created_at)))
        logs = self._catalog.views(ids)
        return heapq.nlargest(count, logs, lambda log: str(log.state.created_at))

    def quarantine(self, matches: Callable[[QuarantineEntry], bool] | None = None) -> Entries:
        """Return the entries in quarantine. With `matches`, every one is read to pick those."""
        found: Iterable[QuarantineEntry]
        if self._index and not matches:
            return self._index
        if self._index:
            found = self._index.entries(None, 0, None)
        else:
            # With no supervisor at work, a job may have been parked and never marked.
            ids = {*self._catalog.ids("parked"), *self._catalog.ids("live")}
            found = (entry for log in self._catalog.views(ids) for entry in entries(log.state))
        return _EntriesInMemory(filter(matches, found))


class _EntriesInMemory:
    """`Entries` that have all been read."""

    def __init__(self, found: Iterable[QuarantineEntry]) -> None:
        self._all = sorted(found, key=lambda entry: (entry.at, entry.job_id))
        self._groups: dict[str, list[QuarantineEntry]] = defaultdict(list)
        for entry in self._all:
            self._groups[entry.fingerprint].append(entry)

    def entries(
        self, fingerprints: list[str] | None, offset: int, limit: int | None
    ) -> list[QuarantineEntry]:
        if fingerprints is None:
            return self._all[offset:][:limit]
        groups = (self._groups.get(fingerprint, []) for fingerprint in fingerprints)
        return [*heapq.merge(*groups, key=lambda entry: (entry.at, entry.job_id))][offset:][:limit]

    def groups(self) -> list[tuple[QuarantineEntry, int, datetime]]:
        return [(group[0], len(group), group[-1].at) for group in self._groups.values()]


def _with_reported(saved: Progress, told: Progress, state: JobState) -> Progress:
    """Add what no log has: a stage that has saved nothing yet, its size, a unit's `progress()`."""
    if told.stage == saved.stage:
        total = told.total if saved.total is None else saved.total
        later = told if told.unit_total and told.done >= saved.done else saved
        return later.model_copy(update={"total": total})
    if told.stage and told.stage not in state.stages:
        return told.model_copy(update={"units_done": saved.units_done})
    return saved
