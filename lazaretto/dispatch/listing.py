"""Making a job's row in the list of jobs agree with its log."""

import json
from typing import Any

from lazaretto.dispatch.shown import Code, shown_job
from lazaretto.model.events import Created
from lazaretto.model.search import ListedCall, ListedStatus
from lazaretto.model.summary import Summary
from lazaretto.model.tagged import untagged
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.job_list import JobList
from lazaretto.storage.cache.job_list_check import JobListCheck
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log

_LONGEST_RESULT = 200


def listed_call(log: Log, code: Code | None, created: Created | None = None) -> ListedCall:
    args, kwargs = shown_job(log, code, created).arguments()
    return ListedCall(id=log.state.id, task=log.state.task, args=args, kwargs=kwargs)


class Listing:
    """Any process that has Redis may use it.

    Attributes:
        rows, check: its two parts in Redis.
    """

    def __init__(self, cache: Cache, catalog: Catalog) -> None:
        self.rows = JobList(cache)
        self.check = JobListCheck(cache)
        self._catalog = catalog

    def put(
        self, log: Log, summary: Summary, code: Code | None, created: Created | None = None
    ) -> None:
        if summary.is_shard:
            return
        status = ListedStatus.of(summary).model_copy(update=_small_result(log, code))
        # Only a log of format 1 does not say how its arguments are masked.
        has_code = code is not None or log.state.begun_in > 1
        if not created and self.rows.update(summary.id, status, has_code=has_code):
            return
        is_first = self.rows.add(listed_call(log, code, created), status, has_code=has_code)
        # So that the first reader of a new store's list need not compare the two.
        if is_first and self._catalog.page("jobs", "", 2) == [summary.id]:
            self.check.begin([])


def _small_result(log: Log, code: Code | None) -> dict[str, Any]:
    state = log.state
    if not (state.ending and (code or state.begun_in > 1)) or state.ending.result.blob:
        return {}
    result = untagged(state.ending.result.value)
    try:
        is_small = len(json.dumps(result, allow_nan=False)) <= _LONGEST_RESULT
    except ValueError:
        return {}
    if is_small and shown_job(log, code).masker.preview(result) == result:
        return {"has_result": True, "result": result}
    return {}
