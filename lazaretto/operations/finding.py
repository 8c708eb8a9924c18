"""Listing and searching all the jobs of a store."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice

from redis import RedisError

from lazaretto.dispatch.channel import Channel
from lazaretto.dispatch.listing import Listing, listed_call
from lazaretto.errors import Misconfigured, Unavailable
from lazaretto.model.search import ListedStatus, Search
from lazaretto.model.summary import ENDINGS
from lazaretto.operations.job_list_repair import Repair
from lazaretto.operations.reports import JobRow, by_creation
from lazaretto.operations.stored_values import result_of
from lazaretto.storage.cache.index import Index
from lazaretto.storage.cache.job_list import MOST_JOBS, Listed
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions

# For a reader in a hurry: how long it waits for a repair, and how many logs it reads without Redis.
_SECONDS_FOR_REPAIR = 2
_MOST_LOGS = 200
_REPAIRING = threading.Semaphore()
# By store and job id, the finished jobs of the last hurried look, for as long as Redis is away.
_FINISHED: dict[str, dict[str, Listed]] = {}


@dataclass(frozen=True)
class Found:
    """A page of the jobs that a search means, newest first.

    Attributes:
        has_more: whether older ones follow.
        total: how many there are, if that is known without reading them all.
        notice: why some may be missing.
    """

    jobs: list[JobRow]
    has_more: bool
    total: int | None = None
    notice: str = ""


class Finder:
    """Lists and searches jobs, from the list in Redis or, without Redis, from their logs."""

    def __init__(self, catalog: Catalog, channel: Channel, definitions: Definitions) -> None:
        self._catalog = catalog
        self._channel = channel
        self._definitions = definitions

    def find(
        self, search: Search, offset: int = 0, limit: int | None = None, *, hurry: bool = False
    ) -> Found:
        """Return one page. With `hurry`, answer soon, and say in `notice` what may be missing."""
        if cache := self._channel.cache():
            with _unless_the_store_is_away():
                listing = Listing(cache, self._catalog)
                notice = self._repair(
                    Repair(self._catalog, listing, Index(cache), self._definitions), hurry
                )
                if (is_partial := listing.rows.is_partial()) and not notice:
                    notice = (
                        f"The store has over {MOST_JOBS:,} jobs, and older ones are left out. "
                        "`lazaretto jobs --limit 0` reads them all."
                    )
                if limit is not None or not is_partial:
                    _FINISHED.pop(self._catalog.store.url, None)
                    return _from_redis(listing, Index(cache), search, offset, limit, notice)
        return self._from_store(search, offset, limit, hurry)

    def with_results(self, jobs: list[JobRow]) -> list[JobRow]:
        """Reads the logs of those whose result the list has not kept."""
        lacking = (j.id for j in jobs if j.state in ENDINGS and "result" not in j.model_fields_set)
        results = {log.state.id: result_of(log) for log in self._catalog.views(lacking)}
        return [
            job.model_copy(update={"result": results[job.id]}) if job.id in results else job
            for job in jobs
        ]

    def _repair(self, repair: Repair, hurry: bool) -> str:
        if not repair.is_needed():
            return ""
        if not hurry:
            repair.run()
            return ""
        done = threading.Event()

        def run() -> None:
            try:
                with suppress(Unavailable):
                    repair.run()
                    done.set()
            finally:
                _REPAIRING.release()

        if _REPAIRING.acquire(blocking=False):
            threading.Thread(target=run, daemon=True).start()
            if done.wait(_SECONDS_FOR_REPAIR):
                return ""
        return "Jobs are still being read from the store, so some may be missing or out of date."

    def _from_store(self, search: Search, offset: int, limit: int | None, hurry: bool) -> Found:
        ids: Iterable[str] = self._catalog.ids("live")
        if search.state in (None, *ENDINGS):
            ids = _each_once(chain(ids if hurry else (), self._catalog.ids("jobs")))
        notice = ""
        if hurry and len(ids := [*islice(ids, _MOST_LOGS + 1)]) > _MOST_LOGS:
            ids = [*self._catalog.starting_with(search.text.strip(), 20 * bool(search.text)), *ids]
            notice = (
                f"Without Redis only {_MOST_LOGS} jobs are read, the unfinished ones first. "
                "`lazaretto jobs` reads them all."
            )
        if hurry:
            rows = self._rows_in_a_hurry([*_each_once(ids)])
            rows = [row for row in rows if search.state in (None, row.status.state)]
            found = [_row(row) for row in rows if search.matches(row.call)]
        else:
            found = [*self._with_results_from_store(ids, search)]
        found.sort(key=by_creation, reverse=True)
        page = found[offset:][:limit]
        return Found(page, offset + len(page) < len(found), len(found), notice)

    def _with_results_from_store(self, ids: Iterable[str], search: Search) -> Iterator[JobRow]:
        for log in self._catalog.views(ids):
            if row := self._listed(log, search):
                result = {"has_result": True, "result": result_of(log)}
                yield _row(Listed(row.call, row.status.model_copy(update=result)))

    def _rows_in_a_hurry(self, ids: list[str]) -> list[Listed]:
        """A page asks again every few seconds, and most of its jobs are finished."""
        url = self._catalog.store.url
        known = _FINISHED.get(url, {})
        rows = {job_id: known[job_id] for job_id in ids if job_id in known}
        for log in self._catalog.views([job_id for job_id in ids if job_id not in rows]):
            if row := self._listed(log, Search()):
                rows[log.state.id] = row
        _FINISHED[url] = {job_id: row for job_id, row in rows.items() if row.status.is_finished}
        return [*rows.values()]

    def _listed(self, log: Log, search: Search) -> Listed | None:
        """Its row, if the search means it. The status comes last, since it reads its children."""
        if log.state.is_shard:
            return None
        call = listed_call(log, self._definitions.get(log.state.task))
        if not search.matches(call):
            return None
        status = ListedStatus.of(self._catalog.summary(log.state))
        return Listed(call, status) if search.state in (None, status.state) else None


@contextmanager
def _unless_the_store_is_away() -> Iterator[None]:
    """Go on after trouble with Redis, or with keys that may only read the store."""
    try:
        yield
    except Unavailable as error:
        if not (isinstance(error, Misconfigured) or isinstance(error.__cause__, RedisError)):
            raise


def _from_redis(
    listing: Listing, index: Index, search: Search, offset: int, limit: int | None, notice: str
) -> Found:
    numbers = listing.rows.candidates(search)
    total = None if search else len(numbers)
    if not search:
        numbers = numbers[offset:]
        offset = 0

    def matching() -> Iterator[JobRow]:
        start = 0
        size = min(1000, offset + (limit or 1000) + 1)
        while batch := numbers[start : start + size]:
            rows = [row for row in listing.rows.rows(batch) if search.matches(row.call)]
            yield from (j for j in _as_of_now(rows, index) if search.state in (None, j.state))
            start += size
            size = min(1000, 2 * size)

    found = [*islice(matching(), offset, None if limit is None else offset + limit + 1)]
    return Found(found[:limit], limit is not None and len(found) > limit, total, notice)


def _as_of_now(rows: list[Listed], index: Index) -> Iterator[JobRow]:
    """A row is written when its job changes hands. The index knows how far it has come since."""
    moving = [c.id for c, status in rows if status.state == "running" or status.has_children]
    latest = {job.id: job for job in index.summaries(moving)} if moving else {}
    for row in rows:
        job = latest.get(row.call.id)
        is_newer = job is not None and job.seq >= row.status.seq
        yield _row(Listed(row.call, ListedStatus.of(job)) if job and is_newer else row)


def _row(row: Listed) -> JobRow:
    call, status = row
    return JobRow(
        id=call.id,
        task=call.task,
        args=call.args,
        kwargs=call.kwargs,
        state=status.state,
        units_done=status.progress.units_done,
        skipped=status.skipped,
        progress=status.progress,
        created_at=status.created_at,
        updated_at=status.updated_at,
        **({"result": status.result} if status.has_result else {}),
    )


def _each_once(ids: Iterable[str]) -> Iterator[str]:
    seen = set()
    for job_id in ids:
        if job_id not in seen:
            seen.add(job_id)
            yield job_id
