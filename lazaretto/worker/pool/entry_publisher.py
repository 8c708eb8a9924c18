"""Bringing failures that are recorded in place to the index, while their run goes on."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from lazaretto.errors import Unavailable
from lazaretto.model import events as ev
from lazaretto.model.state import JobState
from lazaretto.model.summary import QuarantineEntry, Summary, entry_of, summarize
from lazaretto.storage.cache.index import Index

_EVERY = 0.5
# A summary holds all the job's entries, so the more there are, the less often it is sent.
_SHARE_OF_TIME = 0.05


class EntryPublisher:
    """For one run, in its pool process. It sends from a thread, so that no unit waits for Redis.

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

    def note(self, state: JobState, events: Sequence[ev.InPlace]) -> None:
        """On the job's thread, at a cost that does not grow with the job's entries."""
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
            pause = max(_EVERY, (time.thread_time() - began) / _SHARE_OF_TIME)
