"""Handing a job's ending to Celery: its result, links, chain, chord and errbacks.

Celery's own tracer would do this, but it turns a broker outage at that moment into a failed task.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Task, states
from celery.app.task import Context
from celery.canvas import maybe_signature
from celery.exceptions import TaskRevokedError
from celery.utils.functional import maybe_list
from kombu.exceptions import EncodeError

from lazaretto.celery_internals.results import fail_chain
from lazaretto.dispatch.results import outages
from lazaretto.errors import Fail, UnitFailed
from lazaretto.model.events import Call
from lazaretto.model.parts import Ending
from lazaretto.model.tagged import untagged
from lazaretto.storage.backends.retrying import Retrier
from lazaretto.values.arguments import from_data
from lazaretto.values.codec import Codec

logger = logging.getLogger("lazaretto")


def result_for_celery(task: Task, codec: Codec, data: Any) -> Any:
    """As typed as Celery's serializer can carry: a date stays one, and a model becomes a dict."""
    try:
        task.backend.encode(value := codec.plain(data))
    except EncodeError:
        return untagged(data)
    return value


def error_for_celery(ending: Ending) -> Exception:
    if ending.unit_failed:
        return UnitFailed(ending.why)
    return Fail(ending.why) if ending.outcome == "failed" else TaskRevokedError(ending.why)


def deliver(task: Task, call: Call, ending: Ending, result: Any, retrying: Retrier) -> None:
    """Each part is repeated alone through an outage, so that none that is done is sent twice."""
    request = _request(task, call)
    store = not request.ignore_result

    def do(part: Callable[[], object]) -> None:
        def once() -> None:
            with outages("broker or result backend"):
                part()

        retrying(once)

    if ending.outcome != "succeeded":
        state = states.FAILURE if ending.outcome == "failed" else states.REVOKED
        store = store or task.store_errors_even_if_ignored
        error = error_for_celery(ending)
        fail = task.backend.mark_as_failure
        do(partial(fail, request.id, error, None, request, store_result=store, state=state))
        return
    lineage = {"parent_id": request.id, "root_id": request.root_id or request.id}
    if task.app.conf.task_inherit_parent_priority:
        lineage["priority"] = call.options.get("priority")

    def send(signature: Any, **options: Any) -> Exception | None:
        """One that cannot be called never will be, and must not hold up the others."""
        try:
            do(partial(maybe_signature(signature, app=task.app).apply_async, (result,), **options))
        except Exception as error:
            logger.exception("Job %s cannot call %s", request.id, signature.get("task"))
            return error
        return None

    for link in request.callbacks or ():
        send(link, **lineage)
    if request.chain and (broken := send(request.chain[-1], chain=request.chain[:-1], **lineage)):
        do(partial(fail_chain, task.backend, request.chain, broken))
    do(partial(task.backend.mark_as_done, request.id, result, request, store))


def _request(task: Task, call: Call) -> Context:
    """From the log: the message that we hold may be a duplicate without the callbacks."""
    options = from_data(call.options)
    stored = {
        "callbacks": maybe_list(options.get("link")),
        "errbacks": maybe_list(options.get("link_error")),
        "group": options.get("group_id"),
        "ignore_result": options.get("ignore_result", task.ignore_result),
        "_children": task.request.children,
    }
    for name in ("chain", "chord", "group_index", "root_id", "parent_id", "reply_to"):
        stored[name] = options.get(name)
    return Context(vars(task.request) | stored)
