"""The event loop that `async def` units run on.

There is one for each thread that runs jobs, and it is kept, because a client that `setup=` has made
is bound to the loop that first used it.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, TypeVar

from lazaretto import greenlets
from lazaretto.celery_internals.tasks import current_task_elsewhere

T = TypeVar("T")

_own = threading.local()


def _loop() -> asyncio.AbstractEventLoop:
    if getattr(_own, "pid", None) != os.getpid():
        if greenlets.are_in_use():
            greenlets.give_each_its_own_event_loop()
        _own.pid = os.getpid()
        _own.loop = asyncio.new_event_loop()
    loop: asyncio.AbstractEventLoop = _own.loop
    return loop


def wait(awaitable: Awaitable[T]) -> T:
    """On this very thread where that can be, so that a stack shows where the unit is."""
    loop = _loop()
    if background := getattr(_own, "background", None):
        return background.wait(awaitable)  # type: ignore[no-any-return]
    if asyncio._get_running_loop() is None:
        return _unwrapped(loop.run_until_complete(_caught(awaitable)))
    with closing(Background()) as elsewhere:  # a job that is called from async code
        return elsewhere.wait(awaitable)


class Background:
    """This thread's loop, run by another thread from its first use until `close`."""

    def __init__(self) -> None:
        self._loop = _loop()
        self._lock = threading.Lock()
        self._closed = False
        self._thread: threading.Thread | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._in_task = current_task_elsewhere()
        self._outer = getattr(_own, "background", None)
        _own.background = self._outer or self

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._outer:
            return self._outer.start(work)  # type: ignore[no-any-return]
        with self._lock:
            if self._closed:
                work.close()
                raise asyncio.CancelledError
            if not self._thread:
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
            return asyncio.run_coroutine_threadsafe(self._tracked(work), self._loop)

    def wait(self, awaitable: Awaitable[T]) -> T:
        return _unwrapped(self.start(_caught(awaitable)).result())

    def close(self) -> None:
        _own.background = self._outer
        with self._lock:
            self._closed = True
        if self._thread:
            asyncio.run_coroutine_threadsafe(self._cancel(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def _run(self) -> None:
        # Raised in a task that a unit has made, these stop the loop. The unit gets them as well.
        while True:
            with suppress(SystemExit, KeyboardInterrupt), self._in_task():
                return self._loop.run_forever()

    async def _tracked(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            return await work
        finally:
            self._tasks.discard(task)

    async def _cancel(self) -> None:
        for task in [*self._tasks]:
            task.cancel()
            with suppress(BaseException):
                await task


async def _caught(awaitable: Awaitable[T]) -> tuple[T] | BaseException:
    # Left to itself, `SystemExit` would stop the loop and not just the unit.
    try:
        return (await awaitable,)
    except BaseException as error:
        return error


def _unwrapped(outcome: tuple[T] | BaseException) -> T:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome[0]
