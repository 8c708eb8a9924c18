"""Making a job's row in the list of jobs agree with its log."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from lazaretto.errors import CorruptLog
from lazaretto.evidence.masking import Masker
from lazaretto.model.events import Call, Created
from lazaretto.model.search import ListedCall, ListedStatus
from lazaretto.model.state import JobState
from lazaretto.model.summary import Summary
from lazaretto.model.tagged import untagged
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.job_list import JobList
from lazaretto.storage.cache.job_list_check import JobListCheck
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.values.arguments import from_data, without_job

_LONGEST_RESULT = 200


class Code(Protocol):
    """What masking needs of a job's `Definition`."""

    @property
    def fn(self) -> Callable[..., Any]: ...

    @property
    def options(self) -> Any: ...


def masker_of(code: Code | None) -> Masker:
    return Masker(code.options.redact if code else ())


def listed_call(log: Log, code: Code | None, created: Created | None = None) -> ListedCall:
    """With the job's code, an argument is masked by its parameter's name too."""
    call = Call()
    with suppress(CorruptLog):
        call = (created or log.created()).call
    args, kwargs = from_data([call.args, call.kwargs])
    masker = masker_of(code)
    for number, each in enumerate(without_job(code.fn).parameters.values() if code else ()):
        if number < len(args) and each.kind.name.startswith("POSITIONAL"):
            args[number] = masker.hide(each.name, args[number])
    return ListedCall(
        id=log.state.id,
        task=log.state.task,
        args=masker.preview(call.options.get("argsrepr", args)),
        kwargs=masker.preview(call.options.get("kwargsrepr", kwargs)),
    )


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
        status = ListedStatus.of(summary).model_copy(update=_small_result(log.state, code))
        has_code = code is not None
        if not created and self.rows.update(summary.id, status, has_code=has_code):
            return
        is_first = self.rows.add(listed_call(log, code, created), status, has_code=has_code)
        # So that the first reader of a new store's list need not compare the two.
        if is_first and self._catalog.page("jobs", "", 2) == [summary.id]:
            self.check.begin([])


def _small_result(state: JobState, code: Code | None) -> dict[str, Any]:
    if not (code and state.ending) or state.ending.result.blob:
        return {}
    result = untagged(state.ending.result.value)
    try:
        is_small = len(json.dumps(result, allow_nan=False)) <= _LONGEST_RESULT
    except ValueError:
        return {}
    if is_small and masker_of(code).preview(result) == result:
        return {"has_result": True, "result": result}
    return {}
