"""Celery keeps the current task and its request for each thread. Units on our threads see both."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from celery import _state


def current_task_elsewhere() -> Callable[[], AbstractContextManager[None]]:
    """Call this on the job's thread, and enter what it returns on another."""
    if not (task := _state.get_current_task()):
        return nullcontext
    request = task.request

    @contextmanager
    def as_current() -> Iterator[None]:
        _state._task_stack.push(task)
        task.request_stack.push(request)
        try:
            yield
        finally:
            task.request_stack.pop()
            _state._task_stack.pop()

    return as_current
