"""`apply_async` for a job: Celery makes the message, and it is stored before it is sent."""

import uuid
from typing import Any

from celery import Task
from celery.result import AsyncResult
from celery.utils.nodenames import anon_nodename

from lazaretto.dispatch.headers import Interceptor, Message, complete_headers
from lazaretto.dispatch.message import serializer_of
from lazaretto.errors import Unavailable, UsageError
from lazaretto.model.events import Call, Created
from lazaretto.values.arguments import from_data, to_data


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
        if self.app.conf.task_always_eager:
            return super().apply_async(args, kwargs, task_id, **options)
        task_id = task_id or str(uuid.uuid4())
        if options.get("eta") and not self.app.current_worker_task:
            self.app.lazaretto._wiring.dispatcher.cache.now()  # to know how far off that is
        created = self._describe(args, kwargs, task_id, options)
        if not self.app.current_worker_task:
            # Celery would wait long for a Redis without which we cannot accept the job anyway.
            self.app.lazaretto._wiring.dispatcher.cache.ping()
        accepted = False

        def accept(message: Message) -> None:
            nonlocal accepted
            self._accept(_with_context(created, message), message)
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

    def _accept(self, created: Created, message: Message) -> None:
        try:
            dispatcher = self.app.lazaretto._wiring.dispatcher
            dispatcher.enqueue(created, anon_nodename(), self._definition.version, message)
        except Unavailable:
            # The message alone would not bring such arguments back as they are.
            if not self.app.current_worker_task or created.call.exact:
                raise
            # Raising would fail the task before us in a chain. The worker that gets this
            # message stores the job instead.
            message.publish()


def _with_context(created: Created, message: Message) -> Created:
    """`created` with what the app has added to the message on its way, or changed in it."""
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
    """As the message has them, but for those that are stored in their exact form."""
    args = call.args if any(map(str.isdecimal, call.exact)) else to_data(message.args)
    kwargs = {
        name: call.kwargs[name] if name in call.exact else to_data(value)
        for name, value in message.kwargs.items()
    }
    return args, kwargs
