"""A call of a job as it is kept in its first record, so that its message can be sent again."""

import inspect
import json
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from celery import Celery, Task
from celery.app.task import Context
from celery.utils.time import maybe_make_aware
from kombu.utils import json as celery_json
from pydantic import PydanticUserError
from pydantic_core import to_json, to_jsonable_python

from lazaretto.errors import Rejected, UsageError
from lazaretto.model.events import Call, Created, Wait
from lazaretto.tasks.codec import Codec, annotation_of
from lazaretto.tasks.masking import storable

# These belong to one sending, or to the process that does it.
_NOT_KEPT = {"task_id", "producer", "publisher", "connection", "router", "result_cls", "task_type"}
_NOT_KEPT |= {"add_to_parent", "redelivered", "countdown", "eta", "expires", "expiration"}
_JSON_TYPES = (Any, object, str, int, float, bool, None, types.NoneType, list, dict)
_JSON_HOLDERS = (list, dict, Sequence, Mapping, typing.Union, types.UnionType)


def describe(
    app: Celery, task: str, job_id: str, args: Any, kwargs: Any, options: Mapping[str, Any]
) -> Created:
    """The first record for a call with `apply_async`'s options."""
    if not isinstance(job_id, str) or job_id != storable(job_id):
        raise UsageError(f"A task id must be text, not {job_id!r}.")
    kept = {name: value for name, value in options.items() if name not in _NOT_KEPT}
    routed = app.amqp.router.route(dict(kept), task, args, kwargs, app.tasks.get(task))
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
        call = Call(
            args=to_data(list(args or ())),
            kwargs=to_data(dict(kwargs or {})),
            options=to_data({name: value for name, value in kept.items() if value is not None}),
        )
        to_json(call)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The arguments of {task} cannot be stored ({error}). Pass JSON data or models."
        ) from None
    start = _moment(app, options.get("countdown") or options.get("eta"))
    delay = (start - datetime.now(UTC)).total_seconds() if start else 0
    return Created(
        id=job_id,
        task=task,
        call=call,
        queue=queue,
        groups=sorted(set(_group_ids(call.options))),
        expires=_moment(app, options.get("expires")),
        wait=Wait(why="scheduled for later", seconds=delay) if delay > 0 else None,
    )


def routing_of(created: Created, queue: str | None) -> dict[str, Any]:
    """The options that send another job the way of this one, which is now on `queue`."""
    kept = {"priority", "headers", "root_id", "time_limit", "soft_time_limit"}
    kept |= {"exchange", "routing_key"} if queue == created.queue else set()
    return {option: value for option, value in created.call.options.items() if option in kept}


def to_data(value: Any) -> Any:
    """Celery's JSON, which keeps dates, decimals, UUIDs and bytes; pydantic's for the rest."""
    celery_default: Callable[[Any], Any] = celery_json.JSONEncoder().default

    def default(unknown: Any) -> Any:
        try:
            return celery_default(unknown)
        except TypeError:
            return to_jsonable_python(unknown)

    return json.loads(json.dumps(value, default=default))


def from_data(data: Any) -> Any:
    return celery_json.loads(json.dumps(data))


def _moment(app: Celery, when: Any) -> datetime | None:
    if isinstance(when, int | float):
        when = timedelta(seconds=when)
    if isinstance(when, timedelta):
        return datetime.now(UTC) + when
    if isinstance(when, str):
        when = datetime.fromisoformat(when)
    return maybe_make_aware(when, app.timezone).astimezone(UTC) if when else None


def _group_ids(data: Any) -> Iterator[str]:
    """The groups and chords that wait for this job, or for a task further down its chain."""
    if isinstance(data, dict):
        if isinstance(data.get("group_id"), str):
            yield data["group_id"]
        data = list(data.values())
    if isinstance(data, list):
        for each in data:
            yield from _group_ids(each)


def arguments(fn: Callable[..., Any], call: Call) -> inspect.BoundArguments:
    """The call's arguments for `fn`, with annotated models, paths and the like brought back."""
    try:
        bound = without_job(fn).bind(*from_data(call.args), **from_data(call.kwargs))
    except TypeError as error:
        raise UsageError(f"The arguments do not fit {fn.__name__}: {error}.") from None
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind.name.startswith("VAR_"):
            continue
        with suppress(UsageError, PydanticUserError):  # then it is passed as Celery would pass it
            if not _is_json(annotation := annotation_of(inspect.unwrap(fn), name)):
                bound.arguments[name] = _typed(name, value, Codec(annotation))
    return bound


def _typed(name: str, value: Any, codec: Codec) -> Any:
    try:
        return codec.convert(value)
    except Rejected as error:
        raise Rejected(f"The argument {name} is {error}") from None


def without_job(fn: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(fn)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def _is_json(annotation: Any) -> bool:
    if typing.get_origin(annotation) in _JSON_HOLDERS:
        return all(map(_is_json, typing.get_args(annotation)))
    return annotation in _JSON_TYPES


def describe_request(task: Task, request: Context) -> Created:
    """The first record for a message that was sent by name, and so has none yet."""
    options = dict(task.signature_from_request(request).options)
    headers = options["headers"] or {}
    options["headers"] = {name: v for name, v in headers.items() if "lazaretto_" not in name}
    options["eta"] = request.eta
    return describe(task.app, task.name, request.id, request.args, request.kwargs, options)
