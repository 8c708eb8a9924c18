"""When to checkpoint: by what a crash would cost."""

import statistics
import time
from collections import deque

from lazaretto.tasks.options import Shared, StageOptions

AFTER_MS = 500.0
AFTER_USD = 0.01
# The promise is 2%. The rest is for the unit loop, and for the write that ends a stage.
SHARE_FOR_SAVING = 0.012
_LONGEST_STRETCH = 60.0
# After a worker's loss: how many cheap units are recorded one by one, and then how many at a time.
CAREFUL_UNITS = 1000


class CheckpointPolicy:
    """Counts one run's unsaved work, across its stages, and says when a checkpoint is due."""

    def __init__(self, write_seconds: float, cleared: int = 0) -> None:
        self._writes = deque([write_seconds], maxlen=5)
        self._usual_write = write_seconds
        # When the last checkpoint was written, and what has been spent since.
        self._since = time.monotonic()
        self._declared_ms = 0.0
        self.usd = 0.0
        # The work that was done since the job's worker was last lost.
        self._units = cleared
        self._seconds = 0.0

    def spent(self, declared_ms: float, usd: float) -> None:
        self._declared_ms += declared_ms
        self.usd += usd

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
        return max(time.monotonic() - self._since, self._declared_ms / 1000) >= self.window(options)

    def saved(self, write_seconds: float) -> None:
        # The median, so that one write that sat through an outage stretches nothing.
        self._writes.append(write_seconds)
        self._usual_write = statistics.median_low(self._writes)
        self._since = time.monotonic()
        self._declared_ms = 0
        self.usd = 0

    def worked(self, units: int, seconds: float) -> None:
        self._units += units
        self._seconds += seconds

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
        """After a lost worker: whether enough units have run alone to share checkpoints again."""
        return options.shares_checkpoints and self._units >= CAREFUL_UNITS + options.at_once
