"""Giving a finished job its result back, in a result backend that has gone back in time."""

import logging
from typing import Any

from celery import Celery, states

from lazaretto.celery_internals.results import without_retries
from lazaretto.dispatch.delivery import error_for_celery, result_for_celery, state_for_celery
from lazaretto.dispatch.refusals import insist
from lazaretto.dispatch.results import Results, outages
from lazaretto.dispatch.sizes import size_of
from lazaretto.errors import Unavailable
from lazaretto.model.tagged import untagged
from lazaretto.storage.cache.index import Index
from lazaretto.storage.log.writer import Log

logger = logging.getLogger("lazaretto")


def restore_result(app: Celery, results: Results, index: Index, log: Log) -> None:
    """Only the result is stored: links, errbacks and chords have been told already.

    Call it before the index is told that the job has finished.
    """
    state = log.state
    if state.is_shard or not (backend := results.backend_of(state.task)):
        return
    try:
        if _is_stale(backend, index, state.id) and not _store(app, results, backend, log):
            with outages("result backend"):
                backend.forget(state.id)
    except Unavailable:
        raise
    except Exception as error:
        logger.warning(
            "The result of job %s cannot be restored to the result backend. %s", state.id, error
        )


def _is_stale(backend: Any, index: Index, job_id: str) -> bool:
    with outages("result backend"):
        found = backend.get_task_meta(job_id, cache=False)
    if found["status"] == states.PENDING and found["result"] is None:
        # It has expired or been forgotten, unless the snapshot is from before its first state.
        return (known := index.get(job_id)) is not None and known.seq == 1
    return found["status"] not in states.READY_STATES


def _store(app: Celery, results: Results, backend: Any, log: Log) -> bool:
    """False if the job has been deleted, or its caller wanted no result."""
    state = log.state
    ending = state.ending
    assert ending
    if state.deleted or log.created().call.options.get("ignore_result"):
        return False
    task = app.tasks.get(state.task)
    value: Any
    if ending.outcome != "succeeded":
        value = error_for_celery(ending)
    elif definition := getattr(task, "_definition", None):
        data = log.reader.values.read(ending.result, state.progressed)
        value = result_for_celery(task, definition.codec.in_format(state.begun_in), data)
    else:
        value = untagged(log.reader.values.read(ending.result, state.progressed))
    request = results.extended(state.id, state.owner.worker if state.owner else None)
    store = without_retries(backend).store_result
    insist(
        lambda: store(state.id, value, state_for_celery(ending), request=request),
        task or app,
        lambda: size_of(value),
    )
    return True
