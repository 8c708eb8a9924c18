"""Result backends."""

from typing import Any

from celery.app.task import Context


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
