"""Makes a job a Celery task, whose message is stored before it is sent.

What only runs jobs is imported when one is run, since a sender needs none of it.
"""

import functools
import inspect
import logging
import time
import uuid
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from celery import Celery, Task
from celery.exceptions import Ignore
from celery.result import AsyncResult
from celery.signals import task_prerun
from celery.utils.nodenames import anon_nodename

from lazaretto.celery_internals.tasks import connect_first, default_options
from lazaretto.dispatch.message import complete_headers, describe, serializer_of
from lazaretto.dispatch.producer import Interceptor, Message
from lazaretto.errors import Unavailable, UsageError
from lazaretto.model.events import Call, Created
from lazaretto.tasks.definition import Definition
from lazaretto.tasks.options import checked_pilot
from lazaretto.telemetry import traces
from lazaretto.values.arguments import from_data, to_data, without_job
from lazaretto.worker.ipc.folder import TICKET, Ticket

P = ParamSpec("P")
R = TypeVar("R")
if TYPE_CHECKING:
    from lazaretto.storage.cache.schedule import Guard

logger = logging.getLogger("lazaretto")


class StoreThenSend(Task):  # type: ignore[misc]
    """Stands between a job's own base class and Celery's `Task`."""

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        *more: Any,
        **options: Any,
    ) -> AsyncResult:
        from lazaretto.dispatch.results import outages  # It imports redis, which is slow to load.

        options |= zip(("producer", "link", "link_error", "shadow"), more, strict=False)
        pilot = checked_pilot(options.pop("pilot", None))
        if self.app.conf.task_always_eager:
            return super().apply_async(args, kwargs, task_id, **options)
        has_new_id = not task_id
        task_id = task_id or str(uuid.uuid4())
        if options.get("eta") and not self.app.current_worker_task:
            self.app.lazaretto._wiring.dispatcher.cache.now()  # to know how far off that is
        created = self._describe(args, kwargs, task_id, options | {"pilot": pilot})
        guard = None
        if not self.app.current_worker_task:
            # Celery would wait long for a Redis without which we cannot accept the job anyway.
            guard = self.app.lazaretto._wiring.dispatcher.schedule.leave_guard(task_id)
        accepted = False

        def accept(message: Message) -> None:
            nonlocal accepted
            self._accept(_with_context(created, message), message, guard, has_new_id)
            accepted = True

        if serializer_of(self, options) == "json":
            args = tuple(from_data(created.call.args))
            kwargs = from_data(created.call.kwargs)
        options |= {"producer": Interceptor(self.app, accept), "connection": None}
        try:
            with outages("broker or result backend"):
                return super().apply_async(args, kwargs, task_id, **options)
        except Unavailable:
            if not accepted:
                raise
        return self.AsyncResult(task_id)  # only the task-sent event is lost

    def _accept(
        self, created: Created, message: Message, guard: "Guard | None", has_new_id: bool
    ) -> None:
        try:
            dispatcher = self.app.lazaretto._wiring.dispatcher
            by, version = anon_nodename(), self._definition.version
            dispatcher.enqueue(created, by, version, message, guard=guard, has_new_id=has_new_id)
        except Unavailable:
            # The message alone would not bring such arguments back as they are, nor a pilot.
            if not self.app.current_worker_task or created.call.exact or created.pilot:
                raise
            # Raising would fail the task before us in a chain. The worker that gets this
            # message stores the job instead.
            message.publish()


def _with_context(created: Created, message: Message) -> Created:
    """Return `created` with what the app has added to the message on its way, or changed in it."""
    options = dict(created.call.options)
    queue = created.queue
    try:
        options["headers"] = complete_headers(to_data(message.own_headers))
        args, kwargs = _arguments(created.call, message)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The headers of {created.task} cannot be stored ({error}). Put only JSON data in them."
        ) from None
    if (priority := message.options.get("priority")) is not None:
        options["priority"] = priority
    for declared in message.options.get("declare") or ():
        if getattr(declared, "name", queue) != queue:
            queue = declared.name
            options.pop("exchange", None)
            options.pop("routing_key", None)
    call = created.call.model_copy(update={"options": options, "args": args, "kwargs": kwargs})
    return created.model_copy(update={"call": call, "queue": queue})


def _arguments(call: Call, message: Message) -> tuple[list[Any], dict[str, Any]]:
    """Return the message's arguments, but for those that are stored in their exact form."""
    args = call.args if any(map(str.isdecimal, call.exact)) else to_data(message.args)
    kwargs = {
        name: call.kwargs[name] if name in call.exact else to_data(value)
        for name, value in message.kwargs.items()
    }
    return args, kwargs


# Each of these is a way for Celery to run or report the task again, which is our part.
_OURS_TO_DECIDE = {
    "acks_late": False,
    "reject_on_worker_lost": False,
    "retry_on_worker_lost": False,
    "track_started": False,
    "autoretry_for": (),
}


