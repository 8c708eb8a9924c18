"""Starting a worker's monitor process, and starting it again when it dies."""

import logging
import os
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from lazaretto.celery_internals.worker import pool_spawns
from lazaretto.errors import ConfigError
from lazaretto.storage.cache.leases import Lease
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.fresh import AppLocation, FreshMonitor, changed_settings
from lazaretto.worker.monitor.process import leave_parent_behind, run_monitor
from lazaretto.worker.wiring import Wiring

# One that has lived this long is started again at once. After shorter lives the wait doubles,
# up to a lease: until then the worker holds messages, and can start none.
_STEADY_SECONDS = 10
_FIRST_WAIT = 0.1

logger = logging.getLogger("lazaretto")


class MonitorKeeper:
    """In the main process.

    A fork is quick, shares the app's memory and keeps what the app has set up. But on macOS it
    is never safe, and nor is it once jobs run on this process's threads or greenlets.
    """

    def __init__(self, worker: Any, wiring: Wiring, folder: WorkerFolder, lease: Lease) -> None:
        self._worker = worker
        self._wiring = wiring
        self._folder = folder
        self._lease = lease
        self._may_fork = sys.platform == "linux" and not pool_spawns(worker)
        self._location: AppLocation | None = None
        if not self._may_fork or lease.pool != "prefork":
            self._location = AppLocation.of(worker.app)
        self._forked = 0
        self._fresh: subprocess.Popen[bytes] | None = None
        self._started_at = 0.0
        self._wait = 0.0
        self._restart_at: float | None = None

    def start(self) -> None:
        """Before the pool, while there are no connections or jobs for a fork to inherit."""
        if not self._location and self._lease.pool in ("gevent", "eventlet"):
            raise ConfigError(
                f"On the {self._lease.pool} pool, Lazaretto's monitor must be able to import the "
                "Celery app. Assign the app to a variable at the top level of a module."
            )
        self._launch(fork=self._may_fork)

    def _launch(self, *, fork: bool) -> None:
        self._started_at = time.monotonic()
        if fork or not self._location:
            self._fork()
            return
        self._fresh = FreshMonitor(
            self._location,
            changed_settings(self._worker.app),
            self._wiring.settings,
            str(self._folder.path),
            self._lease,
            os.getpid(),
            self._worker.loglevel,
            self._worker.logfile,
        ).start()

    def _fork(self) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream:
                stream.flush()
        main_pid = os.getpid()
        self._forked = os.fork()
        if self._forked == 0:
            try:
                leave_parent_behind(self._worker.app)
                run_monitor(self._wiring, self._folder, self._lease, main_pid)
            except BaseException:
                logger.exception("Lazaretto's monitor process has failed")
            finally:
                os._exit(0)

    def tick(self) -> None:
        now = time.monotonic()
        if self._has_just_died():
            was_steady = now - self._started_at > _STEADY_SECONDS
            wait = 0 if was_steady else self._wait
            self._wait = min(2 * wait or _FIRST_WAIT, self._wiring.settings.lease_seconds)
            self._restart_at = now + wait
            logger.error("Lazaretto's monitor process died, and will be restarted in %g s", wait)
        if self._restart_at is not None and now >= self._restart_at:
            self._restart_at = None
            try:
                self._launch(fork=self._may_fork and self._lease.pool == "prefork")
            except OSError as error:  # no memory, or too many processes
                logger.error("Lazaretto's monitor process cannot be started: %s", error)
                self._restart_at = now + _STEADY_SECONDS

    def _has_just_died(self) -> bool:
        if self._fresh:
            has_died = self._fresh.poll() is not None
        else:
            has_died = bool(self._forked) and _has_exited(self._forked)
        if has_died:
            self._fresh = None
            self._forked = 0
        return has_died

    def wait_for_end(self) -> None:
        """Once it has been told to end. It is not started again."""
        self._restart_at = None
        if self._fresh:
            self._fresh.wait()
        elif self._forked:
            with suppress(ChildProcessError):
                os.waitpid(self._forked, 0)
        self._fresh = None
        self._forked = 0


def _has_exited(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] != 0
    except ChildProcessError:
        return True
