"""Taking a job, writing to its log while this process runs it, and giving it up."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lazaretto.errors import CorruptLog
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.storage.log.writer import Log

# What ends a run: an event, damage that parks the job, or None if the job is no longer ours.
FinalRecord = ev.Event | CorruptLog | None
WENT_BACK = "the store has gone back in time"


class Suspended(BaseException):
    """Stops the job function. Not an `Exception`, so that the job cannot catch it by accident."""


def claim(log: Log, claimed: ev.Claimed, dispatch: int | None = None) -> bool:
    """Take the job. Given a message's `dispatch`, only if the job is queued for that message."""

    def if_claimable(state: JobState) -> ev.Claimed | None:
        return claimed if dispatch is None or rules.claimable(state, dispatch) else None

    return log.update(if_claimable) is not None


class OwnedLog:
    """The log of a job that this process runs. A run makes all its writes through it.

    Attributes:
        log: the log itself, for reading.
        suspended: whether the run has been told to stop.
        final_record: what it is to write when it has.
    """

    def __init__(self, log: Log) -> None:
        self.log = log
        self.suspended = False
        self.final_record: FinalRecord = None
        # After a loss of records, another run's claim can have the same number.
        self._claim = log.state.since, log.state.owner
        # Units write their saves and inner steps from their own threads.
        self._writing = threading.RLock()

    @property
    def is_ours(self) -> bool:
        return self._is_named and not self.log.lost_up_to

    @property
    def _is_named(self) -> bool:
        state = self.log.state
        return state.phase == "running" and (state.since, state.owner) == self._claim

    def append(self, event: ev.Event) -> None:
        """Add to the log, or stop the job function if this process no longer runs the job."""
        if self.suspended or not self._append_if_ours(event):
            self.suspend(None)

    def suspend(self, final_record: FinalRecord) -> NoReturn:
        """Stop the job function. Of several calls, the first one's record counts."""
        if not self.suspended:
            self.suspended = True
            self.final_record = final_record
        raise Suspended

    @contextmanager
    def still_writing(self) -> Iterator[None]:
        """Let a run that has been told to stop add records before its final one."""
        self.suspended = False
        try:
            yield
        finally:
            self.suspended = True

    def unwind_if_suspended(self) -> None:
        """For a job whose code has swallowed `Suspended`."""
        if self.suspended:
            raise Suspended

    def give_up(self) -> bool:
        """Write the final record. False if there is none, or the job is no longer ours.

        This is done only once the job function has stopped, so that its `finally` blocks never
        overlap the next run.
        """
        log = self.log
        final = self.final_record
        writes = log.own_writes
        # A store that cannot check each write may have a gap that nothing has shown yet.
        may_have_gap = isinstance(final, CorruptLog) or not (
            writes.are_few or isinstance(final, ev.Delivered)
        )
        if final is not None and self.is_ours and may_have_gap and not writes.mend():
            log.go_back()
        if isinstance(final, CorruptLog):
            if not (writes.has_mended or log.lost_up_to):
                log.park_damaged(final)
                return True
            final = rules.cut_short(log.state, WENT_BACK)
        if final is not None and self._append_if_ours(final):
            return True
        # Units that must not repeat may be among those that the log has lost, so a person decides.
        if log.lost_up_to and self._is_named:
            lost = f"is missing, as are all up to {log.lost_up_to}: {WENT_BACK}"
            log.park_damaged(CorruptLog(log.state.seq + 1, lost))
        return False

    def _append_if_ours(self, event: ev.Event) -> bool:
        with self._writing:
            while self.is_ours:
                if self.log.append(event):
                    return True
                self.log.catch_up()
        return False
