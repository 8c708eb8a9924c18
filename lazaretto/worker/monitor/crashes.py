"""Finds out why a run ended without a final record, and records it."""

import logging
import random
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import NewerFormat
from lazaretto.evidence import stacks
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.quarantine.actions import carry_out_requests
from lazaretto.storage.backends.base import at_once
from lazaretto.tasks.definition import Definitions
from lazaretto.tasks.run.hooks import send_unit_failed
from lazaretto.worker.ipc.dumps import WorkerDumps, belongs_to
from lazaretto.worker.ipc.folder import Ticket, WorkerFolder
from lazaretto.worker.monitor.watchdog import Stop, Watch, Watchdog
from lazaretto.worker.reporting import about, report_from_outside

# How a deploy, or a grace period that ran out, ends a process.
DEPLOY_SIGNALS = (signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP, signal.SIGKILL)
_ENDED_FROM_OUTSIDE = {None, *(-each for each in DEPLOY_SIGNALS)}
_WAIT_FOR_STATUS = 2.0
# When a whole worker is signalled or killed, its pool process may be the first to go.
_WAIT_FOR_THE_REST = 0.3

logger = logging.getLogger("lazaretto")


class CrashRecorder:
    """Writes the record that a dead pool process could not, from what it left in its slot."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        folder: WorkerFolder,
        watchdog: Watchdog,
        backoff: float,
        redis_is_away: Callable[[], bool],
    ) -> None:
        self._dispatcher = dispatcher
        self._definitions = Definitions(dispatcher.app)
        self._folder = folder
        self._watchdog = watchdog
        self._backoff = backoff
        self._redis_is_away = redis_is_away
        # The runs whose verdict is in the log, and waits for Redis to be acted on.
        self._judged: set[str] = set()
        self._dumps = WorkerDumps(folder)
        self._worker_is_lost = False

    def leave_to_supervisors(self) -> None:
        """Charge no single run from here on, since the whole worker has died."""
        self._worker_is_lost = True

    def tick(self) -> None:
        watches = self._watchdog.watches
        ended = [token for token, watch in watches.items() if watch.died_at and not watch.is_judged]
        for token in {*self._folder.tokens("over"), *ended}:
            watch = watches.get(token)
            over = self._folder.read("over", token)
            if watch and watch.died_at and not watch.isolated and self._may_have_crashed():
                continue
            if watch and self._is_known_enough(watch, over):
                if watch.died_at:
                    watch.processes.end_descendants()
                self._record(watch.ticket, watch, over)
            elif watch or not over:
                continue
            elif token not in self._folder.tokens("runs"):
                self._record(over, None, over)
            elif not self._folder.read("held", token):
                self._folder.clear(token)

    def _may_have_crashed(self) -> bool:
        """Return whether the end of the main process is a matter for `record_crash_of_worker`."""
        return not self._folder.stopping or self._dumps.crash() is not None

    def record_crash_of_worker(self) -> None:
        """Charge the death of a main process that ran jobs to the one that its last stack shows."""
        if not (crash := self._dumps.crash()):
            return
        number, thread = crash
        watches = [each for each in self._watchdog.watches.values() if not each.slot.header.closed]
        at_fault = [w for w in watches if belongs_to(thread, w.ticket.token, w.slot.header.thread)]
        if not at_fault:
            name = stacks.signal_name(number)
            logger.error("The worker was killed by %s, outside any job.\n%s", name, thread)
            return
        culprit = at_fault[0]
        culprit.slot.stack_path.write_text(thread, encoding="utf-8")
        for watch in sorted(watches, key=lambda each: each is not culprit):
            watch.tick()
            if watch is not culprit:
                watch.stopped = Stop(f"job {culprit.ticket.job_id} has crashed its worker")
            with suppress(NewerFormat):
                self._append_verdict(watch.ticket, watch, -number)
            watch.is_judged = True
            self._folder.clear(watch.ticket.token)

    def _is_known_enough(self, watch: Watch, over: Ticket | None) -> bool:
        if not watch.died_at:
            return bool(over and over.started and watch.slot.header.closed and not over.exit_code)
        waited = time.monotonic() - watch.died_at
        code = _exit_code(watch, over)
        if watch.stopped or code not in _ENDED_FROM_OUTSIDE:
            return True
        return waited > (_WAIT_FOR_STATUS if code is None else _WAIT_FOR_THE_REST)

    def _record(self, ticket: Ticket, watch: Watch | None, over: Ticket | None) -> None:
        if self._worker_is_lost:
            return
        is_held = (watch and watch.is_open) or self._folder.read("held", ticket.token)
        if is_held and self._redis_is_away():  # Waiting for it would hold up the other verdicts.
            if ticket.token not in self._judged:
                with suppress(NewerFormat):
                    self._append_verdict(ticket, watch, _exit_code(watch, over), hand_on=False)
                self._judged.add(ticket.token)
            return
        if is_held:
            with suppress(NewerFormat):
                self._append_verdict(ticket, watch, _exit_code(watch, over))
        self._judged.discard(ticket.token)
        if watch:
            watch.is_judged = True
        self._folder.clear(ticket.token)

    def _append_verdict(
        self, ticket: Ticket, watch: Watch | None, code: int | None, *, hand_on: bool = True
    ) -> None:
        dispatcher = self._dispatcher
        ran = watch is not None or code is not None

        def decide(state: JobState) -> ev.Event | None:
            if state.held_by(ticket.token) or (ran and rules.claimable(state, ticket.dispatch)):
                return self._verdict(state, ticket, watch, code)
            return None

        store = dispatcher.catalog.store
        inbox = dispatcher.catalog.inbox
        load = partial(self._definitions.load_log, store, ticket.job_id, ticket.worker)
        log, requests = at_once(store, load, partial(inbox.requests, ticket.job_id))
        event = log.update(decide)
        if isinstance(event, ev.Failure):
            report_from_outside(log, event, self._folder)
            send_unit_failed(log, event)
        elif isinstance(event, ev.Requeued):
            fields = about(ticket.job_id, event.split)
            why = Masker().text(event.why)
            logger.info(
                "Job %s will resume, with no attempt used: %r", ticket.job_id, why, extra=fields
            )
        if log.state.seq and hand_on:
            with dispatcher.schedule.guard(ticket.job_id):
                is_unclaimed = rules.claimable(log.state, ticket.dispatch)
                if is_unclaimed and ticket.started and not ran:  # It may well fail here again.
                    dispatcher.sent.note_refusal(ticket.job_id)
                elif is_unclaimed:
                    dispatcher.sent.forget(ticket.job_id)
                carry_out_requests(log, inbox, requests)
                dispatcher.sync(log)

    def _verdict(
        self, state: JobState, ticket: Ticket, watch: Watch | None, code: int | None
    ) -> ev.Event:
        if watch and watch.stopped and not watch.stopped.cause:
            return rules.cut_short(state, watch.stopped.why)
        cause, facts = _cause(watch, code)
        policy = state.policy
        if definition := self._definitions.get(ticket.task):
            facts["version"] = definition.version
            policy = definition.options.policy(self._backoff)
        left_in_slot: dict[str, Any] = {}
        if watch:
            facts |= _measurements(watch)
            slot = watch.slot
            left_in_slot = {
                "position": slot.position()[1],
                "step": slot.step(),
                "counters": slot.counters.tolist(),
            }
        death = rules.Death(
            cause=cause,
            evidence=ev.Evidence(worker=ticket.worker, **facts),
            at_shutdown=self._folder.stopping and code in _ENDED_FROM_OUTSIDE,
            **left_in_slot,
        )
        return rules.process_died(state, death, policy, random.random())


def _exit_code(watch: Watch | None, over: Ticket | None) -> int | None:
    if over and over.exit_code is not None:
        return over.exit_code
    return watch.exit_code if watch else None


def _cause(watch: Watch | None, code: int | None) -> tuple[ev.Cause, dict[str, Any]]:
    if watch and watch.stopped and watch.stopped.cause:
        return watch.stopped.cause, {"detail": watch.stopped.why}
    if watch and not watch.died_at:
        detail = "Lazaretto had an internal error. The worker's output has the traceback."
        return "exception", {"detail": detail}
    if code is None:
        return "exit", {"detail": "Its process ended, and its exit code could not be read."}
    return cause_of_exit(code, is_oom=bool(watch and watch.oom_kills.have_gone_up()))


def cause_of_exit(code: int, *, is_oom: bool) -> tuple[ev.Cause, dict[str, Any]]:
    """Return why a process has ended with this code, in which a signal is negative, as evidence.

    `is_oom` says that the kernel has just killed some process for lack of memory.
    """
    if code >= 0:
        return "exit", {"detail": f"Its process exited with code {code}.", "exit_code": code}
    name = stacks.signal_name(-code)
    if -code == signal.SIGKILL and is_oom:
        detail = "The kernel killed its process (SIGKILL) because memory ran out."
        return "out_of_memory", {"detail": detail, "signal": name}
    detail = f"Its process was killed by {name} ({signal.strsignal(-code)})."
    return "signal", {"detail": detail, "signal": name}


def _measurements(watch: Watch) -> dict[str, Any]:
    dump = b""
    with suppress(FileNotFoundError):
        dump = watch.slot.stack_path.read_bytes()
    stack = stacks.of_dump(dump.decode(errors="replace"))
    return {
        "stack": Masker().text(stack.text, 10_000),
        "frames": stack.frames,
        "seconds": round(max(0, (watch.died_at or time.monotonic()) - watch.slot.header.since), 3),
        "peak_memory": watch.slot.peak or watch.slot.header.peak or None,
        "logs": watch.slot.lines(),
    }
