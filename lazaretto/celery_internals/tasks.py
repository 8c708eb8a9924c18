"""Tasks and apps."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from celery import Celery, Task, _state


def default_options(task: Task) -> dict[str, Any]:
    """What `apply_async` takes from the task itself, such as its queue."""
    return {name: value for name, value in task._get_exec_options().items() if value is not None}


def current_task_elsewhere() -> Callable[[], AbstractContextManager[None]]:
    """Celery keeps the current task and its request for each thread. This shows them to another.

    Call it on the job's thread, and enter what it returns on the other.
    """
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


def never_await_results() -> None:
    """Or every message that this process sends would subscribe it to the result."""
    _state._set_task_join_will_block(True)


def forget_producers(app: Celery) -> None:
    """In a forked process, whose pool of connections is its parent's."""
    app._after_fork()


def connect_first(signal: Any, receiver: Callable[..., object]) -> None:
    """Receivers are called in the order in which they were connected. This one goes before all."""
    signal.connect(receiver, weak=False)
    with signal.lock:
        signal.receivers.insert(0, signal.receivers.pop())
