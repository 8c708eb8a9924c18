"""Stopping one unit before the kernel kills the whole container for lack of memory."""

import time
from contextlib import suppress

import psutil

from lazaretto.formatting.text import size
from lazaretto.worker.ipc.cgroups import MemoryGroup
from lazaretto.worker.monitor.watchdog import Stop, Watchdog

# As fast as a few processes can fill memory. The less is left, the more often we look.
_BYTES_A_SECOND = 4 * 2**30
_SHORTEST_PAUSE = 0.005
_LONGEST_PAUSE = 0.1


class MemoryGuard:
    """For the setting `memory_guard`, on a thread of the monitor."""

    def __init__(self, group: MemoryGroup, share: float, watchdog: Watchdog, main_pid: int) -> None:
        self._group = group
        self._share = share
        self._watchdog = watchdog
        self._main = psutil.Process(main_pid)

    def check(self) -> None:
        """Returns when it is time to look again."""
        pause = _LONGEST_PAUSE
        if limit := self._group.limit():
            used = self._group.in_use()
            left = limit * self._share - used
            if left <= 0:
                self._stop_largest(used, limit)
            pause = min(pause, max(_SHORTEST_PAUSE, left / _BYTES_A_SECOND))
        time.sleep(pause)

    def _stop_largest(self, used: int, limit: int) -> None:
        watches = self._watchdog.watches.values()
        # The memory of one that was stopped comes back only when it has died.
        if any(watch.stopped and not watch.died_at for watch in watches):
            return
        sizes = {watch: watch.processes.memory() for watch in self._watchdog.running()}
        if not sizes:
            time.sleep(_LONGEST_PAUSE / 2)
            return
        largest = max(sizes, key=sizes.__getitem__)
        # A plain task is at fault, then, and to stop a unit would only have that parked.
        if self._largest_child() > 2 * sizes[largest]:
            time.sleep(_LONGEST_PAUSE / 2)
            return
        why = (
            f"It was the largest unit, at {size(sizes[largest])}, and was stopped when its "
            f"container had used {size(used)} of {size(limit)}."
        )
        largest.stop_at_once(Stop(why, "out_of_memory"))

    def _largest_child(self) -> int:
        largest = 0
        for child in self._main.children():
            with suppress(psutil.Error):
                largest = max(largest, child.memory_info().rss)
        return largest
