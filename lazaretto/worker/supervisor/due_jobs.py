"""Looking at the jobs whose time has come."""

from collections.abc import Callable

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.families import READ_CHILDREN
from lazaretto.dispatch.pacing import CHECK_WINDOW
from lazaretto.storage.cache.schedule import Due

_BATCH = 10


class DueJobs:
    """The part of a supervisor that works through the schedule."""

    def __init__(self, dispatcher: Dispatcher, examine: Callable[[str, str], bool]) -> None:
        self._schedule = dispatcher.schedule
        self._families = dispatcher.families
        self._pacing = dispatcher.pacing
        self._examine = examine

    def see_to(self) -> None:
        while batch := self._schedule.take(_BATCH):
            for due in batch:
                if due.tag == READ_CHILDREN:
                    self._families.read_children(due.job_id)
                    self._repeat_while(self._families.has_unread, due, 0)
                elif due.tag == CHECK_WINDOW:
                    seconds = self._pacing.check_window(due.lane)
                    self._repeat_while(self._pacing.has_unsent, due, seconds)
                elif self._examine(due.job_id, due.tag):
                    self._schedule.done(due)

    def _repeat_while(self, has_work: Callable[[str], bool], due: Due, seconds: float) -> None:
        if not has_work(due.lane):
            self._schedule.done(due)
        # Asked again, since whoever has added work just now found `due` still in the schedule.
        if has_work(due.lane):
            self._schedule.add(due, seconds, replace=True)