class JobTask(Task, Generic[P, R]):  # type: ignore[misc]
    """The Celery task that `@lz.job` makes.

    Use it as any other task. `delay` and `apply_async` write the job to the store before they send
    its message. A plain call, `apply` and `task_always_eager` run it in this process, with its log
    in memory. Callers leave out the function's first argument, `job`.

    `apply_async(..., pilot=100)` pauses the job after 100 units of its first map that has more,
    with a forecast for the whole stage.

    Example:
        ```python
        result = resize_all.delay("photos/")
        print(result.id)  # the job's id
        result.get()
        ```
    """

    Request = "lazaretto.worker.main.request:JobRequest"
    _definition: Definition
    _defined_in: Celery

    if TYPE_CHECKING:

        def delay(self, *args: P.args, **kwargs: P.kwargs) -> AsyncResult:
            """Start the job on a worker.

            Once this returns the job is in the store, and runs even if its message is lost.

            Raises:
                Unavailable: a server cannot be reached, and the job was not accepted.
                UsageError: the arguments cannot be stored.
            """

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
            """Run the job in this process, and return its result. Nothing is stored.

            Raises:
                UnitFailed: a worker would have parked the job, or waited for a person.
            """

    @classmethod
    def on_bound(cls, app: Celery) -> None:
        # A pool process that was spawned runs its tasks in a copy of their app.
        super().on_bound(app)
        if app.main == cls._defined_in.main and not hasattr(app, "lazaretto"):
            app.lazaretto = cls._defined_in.lazaretto

    def _describe(self, args: Any, kwargs: Any, job_id: str, options: dict[str, Any]) -> Created:
        if self.typing:
            without_job(self._definition.fn).bind(*args or (), **kwargs or {})
        merged = {"ignore_result": self.ignore_result, **default_options(self), **options}
        merged["shadow"] = options.get("shadow") or self.shadow_name(args, kwargs, merged)
        return describe(self, job_id, args, kwargs, merged)


def _join_trace(task: Task, **_: Any) -> None:
    request = task.request
    if TICKET in vars(request) and traces.is_active():
        traces.give_trace(vars(request), request.root_id or request.id)


# Before OpenTelemetry's own receiver, which starts the run's span.
connect_first(task_prerun, _join_trace)


def register(app: Celery, definition: Definition, options: dict[str, Any]) -> Any:
    @functools.wraps(definition.fn)
    def run(task: JobTask[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Taken, so that a job which calls itself does not pass for a second delivery.
        if ticket := task.request.__dict__.pop(TICKET, None):
            return _run_in_worker(task, Ticket.model_validate(ticket), args, kwargs)
        from lazaretto.dispatch.delivery import result_for_celery
        from lazaretto.worker.in_process import run_eagerly

        job_id = task.request.id if task.request.is_eager else str(uuid.uuid4())
        data = run_eagerly(app, describe(task, job_id, args, kwargs, {}))
        if task.request.is_eager:
            return result_for_celery(task, definition.codec, data)
        return definition.codec.decode(data)

    run.__signature__ = inspect.signature(definition.fn)  # type: ignore[attr-defined]
    base = options.get("base") or app.Task
    # Ours is the last `apply_async` before Celery's, so that the base class's own runs first.
    bases = (JobTask, StoreThenSend) if base is Task else (JobTask, base, StoreThenSend)
    ours = {
        "base": type(base.__name__, bases, {}),
        "bind": True,
        "shared": False,
        "_definition": definition,
        "_defined_in": app,
    }
    return app.task(**options | _OURS_TO_DECIDE | ours)(run)


def _run_in_worker(
    task: JobTask[..., Any], ticket: Ticket, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    from lazaretto.dispatch.delivery import error_for_celery
    from lazaretto.worker.pool.execution import Execution

    # Celery's tracer goes on to fire signals, hooks and events, but has nothing left to send.
    requests = [each for each in task.request_stack.stack if each.id == ticket.job_id]
    try:
        wiring = task.app.lazaretto._wiring
        backoff = wiring.settings.retry_backoff_seconds
        execution = Execution(task, wiring.dispatcher, backoff, ticket, args, kwargs)
        execution.perform()
    except Exception:
        # A full disk, say. The job is not at fault, and the monitor sends its message again.
        logger.exception(
            "Job %s cannot be started on this worker, and will be sent again", ticket.job_id
        )
        time.sleep(1)
        raise Ignore from None
    if execution.refusal and not execution.state.seq:
        raise execution.refusal
    for request in requests:
        request.update(callbacks=None, errbacks=None, chain=None, chord=None, ignore_result=True)
    ending = execution.state.ending
    if not (execution.delivered and ending) or execution.state.is_shard:
        raise Ignore
    if ending.outcome == "cancelled":
        task.send_event("task-revoked", retry=False, terminated=False, signum=None, expired=False)
        raise Ignore
    if ending.outcome == "failed":
        raise error_for_celery(ending)
    return execution.result
