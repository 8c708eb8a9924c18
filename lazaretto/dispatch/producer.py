"""Catches a job's message at the producer, to read its headers or to put them back.

Every later message must have the first one's own headers, such as a tenant or a trace id. An app
adds them at the last moment, in its own `send_task` or in `before_task_publish`, and the producer
is the only place after that.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from celery import Celery
from pydantic_core import to_json

from lazaretto.celery_internals.broker import confirmed
from lazaretto.dispatch.message import are_complete

# No broker refuses a body of this size. If such a message is lost, a supervisor sends it again.
_UNCONFIRMED_BYTES = 4096


@dataclass
class Message:
    """A task's message as Celery hands it to the producer."""

    app: Celery
    body: Any
    options: dict[str, Any]

    @property
    def own_headers(self) -> dict[str, Any]:
        """Return the headers that are no part of Celery's protocol."""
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


# No Redis has a limit below this. One with less room than this counts as full.
SMALL = 2**17


def size_of(value: Any) -> int:
    """Return about as many bytes as a serializer makes of `value`."""
    try:
        return len(to_json(value, fallback=repr, bytes_mode="base64"))
    except ValueError:
        return len(repr(value))
