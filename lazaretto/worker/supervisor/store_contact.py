"""Knowing whether this process reaches the store."""

import math
import threading
import time

from lazaretto.storage.backends.base import Store

_KEY = "settings/probe"
_LEASES_BETWEEN_LOOKS = 6
_SECONDS_BETWEEN_TRIES = 0.25


class StoreContact:
    """Tries the store when something casts doubt on it, and seldom otherwise.

    `check` is repeated on a thread of its own. Any thread may call the rest.
    """

    def __init__(self, store: Store, lease_seconds: float) -> None:
        self._store = store
        self._lease = lease_seconds
        self._doubted = threading.Event()
        self._unanswered_since: float | None = None
        self._back_at = -math.inf

    def doubt(self) -> None:
        self._doubted.set()

    def check(self) -> None:
        """Returns when it has made one try."""
        if self._unanswered_since is None:
            self._doubted.wait(_LEASES_BETWEEN_LOOKS * self._lease)
        else:
            time.sleep(_SECONDS_BETWEEN_TRIES)
        self._unanswered_since = self._unanswered_since or time.monotonic()
        try:
            # A write costs twelve times as much, but a store that can only be read is lost too.
            if self._doubted.is_set():
                self._store.create(_KEY, b"")
            else:
                self._store.get(_KEY)
        except Exception:
            self._back_at = math.inf
            raise
        if self.is_lost():
            self._back_at = time.monotonic()
        self._unanswered_since = None
        time.sleep(self._lease / 10)
        self._doubted.clear()

    def is_lost(self) -> bool:
        """Whether the last try has failed, or hangs."""
        since = self._unanswered_since
        hangs = since is not None and time.monotonic() - since > self._lease / 2
        return hangs or self._back_at == math.inf

    def steady(self) -> bool:
        """Whether others have had the time to write, if the store was down for them too."""
        return not self.is_lost() and time.monotonic() - self._back_at > self._lease / 2
