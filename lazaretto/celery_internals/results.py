"""Result backends."""

from typing import Any

from celery.app.task import Context
from celery.backends.redis import RedisBackend


def chord_lifetime(backend: Any) -> float | None:
    """How long a chord's count is kept. Before Celery 5.7 that is as long as a result."""
    seconds: float | None = getattr(backend, "chord_expires", backend.expires)
    return seconds


def encoded_state(
    backend: Any, task_id: str, status: str, result: Any, request: Context | None
) -> Any:
    """What `store_result` would write to a key-value backend."""
    meta = backend._get_result_meta(backend.encode_result(result, status), status, None, request)
    return backend.encode(meta | {"task_id": task_id})


def without_retries(backend: Any) -> Any:
    """Redis's backend sends a value twenty times over a connection that keeps being closed."""
    if not isinstance(backend, RedisBackend):
        return backend
    twin = object.__new__(type(backend))
    policy = {**backend.retry_policy, "max_retries": 0}
    vars(twin).update(vars(backend), client=backend.client, retry_policy=policy)
    return twin


def call_errback(backend: Any, request: Context, errback: Any, error: Exception) -> None:
    """One of those that `mark_as_failure` would call."""
    backend._call_task_errbacks(Context(vars(request), errbacks=[errback]), error, None)


def fail_chain(backend: Any, chain: list[Any], error: Exception) -> None:
    """Fail the steps of a chain that will never run, and the chords that wait for them."""
    if hasattr(backend, "_fail_chain"):  # since Celery 5.7
        backend._fail_chain(chain, error)
        return
    for step in chain:
        options = step.get("options", {})
        request = Context(options, id=options.get("task_id"), group=options.get("group_id"))
        request.chain = None
        if request.id:
            backend.mark_as_failure(request.id, error, request=request, call_errbacks=False)
