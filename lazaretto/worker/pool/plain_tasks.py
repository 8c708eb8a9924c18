"""Does the little that must be done for a watched plain task in the process that runs it."""

import faulthandler
import logging
import os
from contextlib import suppress
from typing import IO, Any

from billiard.common import TERM_SIGNAL
from celery import signals

from lazaretto.celery_internals.tasks import connect_first
from lazaretto.errors import Unavailable
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.task_runs import NotedRun, NotedRuns
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.ipc.task_files import NOTE, dump_of

logger = logging.getLogger("lazaretto")


class BeforeTasks:
    """Has a pool process write its stack when it dies, and notes a run that may be a repeat.

    The main process makes it before the pool forks.
    """

    def __init__(self, folder: WorkerFolder, cache: Cache) -> None:
        self._folder = folder
        self._runs = NotedRuns(cache)
        self._main_pid = os.getpid()
        self._dump: IO[bytes] | None = None
        self._is_ready = False
        connect_first(signals.task_prerun, self._before)
        signals.worker_process_shutdown.connect(self._tidy_up, weak=False)

    def _before(self, task: Any, **kwargs: Any) -> None:
        if hasattr(task, "_definition"):  # A job has stacks written to a file of its own.
            self._is_ready = False
            return
        if not self._is_ready:
            self._is_ready = True
            with suppress(OSError):
                self._dump_stacks()
        # Here and not on its arrival, since a message that only waits for a slot harms nobody.
        if note := (task.request.properties or {}).get(NOTE):
            try:
                self._runs.put(NotedRun.model_validate_json(note))
            except Unavailable as error:
                logger.warning("This run of task %r is not counted. %s", task.request.id, error)

    def _dump_stacks(self) -> None:
        if os.getpid() == self._main_pid:  # See `WorkerDumps`.
            return
        self._dump = self._dump or dump_of(self._folder, os.getpid()).open("wb")
        faulthandler.enable(self._dump)
        # The pool sends this at a hard time limit. Its own handler for it is called afterwards.
        faulthandler.unregister(TERM_SIGNAL)
        faulthandler.register(TERM_SIGNAL, self._dump, chain=True)

    def _tidy_up(self, **kwargs: Any) -> None:
        path = dump_of(self._folder, os.getpid())
        with suppress(OSError):
            if not path.stat().st_size:
                path.unlink()
