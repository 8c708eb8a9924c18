"""Keeping suspects apart, so that a worker's death points at one job."""

import fcntl
import time
from typing import IO

from lazaretto.model import rules
from lazaretto.model.rules import Isolation
from lazaretto.model.state import JobState
from lazaretto.worker.ipc.folder import WorkerFolder

# The locks that a run holds for as long as it is a suspect, and whether others may share each.
_LOCKS = {
    Isolation.SUSPECT: {"suspects": True},
    Isolation.APART: {"suspects": True, "apart": False},
    Isolation.ALONE: {"suspects": False, "alone": False},
}


class Admission:
    """A pool process's turn to run a job, while suspects may be running on its worker."""

    def __init__(self, folder: WorkerFolder, token: str, patience: float) -> None:
        """A job that must be alone waits up to `patience` seconds for other jobs to leave."""
        self._folder = folder
        self._token = token
        self._patience = patience
        self._locks: list[IO[bytes]] = []

    def admit(self, state: JobState) -> bool:
        self.release()
        isolation = rules.isolation(state)
        if isolation is Isolation.NONE:
            admitted = self._take("alone", shared=True)
            self.release()
            return admitted or state.ending is not None
        if not all(self._take(name, shared=shared) for name, shared in _LOCKS[isolation].items()):
            self.release()
            return False
        if isolation is Isolation.ALONE:
            self._let_others_leave()
        return True

    def _let_others_leave(self) -> None:
        """One that has only just started may be about to take the worker down."""
        deadline = time.monotonic() + self._patience
        while {*self._folder.tokens("runs")} - {self._token} and time.monotonic() < deadline:
            if self._folder.stopping:
                return
            time.sleep(0.05)

    def release(self) -> None:
        while self._locks:
            with self._locks.pop() as lock:
                # Closing is not enough if the job has forked.
                fcntl.flock(lock, fcntl.LOCK_UN)

    def _take(self, name: str, *, shared: bool) -> bool:
        if lock := self._folder.lock(name, shared=shared):
            self._locks.append(lock)
        return lock is not None
