"""The inner steps of one attempt that are under way, and which of them a failure belongs to."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

from lazaretto.model import rules
from lazaretto.model.inside import is_within
from lazaretto.model.position import InStep
from lazaretto.tasks.run.run import Run


class _Running(NamedTuple):
    step: InStep
    # None for a plain call.
    task: asyncio.Task[Any] | None
    ended: Future[None]


class RunningSteps:
    """Tracks the running inner steps of an `Attempt`. Any thread may use it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._running: dict[str, _Running] = {}
        self._raised: list[tuple[BaseException, InStep]] = []
        self._lock = threading.Lock()

    @contextmanager
    def running(self, step: InStep, task: asyncio.Task[Any] | None) -> Iterator[None]:
        """Around a step, from its start until its outcome is stored."""
        ended = Future[None]()
        ended.set_running_or_notify_cancel()
        with self._lock:
            self._running[step.name] = _Running(step, task, ended)
            self._publish()
        try:
            yield
        except BaseException as error:
            self._raised.append((error, step))
            raise
        finally:
            with self._lock:
                del self._running[step.name]
                self._publish()
            ended.set_result(None)

    def _publish(self) -> None:
        """A crash has a step only if no other is running but those around it."""
        if self._run.tracker.position.counting:
            return
        last = next(reversed(self._running), None)
        is_clear = last and all(is_within(last, name) for name in self._running)
        self._run.hooks.entered_step(self._running[last].step if last and is_clear else None)

    def step_of(self, error: BaseException) -> InStep | None:
        """The innermost that raised `error` or its cause, or one around it that must run once."""
        seen: list[BaseException] = []
        unseen = [error, *rules.members_of(error)]
        while unseen:
            seen.append(each := unseen.pop(0))
            if steps := [step for raised, step in self._raised if raised is each]:
                return next((step for step in steps if step.once), steps[0])
            cause = each.__cause__ or each.__context__
            unseen += [cause] if cause and not any(cause is other for other in seen) else []
        return None

    def may_be_cut_short(self, inside: str | None) -> bool:
        """Whether all that is running is idempotent, and is the step `inside` or is around it."""
        with self._lock:
            running = self._running.values()
            return all(is_within(inside, e.step.name) and not e.step.once for e in running)

    def wait_for_threads(self) -> None:
        while plain := [each for each in self._all() if not each.task]:
            plain[0].ended.result()

    @property
    def has_tasks(self) -> bool:
        return any(each.task for each in self._all())

    async def wait_for_all(self, *, cancel: bool) -> None:
        while running := self._all():
            for task in (each.task for each in running if cancel and each.task):
                task.get_loop().call_soon_threadsafe(task.cancel)
            await asyncio.wrap_future(running[0].ended)

    def _all(self) -> list[_Running]:
        with self._lock:
            return [*self._running.values()]
