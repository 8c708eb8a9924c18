"""`unit_timeout` where there is no process to kill: a unit is stopped at a point where it waits."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

from lazaretto import greenlets
from lazaretto.errors import TimedOut


def with_deadline(fn: Callable[..., Any], seconds: float | None) -> Callable[..., Any]:
    """An `async` unit is cancelled. Under gevent any unit is, when it waits for I/O or sleeps."""
    if not seconds:
        return fn
    why = f"It was stopped after its unit_timeout of {seconds:g} s."

    async def awaited(returned: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(seconds) as deadline:
                output = await returned
        except Exception as error:
            if not deadline.expired():
                raise
            # The cancellation has the frames in which the unit was waiting.
            where = error.__cause__ if type(error) is TimeoutError else error
            raise TimedOut(why).with_traceback((where or error).__traceback__) from None
        if deadline.expired():  # It has swallowed the cancellation, and may have done only a part.
            raise TimedOut(why)
        return output

    def call(*args: Any) -> Any:
        if greenlets.are_in_use():
            stop = TimedOut(why)
            with sys.modules["gevent"].Timeout(seconds, stop):
                returned = fn(*args)
            if stop.__traceback__:  # swallowed, likewise
                raise stop
        else:
            returned = fn(*args)
        return awaited(returned) if type(returned) is CoroutineType else returned

    return call
