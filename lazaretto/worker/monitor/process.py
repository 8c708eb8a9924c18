"""The monitor: one process beside each worker, for its lease, its watchdog and its supervisor.

Threads in the main process would be simpler, but the pool forks from there at the very moment
that they are busy with a crash, and a new pool process could inherit a lock that is held.
"""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress

import billiard
import kombu.pools
import psutil
from celery import Celery, platforms

from lazaretto.celery_internals.tasks import forget_producers, never_await_results
from lazaretto.errors import Unavailable
from lazaretto.storage.cache.fleet import WorkerStatus
from lazaretto.storage.cache.leases import Lease
from lazaretto.worker import reporting
from lazaretto.worker.ipc.cgroups import limiting_group
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.control import RunControl
from lazaretto.worker.monitor.crashes import CrashRecorder
from lazaretto.worker.monitor.memory_guard import MemoryGuard
from lazaretto.worker.monitor.overdue import OverdueUnits
from lazaretto.worker.monitor.progress import ProgressReporter
from lazaretto.worker.monitor.store_requests import BellListener, StoreRequests
from lazaretto.worker.monitor.watchdog import Watchdog
from lazaretto.worker.periodic import repeat, stop_repeating
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.supervisor import Supervisor
from lazaretto.worker.wiring import Wiring

_TICK = 0.05
_SECONDS_TO_CLOSE = 5.0
_SECONDS_TO_FLUSH = 2.0


def run_monitor(wiring: Wiring, folder: WorkerFolder, lease: Lease, main_pid: int) -> None:
    """The whole life of the process."""
    dispatcher = wiring.dispatcher
    settings = wiring.settings
    billiard.current_process().name = multiprocessing.current_process().name = "Monitor"
    platforms.set_process_title("lazaretto monitor")
    never_await_results()
    reporting.announce_tools(folder)
    main = psutil.Process(main_pid)
    held = dict[str, str]()

    def current() -> Lease:
        nonlocal held
        held = {token: held.get(token) or _job_of(folder, token) for token in folder.tokens("held")}
        jobs = sorted(set(held.values()) - {""})
        return lease.model_copy(update={"held": jobs, "stopping": folder.stopping})

    def status() -> WorkerStatus:
        offered = WorkerStatus.model_validate_json(folder.read_offer())
        return offered.model_copy(update={"overdue": overdue.by_job()})

    def beat() -> None:
        # A lease speaks for the worker, and one that is frozen can start and reap nothing.
        with suppress(psutil.Error):
            if main.status() != psutil.STATUS_STOPPED:
                heartbeat.beat()

    heartbeat = Heartbeat(dispatcher, current, status)
    watchdog = Watchdog(folder)
    bell = BellListener(dispatcher, watchdog)
    backoff = settings.retry_backoff_seconds
    crashes = CrashRecorder(dispatcher, folder, watchdog, backoff, bell.redis_is_away)
    control = RunControl(dispatcher, folder, watchdog)
    overdue = OverdueUnits(dispatcher.catalog, folder, watchdog)
    repeat(beat, _TICK)
    repeat(watchdog.tick, _TICK)
    repeat(crashes.tick, _TICK)
    repeat(ProgressReporter(dispatcher, watchdog).report, 0.25)
    repeat(control.pass_on_requests, 0.25)
    repeat(bell.listen, 0.25)
    repeat(StoreRequests(dispatcher, watchdog, bell, lease.worker).look, 0.5)
    repeat(control.cancel_the_revoked, 0.25)
    repeat(control.give_back_the_unknown, 0.25)
    repeat(control.stop_the_fenced, 2)
    repeat(folder.keep_fresh, 3600)
    if lease.pool != "prefork":
        repeat(overdue.report, 0.25)
    elif settings.memory_guard and (group := limiting_group()):
        repeat(MemoryGuard(group, settings.memory_guard, watchdog, main_pid).check, 0)
    Supervisor(dispatcher, settings, heartbeat, lease.worker, folder).start()

    while os.getppid() == main_pid and not (folder.path / "closed").exists():
        time.sleep(_TICK)
    # Unless the worker was shutting down, its end is a matter for supervisors, as a lost one.
    lost = not folder.stopping
    if lost:
        crashes.leave_to_supervisors()
    parts = folder, watchdog, crashes, heartbeat, lost
    goodbye = threading.Thread(target=_close, args=parts, daemon=True)
    goodbye.start()
    goodbye.join(_SECONDS_TO_CLOSE)
    reporting.flush(_SECONDS_TO_FLUSH)
    stop_repeating()
    folder.remove()


def _close(
    folder: WorkerFolder,
    watchdog: Watchdog,
    crashes: CrashRecorder,
    heartbeat: Heartbeat,
    lost: bool,
) -> None:
    time.sleep(2 * _TICK)
    for watch in watchdog.watches.values():
        if watch.isolated:
            watch.processes.look_for_descendants()
            watch.processes.signal(signal.SIGKILL)
            watch.processes.end_descendants()
    with suppress(Unavailable):
        crashes.record_crash_of_worker()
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


def ignore_deploys() -> None:
    """A signal to the whole group is a deploy. We stay, to record that nobody was to blame."""
    for number in (signal.SIGTERM, signal.SIGQUIT, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)


def leave_parent_behind(app: Celery) -> None:
    """In a monitor that has just been forked."""
    ignore_deploys()
    # Forgotten and not closed: the sockets are still the main process's.
    _inherited.extend([*kombu.pools.connections.values(), *kombu.pools.producers.values()])
    kombu.pools.connections.clear()
    kombu.pools.producers.clear()
    forget_producers(app)


_inherited: list[object] = []
