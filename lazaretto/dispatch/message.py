"""Describes a job's call in its first record, so that its message can be sent again."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from celery import Celery, Task
from celery.app.task import Context
from celery.utils.time import maybe_make_aware
from pydantic_core import to_json

from lazaretto import shared_clock
from lazaretto.dispatch.shown import masking_for
from lazaretto.errors import UsageError
from lazaretto.evidence.masking import storable
from lazaretto.model.events import Created, Wait
from lazaretto.values.arguments import stored_call, to_data

# These belong to one sending, or to the process that does it.
_NOT_KEPT = {"task_id", "producer", "publisher", "connection", "router", "result_cls", "task_type"}
_NOT_KEPT |= {"add_to_parent", "redelivered", "countdown", "eta", "expires", "expiration", "pilot"}


def describe(
    task: Task,
    job_id: str,
    args: Any,
    kwargs: Any,
    options: Mapping[str, Any],
    *,
    received: bool = False,
) -> Created:
    """Return the first record for a call with `apply_async`'s options.

    Arguments that a worker has `received` have been through their serializer already.
    """
    app = task.app
    if not isinstance(job_id, str) or job_id != storable(job_id):
        raise UsageError(f"A task id must be text, not {job_id!r}.")
    kept = {name: value for name, value in options.items() if name not in _NOT_KEPT}
    routed = app.amqp.router.route(dict(kept), task.name, args, kwargs, task)
    queue = getattr(routed.get("queue"), "name", None)
    kept.pop("queue", None)
    for name in ("exchange", "routing_key", "priority"):
        if isinstance(value := getattr(routed.get(name), "name", routed.get(name)), str | int):
            kept[name] = value
    if parent := app.current_worker_task:
        kept["root_id"] = kept.get("root_id") or parent.request.root_id or parent.request.id
        kept["parent_id"] = kept.get("parent_id") or parent.request.id
    kept["reply_to"] = kept.get("reply_to") or app.thread_oid
    try:
        as_json = not received and serializer_of(task, options) == "json"
        call = stored_call(task._definition.fn, args or (), kwargs or {}, as_json=as_json)
        given = to_data({name: value for name, value in kept.items() if value is not None})
        call = call.model_copy(update={"options": given})
        to_json(call)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The arguments of {task.name} cannot be stored ({error}). Pass JSON data or models."
        ) from None
    start = _moment(app, options.get("countdown") or options.get("eta"))
    delay = (start - shared_clock.now()).total_seconds() if start else 0
    return Created(
        id=job_id,
        task=task.name,
        call=call,
        queue=queue,
        masking=masking_for(task._definition, call),
        pilot=options.get("pilot"),
        groups=sorted(set(group_ids(call.options))),
        expires=_moment(app, options.get("expires")),
        wait=Wait(why="scheduled for later", seconds=delay) if delay > 0 else None,
    )


def serializer_of(task: Task, options: Mapping[str, Any]) -> str:
    return str(options.get("serializer") or task.serializer or task.app.conf.task_serializer)


def routing_of(created: Created, queue: str | None) -> dict[str, Any]:
    """Return the options that send another job the way of this one, which is now on `queue`."""
    kept = {"priority", "headers", "root_id", "time_limit", "soft_time_limit", "serializer"}
    kept |= {"exchange", "routing_key"} if queue == created.queue else set()
    options = created.call.options
    if stamps := options.get("stamped_headers"):
        kept |= {"stamped_headers", *stamps}
    return {option: value for option, value in options.items() if option in kept}


def context_of(created: Created) -> dict[str, Any]:
    """Return the options that give a child job this one's context, wherever the child is sent."""
    options = created.call.options
    lineage = {"root_id": options.get("root_id") or created.id, "parent_id": created.id}
    return lineage | ({"headers": options["headers"]} if "headers" in options else {})


def _moment(app: Celery, when: Any) -> datetime | None:
    if isinstance(when, int | float):
        when = timedelta(seconds=when)
    if isinstance(when, timedelta):
        return shared_clock.now() + when
    if isinstance(when, str):
        when = datetime.fromisoformat(when)
    return maybe_make_aware(when, app.timezone).astimezone(UTC) if when else None


def group_ids(data: Any) -> Iterator[str]:
    """Yield the groups and chords that wait for this job, or for a later task of its chain."""
    if isinstance(data, dict):
        if isinstance(data.get("group_id"), str):
            yield data["group_id"]
        data = list(data.values())
    if isinstance(data, list):
        for each in data:
            yield from group_ids(each)


def describe_request(task: Task, request: Context) -> Created:
    """Return the first record for a message that was sent by name, and so has none yet."""
    options = dict(task.signature_from_request(request).options)
    options["headers"] = complete_headers(options["headers"] or {})
    options["eta"] = request.eta
    # `send_task` passes on an option that it does not know, where the broker allows that.
    pilot = (request.properties or {}).get("pilot")
    options["pilot"] = pilot if type(pilot) is int and pilot > 0 else None
    return describe(task, request.id, request.args, request.kwargs, options, received=True)


DISPATCH_HEADER = "lazaretto_dispatch"
# The message is not all of the job's first record, and so cannot stand in for one that was lost.
NEEDS_LOG_HEADER = "lazaretto_needs_log"
# Among stored headers: these are all that the caller's message had. Others come from the context
# of whoever sends it again, such as an operator of another tenant, and are taken out.
_COMPLETE = "lazaretto_context"


def complete_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    """Return what to store of a message's own headers, once it has all of them."""
    theirs = {name: value for name, value in headers.items() if not name.startswith("lazaretto_")}
    return theirs | {_COMPLETE: 1}


def dispatch_headers(dispatch: int, created: Created) -> dict[str, Any]:
    """Return the headers that Lazaretto adds to a job's message."""
    needs_log = any((created.parent, created.fork, created.redo, created.call.exact, created.pilot))
    return {DISPATCH_HEADER: dispatch} | ({NEEDS_LOG_HEADER: 1} if needs_log else {})


def are_complete(headers: Mapping[str, Any]) -> bool:
    return _COMPLETE in headers
