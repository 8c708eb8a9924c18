"""Finding out why a run ended without a last word, and recording it."""

import logging
import random
import signal
import time
from contextlib import suppress
from typing import Any

from lazaretto.errors import NewerFormat
from lazaretto.evidence import stacks
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.operations.requests import carry_out_requests
from lazaretto.tasks.run.hooks import REACHED, RUNNING, Position
from lazaretto.tasks.services import Services
from lazaretto.worker.ipc.folder import Ticket, WorkerFolder
from lazaretto.worker.log_lines import about
from lazaretto.worker.monitor.watchdog import Watch, Watchdog

# How a deploy, or a grace period that ran out, ends a process.
_ENDED_FROM_OUTSIDE = {-signal.SIGTERM, -signal.SIGQUIT, -signal.SIGHUP, -signal.SIGKILL, None}
_WAIT_FOR_STATUS = 2.0
# When a whole worker is signalled or killed, its pool process may be the first to go.
_WAIT_FOR_THE_REST = 0.3

logger = logging.getLogger("lazaretto")


class CrashRecorder:
    def __init__(self, services: Services, shared: WorkerFolder, watchdog: Watchdog) -> None:
        self._services, self._shared, self._watchdog = services, shared, watchdog
        self.main_lost = False

    def tick(self) -> None:
        watches = self._watchdog.watches
        for token in {*self._shared.tokens("over"), *watches}:
            watch, over = watches.get(token), self._shared.read("over", token)
            if watch and self._ripe(watch, over):
                if watch.died_at:
                    watch.family.end_descendants()
                self._hold(watch.ticket, watch, over)
            elif over and token not in self._shared.tokens("runs"):
                self._hold(over, None, over)
            elif over and not watch and not self._shared.read("held", token):
                self._shared.clear(token)

    def _ripe(self, watch: Watch, over: Ticket | None) -> bool:
        if not watch.died_at:
            return bool(over and over.started and watch.slot.header.closed and not over.exit_code)
        waited, code = time.monotonic() - watch.died_at, _exit_code(watch, over)
        if watch.stopped or code not in _ENDED_FROM_OUTSIDE:
            return True
        return waited > (_WAIT_FOR_STATUS if code is None else _WAIT_FOR_THE_REST)

    def _hold(self, ticket: Ticket, watch: Watch | None, over: Ticket | None) -> None:
        services, code = self._services, _exit_code(watch, over)
        ran = watch is not None or code is not None

        def decide(state: JobState) -> ev.Event | None:
            if state.held_by(ticket.token) or (ran and rules.claimable(state, ticket.dispatch)):
                return self._verdict(state, ticket, watch, code)
            return None

        if self.main_lost:
            return
        if not self._shared.read("held", ticket.token):
            self._shared.clear(ticket.token)
            return
        with suppress(NewerFormat):
            log = services.log(ticket.job_id, ticket.worker)
            if isinstance(event := log.update(decide), ev.Failure):
                detail = event.evidence.detail
                logger.warning(
                    "Job %s crashed at %s: %s",
                    ticket.job_id,
                    Masker().text(str(event.place)),
                    detail,
                    extra=about(ticket.job_id, event.place),
                )
            elif isinstance(event, ev.Requeued):
                why, fields = Masker().text(event.why), about(ticket.job_id, event.split)
                logger.info("Job %s goes on uncharged: %r", ticket.job_id, why, extra=fields)
            if log.state.seq:
                with services.dispatcher.schedule.guard(ticket.job_id):
                    if rules.claimable(log.state, ticket.dispatch):
                        services.dispatcher.schedule.forget_sent(ticket.job_id)
                    carry_out_requests(log, services.inbox)
                    services.dispatcher.sync(log)
        self._shared.clear(ticket.token)

    def _verdict(
        self, state: JobState, ticket: Ticket, watch: Watch | None, code: int | None
    ) -> ev.Event:
        stop = watch.stopped if watch else None
        if stop and not stop.cause:
            return rules.release(state, stop.why)
        cause, facts = _cause(watch, code)
        # A process manager may well stop the whole worker because of a kill for memory.
        deploy = (
            self._shared.stopping
            and code in _ENDED_FROM_OUTSIDE
            and cause in ("signal", "exit", "exception")
        )
        if deploy and rules.shutdowns_are_free(state):
            return ev.Requeued(why=f"worker {ticket.worker} was ended while it shut down")
        place, policy, strayed = rules.outside_units(state), state.policy, False
        if definition := self._services.definition(ticket.task):
            facts["version"] = definition.version
            policy = definition.options.policy(self._services.settings.retry_backoff_seconds)
        if watch:
            facts |= _measurements(watch)
            position = watch.slot.position()[1]
            if position and position.shared:
                return rules.unclear(state, _suspects(watch, position), facts["detail"].rstrip("."))
            # It may have died after the unit's checkpoint, before it could say so.
            if position and position.seq >= state.progressed:
                place, policy, facts["input"] = position.place, position.policy, position.input
                strayed = position.strayed
        evidence = ev.Evidence(worker=ticket.worker, **facts)
        return rules.charge(state, place, cause, evidence, policy, random.random(), strayed=strayed)


def _suspects(watch: Watch, position: Position) -> ev.Place:
    if not position.counting:
        return position.place
    first, last = watch.slot.counters[RUNNING], watch.slot.counters[REACHED]
    return position.place.model_copy(update={"unit": first or last, "last": max(first, last)})


def _exit_code(watch: Watch | None, over: Ticket | None) -> int | None:
    if over and over.exit_code is not None:
        return over.exit_code
    return watch.exit_code if watch else None


def _cause(watch: Watch | None, code: int | None) -> tuple[ev.Cause, dict[str, Any]]:
    if watch and watch.stopped and watch.stopped.cause:
        return watch.stopped.cause, {"detail": watch.stopped.why}
    if watch and not watch.died_at:
        return "exception", {"detail": "Lazaretto met an error of its own: see the log lines."}
    if code is None:
        return "exit", {"detail": "Its process ended, and the status could not be read."}
    if code >= 0:
        return "exit", {"detail": f"Its process exited with code {code}.", "exit_code": code}
    name = stacks.signal_name(-code)
    if -code == signal.SIGKILL and watch and watch.killed_for_memory:
        detail = "The kernel killed its process (SIGKILL) for want of memory."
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
