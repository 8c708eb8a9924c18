"""What a run adds to the metrics. It is sent from a thread, so that no unit waits for Redis."""

import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

from lazaretto.errors import Unavailable
from lazaretto.model.state import JobState
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.counters import Tally, add_counts

_EVERY = 1.0


class RunMetrics:
    """One run's counters, in its pool process."""

    def __init__(self, cache: Cache, task: str) -> None:
        self._cache = cache
        self._tally = Tally(task)
        self._units = 0
        self._sent_at = 0.0

    def claimed(self, state: JobState, interrupted_at: datetime | None) -> None:
        self._units = state.units_done
        if interrupted_at:
            waited = (datetime.now(UTC) - interrupted_at).total_seconds()
            self._tally.observe("resume", max(0, waited))

    def saved(self, state: JobState, seconds: float) -> None:
        stage = state.stages.get(state.stage or "")
        if not (stage and stage.sharded):  # whose units its shards have counted
            self._tally.add("units", max(0, state.units_done - self._units))
        self._units = state.units_done
        self._tally.observe("checkpoint", seconds)
        if time.monotonic() - self._sent_at > _EVERY:
            self._sent_at = time.monotonic()
            threading.Thread(target=self._send, args=(self._tally.take(),), daemon=True).start()

    def close(self) -> None:
        self._send(self._tally.take())

    def _send(self, counts: dict[str, float]) -> None:
        with suppress(Unavailable):
            add_counts(self._cache, counts)
