"""The time on Redis's clock, as far as this process knows it.

Records and waits are dated by it, so that any machine can work out what is left of a wait.
A process that has never asked Redis has only its own clock.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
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
    began = time.monotonic()
    note(theirs := ask(), began, ask)
    return theirs


def note(theirs: float, began: float, ask: Callable[[], float]) -> None:
    """Go by the time that Redis has just given. Its request `began` on the monotonic clock."""
    global _last
    # The wall clock is read once, since it may be set at any moment, as during a slow request.
    ours, ended = time.time(), time.monotonic()
    # Redis looked at its clock during the request. A right clock is thus left exactly as it is.
    least = theirs - ours
    correction = min(max(_last.correction if _last else 0, least), least + ended - began)
    _last = _Reading(correction, ours - ended, ask)


def now() -> datetime:
    """Makes a request only if this machine's clock has jumped since the last one."""
    global _last
    if (last := _last) and (jump := _jump_since(last, time.time())):
        _last = _Reading(last.correction - jump, last.gap + jump, last.ask)
        with suppress(Unavailable):
            read(last.ask)
    moment = time.time()
    if last := _last:
        moment += last.correction - _jump_since(last, moment)
    return datetime.fromtimestamp(moment, UTC)


def _jump_since(reading: _Reading, ours: float) -> float:
    jump = ours - time.monotonic() - reading.gap
    return jump if abs(jump) > _JUMP_SECONDS else 0
