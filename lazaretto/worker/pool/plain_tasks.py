"""Does the little that must be done for watched plain tasks in the process that runs them.

None of it is on the path of a healthy task, but for the first in each pool process.
"""

import faulthandler
import logging
import os
from contextlib import suppress
from functools import cache
from typing import IO, Any

from billiard.common import TERM_SIGNAL
from celery import signals

from lazaretto.celery_internals.tasks import connect_first
from lazaretto.errors import Unavailable
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.task_runs import NotedRun, NotedRuns
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.ipc.task_files import dump_of

logger = logging.getLogger("lazaretto")

# This worker's folder, its notes and its main process, if it watches plain tasks.
_worker: tuple[WorkerFolder, NotedRuns, int] | None = None


def watch_from_pool(folder: WorkerFolder, redis: Cache) -> None:
    """Call this in the main process, before the pool forks."""
    global _worker
    _worker = folder, NotedRuns(redis), os.getpid()
    signals.worker_process_shutdown.connect(_remove_empty_dump, weak=False)
    dump_stacks_from_next_task()


def dump_stacks_from_next_task() -> None:
    """Have a pool process write its stack when it dies. A job undoes that, for a file of its own.

    It cannot be done as the process starts, since the pool sets its signal handlers after that.
    """
    if _worker:
        signals.task_prerun.disconnect(_dump_stacks)
        connect_first(signals.task_prerun, _dump_stacks)


def _dump_stacks(**kwargs: Any) -> None:
    signals.task_prerun.disconnect(_dump_stacks)
    if _worker and os.getpid() != _worker[2]:  # The main process has `WorkerDumps`.
        with suppress(OSError):
            faulthandler.enable(dump := _open_dump(_worker[0], os.getpid()))
            # The pool sends this at a hard time limit. Its own handler for it is called afterwards.
            faulthandler.unregister(TERM_SIGNAL)
            faulthandler.register(TERM_SIGNAL, dump, chain=True)


@cache
def _open_dump(folder: WorkerFolder, pid: int) -> IO[bytes]:
    return dump_of(folder, pid).open("wb")


def _remove_empty_dump(**kwargs: Any) -> None:
    with suppress(OSError):
        if _worker and not (path := dump_of(_worker[0], os.getpid())).stat().st_size:
            path.unlink()


def note_start(note: str) -> None:
    """Put a `NotedRun` in Redis, just before its task starts.

    It is not done as the message arrives, since one that only waits for a slot harms nobody.
    """
    try:
        if _worker:
            _worker[1].put(NotedRun.model_validate_json(note))
    except Unavailable as error:
        logger.warning("A run of a task that was delivered again is not counted. %s", error)


class Noting:
    """Travels in a request, and has the pool process that unpickles it call `note_start`.

    A receiver of `task_prerun` could do the same, and would slow every other task down.
    """

    def __init__(self, note: str) -> None:
        self._note = note

    def __reduce__(self) -> tuple[Any, ...]:
        return note_start, (self._note,)
