"""Keeping suspects apart, so that a worker's death points at one job."""

import fcntl
from typing import IO

from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.worker.ipc.folder import WorkerFolder


class Admission:
    """A pool process's turn to run a job, while a suspect may be running on its worker."""

    def __init__(self, folder: WorkerFolder) -> None:
        self._folder = folder
        self._locks: list[IO[bytes]] = []

    def admit(self, state: JobState) -> bool:
        """One suspect at a time; and beside one that the next death would park, no newcomer."""
        if state.suspect:
            names = ["suspect", "last-chance"] if rules.on_last_chance(state) else ["suspect"]
            admitted = all(self._take(name) for name in names)
            if not admitted:
                self.release()
            return admitted
        admitted = self._take("last-chance", shared=True)
        self.release()
        return admitted or state.ending is not None

    def release(self) -> None:
        while self._locks:
            with self._locks.pop() as lock:
                # Closing is not enough if the job has forked.
                fcntl.flock(lock, fcntl.LOCK_UN)

    def _take(self, name: str, *, shared: bool = False) -> bool:
        if lock := self._folder.lock(name, shared=shared):
            self._locks.append(lock)
        return lock is not None
