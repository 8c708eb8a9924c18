"""When to checkpoint: by what a crash would cost."""

import statistics
import time
from collections import deque

from lazaretto.tasks.options import Shared, StageOptions

AFTER_MS, AFTER_USD = 500.0, 0.01
# The promise is 2%. The rest is for the unit loop, and for the write that ends a stage.
SHARE_FOR_SAVING = 0.012
_LONGEST_STRETCH = 60.0
# After a worker's loss: how many cheap units are announced singly, and then how many at a time.
CAREFUL_UNITS = 1000


class CheckpointPolicy:
    """Keeps count of one run's unsaved work, across its stages."""

    def __init__(self, write_seconds: float, cleared: int = 0) -> None:
        self._writes = deque([write_seconds], maxlen=5)
        self._since, self._usual_write = time.monotonic(), write_seconds
        self.declared_ms = self.usd = 0.0
        self._units, self._seconds = cleared, 0.0

    def window(self, options: Shared) -> float:
        """The seconds of work that may go unsaved."""
        after = options.checkpoint_after.ms
        stretched = min(self._usual_write / SHARE_FOR_SAVING, _LONGEST_STRETCH)
        return max((AFTER_MS if after is None else after) / 1000, stretched)

    def due(self, options: Shared) -> bool:
        if not options.shares_checkpoints:
            return True
        limit = options.checkpoint_after.usd
        if self.usd and self.usd + 1e-12 >= (AFTER_USD if limit is None else limit):
            return True
        return max(time.monotonic() - self._since, self.declared_ms / 1000) >= self.window(options)

    def saved(self, write_seconds: float) -> None:
        # The median, so that one write that sat through an outage stretches nothing.
        self._writes.append(write_seconds)
        self._usual_write = statistics.median_low(self._writes)
        self._since, self.declared_ms, self.usd = time.monotonic(), 0, 0

    def worked(self, units: int, seconds: float) -> None:
        self._units, self._seconds = self._units + units, self._seconds + seconds

    def within_reach(self, options: StageOptions) -> bool:
        """Whether the run before this one could have got as far without saving."""
        if self._units < options.at_once:
            return True
        if not options.shares_checkpoints or (
            self.announced_enough(options) and options.concurrency > 1
        ):
            return False
        return self._seconds < 2 * self.window(options) * options.concurrency

    def announced_enough(self, options: StageOptions) -> bool:
        """Whether a suspect's units are so cheap that it goes on by the thousand."""
        return options.shares_checkpoints and self._units >= CAREFUL_UNITS + options.at_once
