"""When the local stack's Flower is started again."""

import time

_FAILED_STARTS = 3
_STEADY_SECONDS = 30.0
_FIRST_DELAY = 0.25


class FlowerRestarts:
    """Keeps count of a Flower's deaths, so that one which cannot live is not restarted for ever."""

    def __init__(self) -> None:
        self.has_listened = False
        self._started_at = 0.0
        self._failed_starts = 0
        self._delay = _FIRST_DELAY

    def started(self) -> None:
        self.has_listened = False
        self._started_at = time.monotonic()

    def listened(self) -> None:
        self.has_listened = True

    def died(self) -> float | None:
        """The seconds until the next start, or None if there is to be none."""
        self._failed_starts = 0 if self.has_listened else self._failed_starts + 1
        if time.monotonic() - self._started_at > _STEADY_SECONDS:
            self._delay = _FIRST_DELAY
        self._delay = min(2 * self._delay, _STEADY_SECONDS)
        return self._delay if self._failed_starts < _FAILED_STARTS else None
