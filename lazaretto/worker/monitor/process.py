"""The monitor: one process beside each worker, for its lease, its watchdog and its supervisor.

Threads in the main process would be simpler, but the pool forks from there at the very moment
that they are busy with a crash, and a new pool process could inherit a lock that is held.
"""

import logging
import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress

import billiard
import kombu.pools
import psutil
from celery import Celery, _state, platforms

from lazaretto.errors import Unavailable
from lazaretto.storage.cache.leases import Lease
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.control import RunControl
from lazaretto.worker.monitor.crashes import CrashRecorder
from lazaretto.worker.monitor.progress import ProgressReporter
from lazaretto.worker.monitor.watchdog import Watchdog
from lazaretto.worker.periodic import repeat
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.supervisor import Supervisor
from lazaretto.worker.wiring import Wiring

_TICK = 0.05
_SECONDS_TO_CLOSE = 5.0

logger = logging.getLogger("lazaretto")


def run_monitor(wiring: Wiring, folder: WorkerFolder, lease: Lease, main_pid: int) -> None:
    """The whole life of the process, which has just been forked from the main one."""
    dispatcher = wiring.dispatcher
    _leave_parent_behind(dispatcher.app)
    main = psutil.Process(main_pid)
    held = dict[str, str]()

    def current() -> Lease:
        nonlocal held
        held = {token: held.get(token) or _job_of(folder, token) for token in folder.tokens("held")}
        jobs = sorted(set(held.values()) - {""})
        return lease.model_copy(update={"held": jobs, "stopping": folder.stopping})

    def beat() -> None:
        # A lease speaks for the worker, and one that is frozen can start and reap nothing.
        with suppress(psutil.Error):
            if main.status() != psutil.STATUS_STOPPED:
                heartbeat.beat()

    heartbeat = Heartbeat(dispatcher.leases, dispatcher.lease_seconds, current)
    watchdog = Watchdog(folder)
    crashes = CrashRecorder(dispatcher, folder, watchdog, wiring.settings.retry_backoff_seconds)
    control = RunControl(dispatcher, folder, watchdog)
    repeat(beat, _TICK)
    repeat(watchdog.tick, _TICK)
    repeat(crashes.tick, _TICK)
    repeat(ProgressReporter(dispatcher, watchdog).report, 0.25)
    repeat(control.pass_on_requests, 0.25)
    repeat(control.cancel_the_revoked, 0.25)
    repeat(control.stop_the_fenced, 2)
    repeat(folder.keep_fresh, 3600)
    Supervisor(dispatcher, wiring.settings, heartbeat, lease.worker).start()

    while os.getppid() == main_pid and not (folder.path / "closed").exists():
        time.sleep(_TICK)
    # Unless the worker was shutting down, its end is a matter for supervisors, as a lost one.
    lost = not folder.stopping
    if lost:
        crashes.leave_to_supervisors()
    goodbye = threading.Thread(target=_close, args=(folder, watchdog, heartbeat, lost), daemon=True)
    goodbye.start()
    goodbye.join(_SECONDS_TO_CLOSE)
    folder.remove()


def _close(folder: WorkerFolder, watchdog: Watchdog, heartbeat: Heartbeat, lost: bool) -> None:
    time.sleep(2 * _TICK)
    for watch in watchdog.watches.values():
        if watch.isolated:
            watch.processes.look_for_descendants()
            watch.processes.signal(signal.SIGKILL)
            watch.processes.end_descendants()
    deadline = time.monotonic() + _SECONDS_TO_CLOSE / 2
    while not lost and time.monotonic() < deadline:
        if not folder.tokens("runs") and not folder.tokens("over"):
            break
        time.sleep(_TICK)
    with suppress(Unavailable):
        heartbeat.end()


def _job_of(folder: WorkerFolder, token: str) -> str:
    ticket = folder.read("held", token)
    return ticket.job_id if ticket else ""


def _leave_parent_behind(app: Celery) -> None:
    # A signal to the whole group is a deploy. We stay, to record that nobody was to blame.
    for number in (signal.SIGTERM, signal.SIGQUIT, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    billiard.current_process().name = multiprocessing.current_process().name = "Monitor"
    platforms.set_process_title("lazaretto monitor")
    # Forgotten and not closed: the sockets are still the main process's.
    _inherited.extend([*kombu.pools.connections.values(), *kombu.pools.producers.values()])
    kombu.pools.connections.clear()
    kombu.pools.producers.clear()
    app._after_fork()
    never_await_results()


def never_await_results() -> None:
    """Or every message that we send would subscribe us to its result."""
    _state._set_task_join_will_block(True)


_inherited: list[object] = []
