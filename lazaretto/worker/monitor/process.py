"""Runs the monitor: one process beside each worker, for its lease, watchdog and supervisor.

Threads in the main process would be simpler, but the pool forks from there at the very moment that
they are busy with a crash, and a new pool process could inherit a lock that is held.
"""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from functools import partial

import billiard
import kombu.pools
from celery import Celery, platforms

from lazaretto.celery_internals.tasks import forget_producers, never_await_results
from lazaretto.errors import Unavailable
from lazaretto.evidence.processes import limiting_group
from lazaretto.storage.backends.base import Patience
from lazaretto.storage.cache.workers import Lease
from lazaretto.worker import reporting
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.crashes import CrashRecorder
from lazaretto.worker.monitor.own_lease import OwnLease, WithoutStore
from lazaretto.worker.monitor.plain_tasks import PlainTasks
from lazaretto.worker.monitor.progress import ProgressReporter
from lazaretto.worker.monitor.stopping import BellListener, FencedRuns, RunControl, StoreRequests
from lazaretto.worker.monitor.watchdog import MemoryGuard, Watchdog
from lazaretto.worker.periodic import repeat, stop_repeating
from lazaretto.worker.supervisor.heartbeat import Heartbeat, StoreContact
from lazaretto.worker.supervisor.supervisor import Supervisor
from lazaretto.worker.wiring import Wiring

_TICK = 0.05
_SECONDS_TO_CLOSE = 5.0
_SECONDS_TO_FLUSH = 2.0


def run_monitor(wiring: Wiring, folder: WorkerFolder, lease: Lease, main_pid: int) -> None:
    """Be the monitor, for the whole life of its process."""
    dispatcher = wiring.dispatcher
    settings = wiring.settings
    billiard.current_process().name = multiprocessing.current_process().name = "Monitor"
    platforms.set_process_title("lazaretto monitor")
    never_await_results()
    Patience.as_a_worker()
    reporting.announce_tools(folder)
    activity = WorkInHand(folder)
    busy = activity.busy
    watchdog = Watchdog(folder)
    contact = StoreContact(dispatcher.catalog.store, dispatcher.lease_seconds)
    own_lease = OwnLease(dispatcher, folder, lease, watchdog, contact, main_pid)
    heartbeat = own_lease.heartbeat
    bell = BellListener(dispatcher, watchdog)
    backoff = settings.retry_backoff_seconds
    crashes = CrashRecorder(dispatcher, folder, watchdog, backoff, bell.redis_is_away)
    control = RunControl(dispatcher, folder, watchdog)
    without_store = WithoutStore(dispatcher, folder, watchdog, contact, lease.worker)
    repeat(partial(own_lease.keep, activity.changing), 0.1)
    repeat(partial(watchdog.watch, _TICK, activity.changing), 0, busy)
    repeat(crashes.tick, _TICK, watchdog.has_endings)
    repeat(ProgressReporter(dispatcher, watchdog).report, 0.25, busy)
    repeat(control.pass_on_requests, 0.25, busy)
    repeat(bell.listen, 0.5, busy)
    repeat(StoreRequests(dispatcher, watchdog, bell, lease.worker).look, 0.5, busy)
    repeat(control.cancel_the_revoked, 0.25, busy)
    repeat(control.give_back_the_unknown, 0.25, busy)
    repeat(FencedRuns(dispatcher.catalog, watchdog, heartbeat, contact).stop_them, 0.5, busy)
    repeat(without_store.store_received, 0.25, busy)
    repeat(without_store.offer_to_others, 0.5, busy)
    repeat(own_lease.show_life, min(0.25, dispatcher.lease_seconds / 20), busy)
    repeat(without_store.look, 0.25, busy)
    repeat(folder.keep_fresh, 3600)
    if lease.pool != "prefork":
        repeat(own_lease.overdue.report, 0.25, busy)
    elif settings.memory_guard and (group := limiting_group()):
        repeat(MemoryGuard(group, settings.memory_guard, watchdog, main_pid).check, 0, busy)
    tasks = None
    if settings.quarantine_tasks:
        tasks = PlainTasks(dispatcher, folder, lease, heartbeat, contact)
        tasks.start(busy)
    Supervisor(dispatcher, settings, heartbeat, lease.worker, folder, contact).start(
        activity.changing
    )

    while os.getppid() == main_pid and not (busy.is_set() and folder.is_closed):
        activity.look(has_runs=bool(watchdog.watches))
        time.sleep(2 * _TICK)
    busy.set()
    # Unless the worker was shutting down, its end is a matter for supervisors, as a lost one.
    lost = not folder.stopping
    if lost:
        crashes.leave_to_supervisors()
    parts = folder, watchdog, crashes, tasks, heartbeat, lost
    goodbye = threading.Thread(target=_close, args=parts, daemon=True)
    goodbye.start()
    goodbye.join(_SECONDS_TO_CLOSE)
    if tasks:
        tasks.finish()
    reporting.flush(_SECONDS_TO_FLUSH)
    stop_repeating()
    folder.remove()


def _close(
    folder: WorkerFolder,
    watchdog: Watchdog,
    crashes: CrashRecorder,
    tasks: PlainTasks | None,
    heartbeat: Heartbeat,
    lost: bool,
) -> None:
    time.sleep(2 * _TICK)
    for watch in watchdog.watches.values():
        if watch.isolated:
            watch.processes.look_for_descendants()
            watch.processes.signal(signal.SIGKILL)
            watch.processes.end_descendants()
    if tasks:
        tasks.record_last_runs()
    with suppress(Unavailable):
        crashes.record_crash_of_worker()
    deadline = time.monotonic() + _SECONDS_TO_CLOSE / 2
    while not lost and time.monotonic() < deadline:
        if not folder.tokens("runs") and not folder.tokens("over"):
            break
        time.sleep(_TICK)
    with suppress(Unavailable):
        heartbeat.end()


def ignore_deploys() -> None:
    """Outlive a signal to the whole group, to record that a deploy was nobody's fault."""
    for number in (signal.SIGTERM, signal.SIGQUIT, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)


def leave_parent_behind(app: Celery) -> None:
    """Drop the signal handlers and connections that a forked monitor has inherited."""
    ignore_deploys()
    # Forgotten and not closed: the sockets are still the main process's.
    _inherited.extend([*kombu.pools.connections.values(), *kombu.pools.producers.values()])
    kombu.pools.connections.clear()
    kombu.pools.producers.clear()
    forget_producers(app)


_inherited: list[object] = []

_LINGER_SECONDS = 2.0


class WorkInHand:
    """Knows whether the worker has anything in hand, so that the monitor can sleep while not.

    The monitor's main thread looks at the folder, and its other threads wait on the events.

    Attributes:
        changing: set while messages or runs come and go, and a little longer.
        busy: set also while there are any.
    """

    def __init__(self, folder: WorkerFolder) -> None:
        self.changing = threading.Event()
        self.busy = threading.Event()
        self._folder = folder
        self._changed_at: int | None = None
        self._still_since = 0.0

    def look(self, *, has_runs: bool) -> None:
        now = time.monotonic()
        if (changed_at := self._folder.changed_at()) != self._changed_at:
            self._changed_at = changed_at
            self._still_since = now
            self.changing.set()
            self.busy.set()
        elif now - self._still_since > _LINGER_SECONDS and self.busy.is_set():
            self.changing.clear()
            if not (has_runs or self._folder.has_work()):
                self.busy.clear()
