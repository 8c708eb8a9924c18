"""Knowing whether the worker has anything in hand, so that the monitor can sleep while not."""

import threading
import time

from lazaretto.worker.ipc.folder import WorkerFolder

_LINGER_SECONDS = 2.0


class Activity:
    """The monitor's main thread looks at the folder, and its other threads wait on the events.

    Attributes:
        changing: set while messages or runs come and go, and a little longer.
        busy: set also while there are any.
    """

    def __init__(self, folder: WorkerFolder) -> None:
        self.changing = threading.Event()
        self.busy = threading.Event()
        self._folder = folder
        self._changed_at: int | None = None
        self._still_since = 0.0

    def look(self, *, has_runs: bool) -> None:
        now = time.monotonic()
        if (changed_at := self._folder.changed_at()) != self._changed_at:
            self._changed_at = changed_at
            self._still_since = now
            self.changing.set()
            self.busy.set()
        elif now - self._still_since > _LINGER_SECONDS and self.busy.is_set():
            self.changing.clear()
            if not (has_runs or self._folder.has_work()):
                self.busy.clear()
