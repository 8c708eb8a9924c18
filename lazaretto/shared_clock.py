"""The time on Redis's clock, as far as this process knows it.

Records and waits are dated by it, so that any machine can work out what is left of a wait.
A process that has never asked Redis has only its own clock.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from lazaretto.errors import Unavailable

# A larger change between this machine's two clocks means that one was set, or has stood still.
_JUMP_SECONDS = 0.5


class _Reading(NamedTuple):
    # What to add to this machine's time.
    correction: float
    # How far that time was ahead of the monotonic clock.
    gap: float
    ask: Callable[[], float]


_last: _Reading | None = None


def read(ask: Callable[[], float]) -> float:
    """Call `ask` for Redis's time, and go by its answer from now on."""
    global _last
    before = time.time()
    theirs = ask()
    after = time.time()
    # Redis looked at its clock between the two. A right clock is thus left exactly as it is.
    correction = min(max(_last.correction if _last else 0, theirs - after), theirs - before)
    _last = _Reading(correction, _gap(), ask)
    return theirs


def now() -> datetime:
    """Makes a request only if this machine's clock has jumped since the last one."""
    global _last
    if (last := _last) and abs(jump := _gap() - last.gap) > _JUMP_SECONDS:
        _last = _Reading(last.correction - jump, last.gap + jump, last.ask)
        with suppress(Unavailable):
            read(last.ask)
    return datetime.now(UTC) + timedelta(seconds=_last.correction if _last else 0)


def _gap() -> float:
    return time.time() - time.monotonic()
