"""Answering questions about many jobs: from Redis if it can, and otherwise from their logs."""

import heapq
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import chain, islice
from typing import Generic, Protocol, TypeVar

from redis import RedisError

from lazaretto.dispatch.rows import CodeOf, Rows, listed_call
from lazaretto.errors import Misconfigured, Unavailable
from lazaretto.model.search import MOST_JOBS, Listed, Search, searched_text
from lazaretto.model.state import JobState
from lazaretto.model.summary import (
    ENDINGS,
    Progress,
    QuarantineEntry,
    Running,
    Summary,
    by_creation,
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
# For a reader in a hurry: how long it waits for missing rows, and how many logs it reads without.
_SECONDS_FOR_FILLING = 2
_MOST_LOGS = 200
_STILL_READING = "Jobs are still being read from the store, so some may be missing or out of date."
_FILLING = threading.Semaphore()
# By store and job id, the finished jobs of the last hurried look, for as long as Redis is away.
# A page asks again every few seconds, and most of its jobs are finished.
_FINISHED: dict[str, dict[str, Listed]] = {}

T = TypeVar("T")

logger = logging.getLogger("lazaretto")


@dataclass(frozen=True)
class Found(Generic[T]):
    """A page of the jobs that a search means, newest first.

    Attributes:
        has_more: whether older ones follow.
        total: how many there are, if that is known without reading them all.
        notice: why some may be missing.
    """

    jobs: list[T]
    has_more: bool
    total: int | None = None
    notice: str = ""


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
        has_all_jobs: false for a Redis that serves only some of the store's jobs.
    """

    def __init__(
        self,
        catalog: Catalog,
        cache: Cache | None = None,
        unless_it_hangs: Callable[[], AbstractContextManager[None]] = nullcontext,
        *,
        has_all_jobs: bool = True,
    ) -> None:
        self._catalog = catalog
        self._cache = cache
        self._for_lists = cache if has_all_jobs else None
        self._unless_it_hangs = unless_it_hangs
        self._logs: dict[str, Log] = {}
        self._summaries: dict[str, Summary] = {}
        # Children that are being started, whose logs are not read if Redis lacks them.
        self._on_their_way: set[str] = set()

    @cached_property
    def _index(self) -> Index | None:
        try:
            with self._unless_it_hangs():
                if self._for_lists and Rebuild(self._for_lists).complete():
                    return Index(self._for_lists)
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
                told = next(Index(self._cache).summaries([own.id]), None)
                if told and told.since == own.since:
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
        logs = self._catalog.views(self._catalog.job_ids())
        return [self._catalog.summary(log.state) for log in logs]

    def newest_logs(self, count: int) -> list[Log]:
        """Return the logs of the jobs and shards that were created last, newest first."""
        ids = self._catalog.job_ids()
        # Redis has too few if it has lately been emptied.
        if self._index and len(known := [job for job in self.recent() if not job.task_id]) >= count:
            ids = (job.id for job in heapq.nlargest(count, known, by_creation))
        logs = self._catalog.views(ids)
        return heapq.nlargest(count, logs, lambda log: str(log.state.created_at))

    def quarantine(
        self, matches: Callable[[QuarantineEntry], bool] | None = None, job_id: str | None = None
    ) -> Entries:
        """Return the entries in quarantine.

        Args:
            matches: picks some of them, for which every one has to be read.
            job_id: gives only those of the job or plain task with this whole id, and its children.
        """
        found: Iterable[QuarantineEntry]
        if job_id:
            jobs = self.summaries([job_id]) or self.summaries(self._catalog.logs_of_task(job_id))
            found = (entry for job in jobs for entry in job.entries)
        elif self._index and not matches:
            return self._index
        elif self._index:
            found = self._index.entries(None, 0, None)
        else:
            logs = self._catalog.views(self._catalog.open_ids())
            found = (entry for log in logs for entry in entries(log.state))
        return _EntriesInMemory(filter(matches, found))

    def find(
        self,
        search: Search,
        code_of: CodeOf,
        offset: int,
        limit: int | None,
        *,
        hurry: bool,
        keep: Callable[[Listed], T],
    ) -> Found[T]:
        """Return one page of the jobs that a search means, newest first.

        This needs no supervisor to have filled Redis, since it writes the rows that are missing.

        Args:
            hurry: answer soon, and say in `notice` what may be missing.
            keep: takes what is wanted from each row as it is read. Holding whole rows would slow
                a long list down.
        """
        try:
            index, notice = self._filled_index(code_of, hurry, wants_all=limit is None)
            if index:
                one_more = None if limit is None else limit + 1
                jobs = [*map(keep, index.find(search, offset, one_more))]
                _FINISHED.pop(self._catalog.store.url, None)
                has_more = limit is not None and len(jobs) > limit
                return Found(jobs[:limit], has_more, None if search else index.count(), notice)
        except Unavailable as error:
            # We go on after trouble with Redis, or with keys that may only read the store.
            if not (isinstance(error, Misconfigured) or isinstance(error.__cause__, RedisError)):
                raise
        rows, notice = self._rows_from_store(search, code_of, hurry)
        rows.sort(key=lambda row: by_creation(row.job), reverse=True)
        page = [*map(keep, rows[offset:][:limit])]
        return Found(page, offset + len(page) < len(rows), len(rows), notice)

    def _filled_index(
        self, code_of: CodeOf, hurry: bool, *, wants_all: bool
    ) -> tuple[Index | None, str]:
        """Return Redis's rows, and a notice if some may be missing.

        There are none without Redis, or if all jobs are wanted and it has no room for them.
        """
        if not (cache := self._for_lists):
            return None, ""
        index = Index(cache)
        notice = ""
        if fill := Rows(cache, self._catalog).catch_up(code_of):
            if not hurry:
                fill()
            elif not _ends_soon(fill):
                notice = _STILL_READING
        if index.is_partial():
            if wants_all:
                return None, ""
            notice = notice or f"The store has over {MOST_JOBS:,} jobs, so older ones are left out."
        return index, notice

    def _rows_from_store(
        self, search: Search, code_of: CodeOf, hurry: bool
    ) -> tuple[list[Listed], str]:
        """Return the jobs that a search means, and a notice if some were not read."""
        catalog = self._catalog
        found = catalog.ids("live")
        if search.state in (None, *ENDINGS):
            found = chain(found, catalog.job_ids())
        ids = dict.fromkeys(islice(found, 2 * _MOST_LOGS + 1 if hurry else None))
        notice = ""
        if hurry and len(ids) > _MOST_LOGS:
            named = catalog.starting_with(search.text.strip(), 20) if search.text else []
            ids = dict.fromkeys([*named, *islice(ids, _MOST_LOGS)])
            notice = f"Without Redis only {_MOST_LOGS} jobs are read, the unfinished ones first."
        known = _FINISHED.get(catalog.store.url, {}) if hurry else {}
        rows = [known[job_id] for job_id in ids if job_id in known]
        for log in catalog.views(job_id for job_id in ids if job_id not in known):
            if log.state.is_listed:
                details = listed_call(log, code_of(log.state.task))
                rows.append(Listed(catalog.summary(log.state), details))
        if hurry:
            _FINISHED[catalog.store.url] = {r.job.id: r for r in rows if r.job.phase == "finished"}
        return [
            Listed(job, details)
            for job, details in rows
            if search.state in (None, job.state)
            and search.matches(searched_text(job.id, job.task, details))
        ], notice


def _ends_soon(fill: Callable[[], None]) -> bool:
    """Fill in rows on a thread, unless one is at it. Says whether that has ended within moments."""
    done = threading.Event()

    def run() -> None:
        try:
            with suppress(Unavailable):
                fill()
                done.set()
        finally:
            _FILLING.release()

    if not _FILLING.acquire(blocking=False):
        return False
    threading.Thread(target=run, daemon=True).start()
    return done.wait(_SECONDS_FOR_FILLING)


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
