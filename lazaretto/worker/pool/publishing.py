"""Tells Redis of a run's new quarantine entries and its metrics, while the run goes on.

Both are sent from a thread, so that no unit waits for Redis.
"""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from lazaretto.errors import Unavailable
from lazaretto.model import events as ev
from lazaretto.model.state import JobState
from lazaretto.model.summary import QuarantineEntry, Summary, entry_of, summarize
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.counters import Tally, add_counts
from lazaretto.storage.cache.index import Index

_ENTRIES_EVERY = 0.5
# A summary holds all the job's entries, so the more there are, the less often it is sent.
_SHARE_OF_TIME = 0.05


class EntryPublisher:
    """Brings one run's new quarantine entries to the index, while the run goes on.

    What it has not sent when the run ends goes with the run's own last summary.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        # The job's entries by `Place.id`, and the rest of its summary if that is still to be sent.
        self._entries: dict[str, QuarantineEntry] = {}
        self._unsent: Summary | None = None

    def note(self, state: JobState, events: Sequence[ev.MidRunEvent]) -> None:
        """Take note of new failures on the job's thread, at a cost that does not grow with them."""
        places = [each.place for each in events if isinstance(each, ev.Failure | ev.SecondTry)]
        if not places:
            return
        with self._lock:
            for failed in map(state.failures_at, places) if self._thread else state.parked:
                if failed.parked_at:
                    self._entries[failed.place.id] = entry_of(state, failed)
                else:
                    self._entries.pop(failed.place.id, None)
            self._unsent = summarize(state, with_entries=False)
        if not self._thread:
            self._thread = threading.Thread(target=self._keep_sending, daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._closed.set()

    def _keep_sending(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            began = time.thread_time()
            with self._lock:
                summary = self._unsent
                entries = [*self._entries.values()] if summary else []
            if summary:
                with suppress(Unavailable):
                    self._index.put(summary.model_copy(update={"entries": entries}))
                    with self._lock:
                        self._unsent = None if self._unsent is summary else self._unsent
            pause = max(_ENTRIES_EVERY, (time.thread_time() - began) / _SHARE_OF_TIME)


_METRICS_EVERY = 1.0


class RunMetrics:
    """One run's counters, in its pool process."""

    def __init__(self, cache: Cache, task: str) -> None:
        self._cache = cache
        self.tally = Tally(task)
        self._units = 0
        self._sent_at = time.monotonic()

    def claimed(self, state: JobState, interrupted_at: datetime | None) -> None:
        self._units = state.units_done
        if interrupted_at:
            waited = (datetime.now(UTC) - interrupted_at).total_seconds()
            self.tally.observe("resume", max(0, waited))

    def saved(self, state: JobState, seconds: float) -> None:
        stage = state.stages.get(state.stage or "")
        if not (stage and stage.sharded):  # whose units its shards have counted
            self.tally.add("units", max(0, state.units_done - self._units))
        self._units = state.units_done
        self.tally.observe("checkpoint", seconds)
        if time.monotonic() - self._sent_at > _METRICS_EVERY:
            self._sent_at = time.monotonic()
            threading.Thread(target=self._send, args=(self.tally.take(),), daemon=True).start()

    def close(self) -> None:
        if counts := self.tally.take():
            self._send(counts)

    def _send(self, counts: dict[str, float]) -> None:
        with suppress(Unavailable):
            add_counts(self._cache, counts)
