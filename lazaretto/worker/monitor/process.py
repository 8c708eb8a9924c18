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
from celery import _state, platforms

from lazaretto.errors import Unavailable
from lazaretto.storage.cache.leases import Lease
from lazaretto.tasks.services import Services
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.control import Liaison
from lazaretto.worker.monitor.crashes import CrashRecorder
from lazaretto.worker.monitor.watchdog import Watchdog
from lazaretto.worker.periodic import repeat
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.supervisor import Supervisor

_TICK = 0.05
_LAST_WORDS = 5.0

logger = logging.getLogger("lazaretto")


def run_monitor(services: Services, shared: WorkerFolder, lease: Lease, main_pid: int) -> None:
    _leave_parent_behind(services)
    main, held = psutil.Process(main_pid), dict[str, str]()

    def current() -> Lease:
        nonlocal held
        held = {token: held.get(token) or _job_of(shared, token) for token in shared.tokens("held")}
        jobs = sorted(set(held.values()) - {""})
        return lease.model_copy(update={"held": jobs, "stopping": shared.stopping})

    def beat() -> None:
        # A lease speaks for the worker, and one that is frozen can start and reap nothing.
        with suppress(psutil.Error):
            if main.status() != psutil.STATUS_STOPPED:
                heartbeat.beat()

    heartbeat = Heartbeat(services.leases, services.settings.lease_seconds, current)
    watchdog = Watchdog(shared)
    crashes, liaison = (
        CrashRecorder(services, shared, watchdog),
        Liaison(services, shared, watchdog),
    )
    repeat(beat, _TICK)
    repeat(watchdog.tick, _TICK)
    repeat(crashes.tick, _TICK)
    repeat(liaison.report_progress, 0.25)
    repeat(liaison.pass_on_requests, 0.25)
    repeat(liaison.cancel_the_revoked, 0.25)
    repeat(liaison.stop_the_fenced, 2)
    repeat(shared.keep_fresh, 3600)
    Supervisor(services, heartbeat, lease.worker).start()

    while os.getppid() == main_pid and not (shared.path / "closed").exists():
        time.sleep(_TICK)
    # Unless the worker was shutting down, its end is a matter for supervisors, as a lost one.
    crashes.main_lost = not shared.stopping
    goodbye = threading.Thread(
        target=_close, args=(shared, watchdog, crashes, heartbeat), daemon=True
    )
    goodbye.start()
    goodbye.join(_LAST_WORDS)
    shared.remove()


def _close(
    shared: WorkerFolder, watchdog: Watchdog, crashes: CrashRecorder, heartbeat: Heartbeat
) -> None:
    time.sleep(2 * _TICK)
    for watch in watchdog.watches.values():
        if watch.isolated:
            watch.family.look_for_descendants()
            watch.family.signal(signal.SIGKILL)
            watch.family.end_descendants()
    deadline = time.monotonic() + _LAST_WORDS / 2
    while not crashes.main_lost and time.monotonic() < deadline:
        if not shared.tokens("runs") and not shared.tokens("over"):
            break
        time.sleep(_TICK)
    with suppress(Unavailable):
        heartbeat.end()


def _job_of(shared: WorkerFolder, token: str) -> str:
    ticket = shared.read("held", token)
    return ticket.job_id if ticket else ""


def _leave_parent_behind(services: Services) -> None:
    # A signal to the whole group is a deploy. We stay, to record that nobody was to blame.
    for number in (signal.SIGTERM, signal.SIGQUIT, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    billiard.current_process().name = multiprocessing.current_process().name = "Monitor"
    platforms.set_process_title("lazaretto monitor")
    assert services.app
    # Forgotten and not closed: the sockets are still the main process's.
    _inherited.extend([*kombu.pools.connections.values(), *kombu.pools.producers.values()])
    kombu.pools.connections.clear()
    kombu.pools.producers.clear()
    services.app._after_fork()
    never_await_results()


def never_await_results() -> None:
    """Or every message that we send would subscribe us to its result."""
    _state._set_task_join_will_block(True)


_inherited: list[object] = []
