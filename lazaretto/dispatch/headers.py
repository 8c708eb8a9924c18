"""A message's own headers, such as a tenant or a trace id, which every later message must have.

An app adds them at the last moment, in its own `send_task` or in `before_task_publish`. So they are
read, and put back, at the only place after that: the producer.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from celery import Celery

from lazaretto.celery_internals.confirms import confirmed
from lazaretto.dispatch.sizes import size_of
from lazaretto.model.events import Created

DISPATCH_HEADER = "lazaretto_dispatch"
# The message is not all of the job's first record, and so cannot stand in for one that was lost.
NEEDS_LOG_HEADER = "lazaretto_needs_log"
# Among stored headers: these are all that the caller's message had. Others come from the context
# of whoever sends it again, such as an operator of another tenant, and are taken out.
_COMPLETE = "lazaretto_context"
# No broker refuses a body of this size. If such a message is lost, a supervisor sends it again.
_UNCONFIRMED_BYTES = 4096


def complete_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    """What to store of a message's own headers, once it has all of them."""
    theirs = {name: value for name, value in headers.items() if not name.startswith("lazaretto_")}
    return theirs | {_COMPLETE: 1}


def dispatch_headers(dispatch: int, created: Created) -> dict[str, Any]:
    """Return the headers that Lazaretto adds to a job's message."""
    needs_log = created.parent or created.fork or created.redo or created.call.exact
    return {DISPATCH_HEADER: dispatch} | ({NEEDS_LOG_HEADER: 1} if needs_log else {})


def are_complete(headers: Mapping[str, Any]) -> bool:
    return _COMPLETE in headers


@dataclass
class Message:
    """A task's message as Celery hands it to the producer."""

    app: Celery
    body: Any
    options: dict[str, Any]

    @property
    def own_headers(self) -> dict[str, Any]:
        """Those that are no part of Celery's protocol."""
        celerys = self.app.amqp.create_task_message("", "", reply_to="").headers
        return {name: each for name, each in self.options["headers"].items() if name not in celerys}

    @property
    def args(self) -> Any:
        return self.body["args"] if isinstance(self.body, dict) else self.body[0]

    @property
    def kwargs(self) -> Mapping[str, Any]:
        in_protocol_1 = isinstance(self.body, dict)
        found: Mapping[str, Any] = self.body["kwargs"] if in_protocol_1 else self.body[1]
        return found

    def put_back(self, stored: Mapping[str, Any]) -> None:
        for name in self.own_headers if are_complete(stored) else ():
            del self.options["headers"][name]
        self.options["headers"].update(stored)

    def publish(self) -> None:
        is_large = size_of(self.body) > _UNCONFIRMED_BYTES
        with (
            confirmed(self.app) if is_large else nullcontext(),
            self.app.producer_or_acquire() as producer,
        ):
            producer.publish(self.body, **self.options)


class Interceptor:
    """A `producer=` for Celery that gives the task's message to `handle`, and does not send it.

    It holds no producer of the pool meanwhile, or plain tasks would wait while we use the store.
    """

    def __init__(self, app: Celery, handle: Callable[[Message], object]) -> None:
        self._app = app
        self._handle = handle

    def publish(self, body: Any, **options: Any) -> None:
        message = Message(self._app, body, options)
        if "correlation_id" in options:
            self._handle(message)
        else:  # the task-sent event
            message.publish()

    def __getattr__(self, name: str) -> Any:
        with self._app.producer_or_acquire() as producer:
            return getattr(producer, name)
