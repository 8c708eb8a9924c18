"""The time that a run's waits are measured in."""

import time
from datetime import datetime, timedelta

from lazaretto import shared_clock


class Clock:
    """Real time."""

    def now(self) -> float:
        return time.monotonic()

    def date(self) -> datetime:
        return shared_clock.now()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class SkippingClock(Clock):
    """For tests of jobs: a sleep takes no time, and moves the clock on."""

    def __init__(self) -> None:
        self._skipped = 0.0

    def now(self) -> float:
        return time.monotonic() + self._skipped

    def date(self) -> datetime:
        return shared_clock.now() + timedelta(seconds=self._skipped)

    def sleep(self, seconds: float) -> None:
        self._skipped += seconds
