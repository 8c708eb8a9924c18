"""Having RabbitMQ answer for a message, though the app has not set `confirm_publish`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from kombu import pools

_confirms = ContextVar("confirms", default=False)


def is_rabbitmq(connection: Any) -> bool:
    return bool(connection.transport.driver_type == "amqp")


def confirming(connection: Any) -> Any:
    """Return a copy whose messages RabbitMQ answers for. Or its refusal would reach a later one."""
    if not is_rabbitmq(connection):
        return connection
    options = {**connection.transport_options, "confirm_publish": True}
    return connection.clone(transport_options=options)


@contextmanager
def confirmed(app: Any) -> Iterator[None]:
    """Have all that this thread sends go by `confirming` connections, from a pool of their own.

    Celery takes no producer for a chain or a chord, so the app's way of getting one is replaced.
    """
    if "producer_or_acquire" not in vars(app):
        can_confirm = is_rabbitmq(app.connection_for_write())
        stock = app.producer_or_acquire
        app.producer_or_acquire = partial(_acquire, app, stock) if can_confirm else stock
    token = _confirms.set(True)
    try:
        yield
    finally:
        _confirms.reset(token)


def _acquire(app: Any, stock: Any, producer: Any = None, *args: Any, **kwargs: Any) -> Any:
    if producer is None and _confirms.get():
        return pools.producers[confirming(app.connection_for_write())].acquire(block=True)
    return stock(producer, *args, **kwargs)
