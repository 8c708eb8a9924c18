"""Looking at the jobs whose time has come."""

from collections.abc import Callable

from lazaretto.dispatch.dispatcher import Dispatcher

_BATCH = 10


class DueJobs:
    """The part of a supervisor that works through the schedule."""

    def __init__(self, dispatcher: Dispatcher, examine: Callable[[str, str], bool]) -> None:
        self._schedule = dispatcher.schedule
        self._examine = examine

    def see_to(self) -> None:
        while batch := self._schedule.take(_BATCH):
            for due in batch:
                if self._examine(due.job_id, due.tag):
                    self._schedule.done(due)
