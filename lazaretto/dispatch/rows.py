"""Writing a job's row in Redis from its log, and filling in the rows that Redis has missed."""

import json
import threading
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from lazaretto.dispatch.shown import Code, shown_job
from lazaretto.model.events import Created
from lazaretto.model.records import untagged
from lazaretto.model.search import MOST_JOBS, Details
from lazaretto.model.summary import Summary, summarize, with_children
from lazaretto.storage.cache.client import Cache, in_batches
from lazaretto.storage.cache.index import NOTHING_BESIDE, Beside, Index
from lazaretto.storage.cache.rebuild import Rebuild
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import task_logs_start

# Finds a task's code by its name.
CodeOf = Callable[[str], Code | None]

_LONGEST_RESULT = 200
# Of more jobs with a reminder than these, only those that have no row are read at each look.
_MOST_REMINDED = 64
# A process makes one comparison at a time, however many pages wait for it.
_COMPARING = threading.Lock()


def listed_call(log: Log, code: Code | None, created: Created | None = None) -> Details:
    """Return a job's masked arguments, and its result if that is small and holds no secret."""
    shown = shown_job(log, code, created)
    args, kwargs = shown.arguments()
    ending = log.state.ending
    if ending and not ending.result.blob and _knows_secrets(log, code):
        result = untagged(ending.result.value)
        if _is_small(result) and shown.masker.preview(result) == result:
            return Details(args=args, kwargs=kwargs, has_result=True, result=result)
    return Details(args=args, kwargs=kwargs)


def _knows_secrets(log: Log, code: Code | None) -> bool:
    """Say whether we know how a job's data is masked, which a log of format 1 does not tell."""
    return code is not None or log.state.begun_in > 1


def _is_small(result: Any) -> bool:
    try:
        return len(json.dumps(result, allow_nan=False)) <= _LONGEST_RESULT
    except ValueError:
        return False


class Rows:
    """Makes rows agree with logs.

    Workers write a row whenever its job changes. Rows are missing or behind after Redis has lost
    data, and after a change that was made without Redis. Supervisors then read only the jobs that
    are not finished. Whoever lists jobs calls `catch_up`, so workers never pay for the others.
    """

    def __init__(self, cache: Cache, catalog: Catalog) -> None:
        self._index = Index(cache)
        self._rebuild = Rebuild(cache)
        self._catalog = catalog

    def put(
        self,
        log: Log,
        summary: Summary,
        code: Code | None,
        created: Created | None = None,
        *,
        by_reader: bool = False,
        beside: Beside = NOTHING_BESIDE,
    ) -> Summary | None:
        """Write a job's row, unless a later one is there. Returns the summary that was there."""
        if not summary.is_listed:
            return self._index.put(summary, by_reader=by_reader, beside=beside)
        details = partial(self._details, log, summary, code, created, by_reader=by_reader)
        # Those of a job of format 1 may have been masked by a process that lacks its code.
        may_differ = _knows_secrets(log, code) and (log.state.ending or log.state.begun_in == 1)
        given = details() if created or may_differ else details
        return self._index.put(summary, given, by_reader=by_reader, beside=beside)

    def _details(
        self, log: Log, job: Summary, code: Code | None, created: Created | None, *, by_reader: bool
    ) -> Details:
        details = listed_call(log, code, created)
        if not (job.children and job.phase == "finished"):
            return details
        if by_reader:  # The children may have no rows yet.
            whole = self._catalog.summary(log.state)
        else:
            whole = with_children(job, [*self._index.summaries(job.children)])
        return details.model_copy(update={"progress": whole.progress, "skipped": whole.skipped})

    def catch_up(self, code_of: CodeOf) -> Callable[[], None] | None:
        """Update the rows of the few jobs that may have been changed without Redis.

        That costs two requests of the store, however many jobs it has.

        Returns:
            A function that does the rest, if many logs may have to be read. It is safe to stop at
            any point, and to run in several processes at once.
        """
        reminded = self._catalog.inbox.reminded()
        if self._catalog.had_unlisted_deletions():
            self._rebuild.doubt_rows()
        if len(reminded) <= _MOST_REMINDED:
            self._read(reminded, code_of)
            reminded = []
        unread = {*reminded} - self._index.ids(reminded)
        if unread or not self._rebuild.has_all_rows():
            return partial(self._fill, unread, code_of)
        return None

    def _fill(self, job_ids: set[str], code_of: CodeOf) -> None:
        with _COMPARING:
            if not self._rebuild.has_all_rows():
                with self._rebuild.filling_rows():
                    self._read(self._compare(), code_of)
            self._read([*job_ids], code_of)

    def _compare(self) -> list[str]:
        """Delete the rows of jobs that are gone, and return the jobs whose logs have to be read."""
        # Before the markers, or a job that is created meanwhile would be taken for deleted.
        known = {each for each in self._index.ids() if not task_logs_start(each)}
        unfinished = known.intersection(self._index.unfinished_ids())
        live = {*self._catalog.ids("live")}
        stored = {*islice(self._catalog.job_ids(), 4 * MOST_JOBS)}
        for job_id in known - stored - live if len(stored) < 4 * MOST_JOBS else ():
            self._index.forget(job_id, by_reader=True)
        older = [*stored - live - known]
        room = max(0, MOST_JOBS - self._index.count() - len(live - known))
        self._index.set_partial(len(older) > room)
        return [*live ^ unfinished, *older[:room]]

    def _read(self, job_ids: list[str], code_of: CodeOf) -> None:
        for some in in_batches(job_ids):
            gone = self._index.ids(some)
            for log in self._catalog.views(some):
                gone.discard(log.state.id)
                self.put(log, summarize(log.state), code_of(log.state.task), by_reader=True)
            for job_id in gone:
                self._index.forget(job_id, by_reader=True)
