"""The warden: one process beside each worker, for its lease, its watchdog and its supervisor.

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
from lazaretto.storage.leases import Lease
from lazaretto.tasks.services import Services
from lazaretto.worker.chores import repeat
from lazaretto.worker.desk import Desk
from lazaretto.worker.heartbeat import Heartbeat
from lazaretto.worker.inquest import Coroner
from lazaretto.worker.liaison import Liaison
from lazaretto.worker.supervisor import Supervisor
from lazaretto.worker.watchdog import Watchdog

_TICK = 0.05
_LAST_WORDS = 5.0

logger = logging.getLogger("lazaretto")


def run_warden(services: Services, desk: Desk, lease: Lease, main_pid: int) -> None:
    _leave_parent_behind(services)
    main, held = psutil.Process(main_pid), dict[str, str]()

    def current() -> Lease:
        nonlocal held
        held = {token: held.get(token) or _job_of(desk, token) for token in desk.tokens("held")}
        jobs = sorted(set(held.values()) - {""})
        return lease.model_copy(update={"held": jobs, "stopping": desk.stopping})

    def beat() -> None:
        # A lease speaks for the worker, and one that is frozen can start and reap nothing.
        with suppress(psutil.Error):
            if main.status() != psutil.STATUS_STOPPED:
                heartbeat.beat()

    heartbeat = Heartbeat(services.leases, services.settings.lease_seconds, current)
    watchdog = Watchdog(desk)
    coroner, liaison = Coroner(services, desk, watchdog), Liaison(services, desk, watchdog)
    repeat(beat, _TICK)
    repeat(watchdog.tick, _TICK)
    repeat(coroner.tick, _TICK)
    repeat(liaison.report_progress, 0.25)
    repeat(liaison.pass_on_requests, 0.25)
    repeat(liaison.cancel_the_revoked, 0.25)
    repeat(liaison.stop_the_fenced, 2)
    repeat(desk.keep_fresh, 3600)
    Supervisor(services, heartbeat, lease.worker).start()

    while os.getppid() == main_pid and not (desk.path / "closed").exists():
        time.sleep(_TICK)
    # Unless the worker was shutting down, its end is a matter for supervisors, as a lost one.
    coroner.main_lost = not desk.stopping
    goodbye = threading.Thread(
        target=_close, args=(desk, watchdog, coroner, heartbeat), daemon=True
    )
    goodbye.start()
    goodbye.join(_LAST_WORDS)
    desk.remove()


def _close(desk: Desk, watchdog: Watchdog, coroner: Coroner, heartbeat: Heartbeat) -> None:
    time.sleep(2 * _TICK)
    for watch in watchdog.watches.values():
        if watch.isolated:
            watch.family.look_for_descendants()
            watch.family.signal(signal.SIGKILL)
            watch.family.end_descendants()
    deadline = time.monotonic() + _LAST_WORDS / 2
    while not coroner.main_lost and time.monotonic() < deadline:
        if not desk.tokens("runs") and not desk.tokens("over"):
            break
        time.sleep(_TICK)
    with suppress(Unavailable):
        heartbeat.end()


def _job_of(desk: Desk, token: str) -> str:
    ticket = desk.read("held", token)
    return ticket.job_id if ticket else ""


def _leave_parent_behind(services: Services) -> None:
    # A signal to the whole group is a deploy. We stay, to record that nobody was to blame.
    for number in (signal.SIGTERM, signal.SIGQUIT, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    billiard.current_process().name = multiprocessing.current_process().name = "Warden"
    platforms.set_process_title("lazaretto warden")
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
