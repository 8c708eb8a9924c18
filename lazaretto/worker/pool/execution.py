"""What a pool process does with a job's message: claim, run, record, deliver."""

import logging
import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from celery import Task

from lazaretto.dispatch.delivery import deliver, result_for_celery
from lazaretto.dispatch.dispatcher import create
from lazaretto.dispatch.headers import DISPATCH_HEADER
from lazaretto.dispatch.message import describe_request
from lazaretto.errors import NewerFormat, Unavailable, UsageError
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.operations.requests import carry_out_requests, take_action
from lazaretto.storage.backends.retrying import RetryingStore
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.inbox import Inbox
from lazaretto.storage.log.packing import Packer
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definition
from lazaretto.tasks.run.run import Run, Suspended
from lazaretto.tasks.services import Services
from lazaretto.values.arguments import ArgumentChanges
from lazaretto.values.comparing import difference
from lazaretto.worker.ipc.folder import Ticket
from lazaretto.worker.log_lines import about
from lazaretto.worker.pool.admission import Admission
from lazaretto.worker.pool.recorder import Recorder
from lazaretto.worker.pool.run_metrics import RunMetrics

REVOKE = ev.Action(action="cancel", who="Celery", why="the task was revoked")

logger = logging.getLogger("lazaretto")


class Execution:
    recorder_class = Recorder

    def __init__(
        self,
        task: Task,
        definition: Definition,
        services: Services,
        ticket: Ticket,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._args, self._kwargs = args, kwargs
        self._task, self._definition, self._ticket = task, definition, ticket
        self._services, self._dispatcher = services, services.dispatcher
        self._lease = services.settings.lease_seconds
        self._masker = Masker(definition.options.redact)
        self._recorder = self.recorder_class(ticket, definition.version, self._masker, self._lease)
        self._admission = Admission(self._recorder.shared)
        self._recorder.on_progress = self._past_a_unit
        store = RetryingStore(services.store, self._recorder.retrying)
        self._catalog, self._inbox = Catalog(store), Inbox(store)
        self._log = Log(store, ticket.job_id, ticket.worker, definition.version)
        # On the plain store: a wait for an outage there must not stop a unit's clock.
        self._log.packer = Packer(LogReader(services.store, ticket.job_id), in_background=True)
        self._metrics = RunMetrics(services.cache, ticket.task)
        self._first_run = False
        self.delivered = False
        self.refusal: UsageError | None = None
        self.result: Any = None

    @property
    def state(self) -> JobState:
        return self._log.state

    def perform(self) -> None:
        """Raises nothing of its own: Celery would take that for the end of the task."""
        with self._recorder.recording():
            try:
                if self._guarded(self._claim):
                    self._work()
                    self._admission.release()
                    self._guarded(self._hand_on)
                    self._metrics.close()
            except NewerFormat as error:
                logger.warning("Job %s is left for another worker. %s", self.state.id, error)
            except UsageError as error:  # a message by name whose arguments cannot be stored
                self.refusal = error
            except Suspended:
                return  # The ticket stays, so the monitor finishes what we could not.
            except Exception as error:
                logger.exception("Job %s met an internal error: %r", self.state.id, error)
                return
            finally:
                self._admission.release()
                self._recorder.close()
        if not self.state.held_by(self._ticket.token):
            self._recorder.shared.clear(self._ticket.token)

    def _past_a_unit(self) -> None:
        self._metrics.saved(self.state, self._log.write_seconds)
        if not self.state.suspect:
            self._admission.release()

    def _guarded(self, change: Callable[[], bool]) -> bool:
        def once() -> bool:
            with self._dispatcher.schedule.guard(self.state.id):
                return change()

        return self._recorder.retrying(once)

    def _claim(self) -> bool:
        log, ticket = self._log, self._ticket
        if not log.load().state.seq:
            create(
                self._catalog,
                describe_request(self._task, self._task.request),
                ticket.worker,
                log.version,
            )
            log.load()
        if ticket.revoked:
            take_action(log, REVOKE)
        if rules.claimable(self.state, ticket.dispatch):
            carry_out_requests(log, self._inbox)
        if rules.claimable(self.state, ticket.dispatch):
            if self._recorder.stopping() or not self._admission.admit(self.state):
                self._dispatcher.schedule.add(Due(f"turned-{ticket.token}", ticket.job_id), 1)
                self._dispatcher.schedule.forget_sent(ticket.job_id)
                return False
            if not self._services.leases.alive(ticket.lease):
                raise Unavailable("This worker has no lease yet.")
            self._first_run, interrupted_at = not self.state.started, self.state.interrupted_at
            if log.update(
                lambda s: self._claimed() if rules.claimable(s, ticket.dispatch) else None
            ):
                self._metrics.claimed(self.state, interrupted_at)
                logger.info("Claimed, with %d units done", self.state.units_done)
        self._dispatcher.sync(log)
        return self.state.held_by(ticket.token)

    def _claimed(self) -> ev.Claimed:
        ticket, backoff = self._ticket, self._services.settings.retry_backoff_seconds
        owner = ev.Owner(
            lease=ticket.lease, run=ticket.token, worker=ticket.worker, pid=os.getpid()
        )
        return self._definition.claim(owner, backoff)

    def _work(self) -> None:
        if not self.state.ending:
            self._run(self._call)
        if self.state.ending and self.state.held_by(self._ticket.token):
            self._run(self._deliver)
            self.delivered = self.state.phase == "finished"

    def _run(self, work: Callable[[Run], ev.Event]) -> None:
        backoff = self._services.settings.retry_backoff_seconds
        run = Run(self._log, self._definition.options, backoff, self._recorder, self._masker)
        run.attempt(lambda: work(run))
        if not isinstance(run.last_word, ev.Ended):
            self._recorder.close()
        run.conclude()
        if isinstance(word := run.last_word, ev.Failure):
            logger.warning(
                "Job %s failed at %s: %r",
                self.state.id,
                self._masker.text(str(word.place)),
                word.evidence.detail,
                extra=about(self.state.id, word.place),
            )

    def _call(self, run: Run) -> ev.Event:
        call, state = self._log.created().call, self.state
        if self._first_run and state.expires and datetime.now(UTC) > state.expires:
            return ev.Ended(outcome="cancelled", why="It expired before it could start.")
        if state.parent and self._catalog.has_ended(state.parent.id):
            return ev.Ended(
                outcome="cancelled", why=f"Its parent, job {state.parent.id}, has ended."
            )
        changes = self._argument_changes(call)
        turn = None if state.is_shard else self._definition.turn(state.task, call, changes)
        if turn and (holder := self._catalog.take_turn(turn, state.id)):
            why = f"it is exclusive, and job {holder} has not ended"
            if self._definition.options.on_conflict == "skip":
                return ev.Ended(outcome="cancelled", why=f"Skipped: {why}.")
            return ev.Waiting(wait=ev.Wait(why=why, job=holder))
        return self._definition.call(run, call, changes)

    def _argument_changes(self, call: ev.Call) -> ArgumentChanges:
        request = self._task.request
        # A message that we did not send may be another call under the same id.
        sent = call.kwargs if request.get(DISPATCH_HEADER) else request.kwargs or {}
        added = {name: value for name, value in self._kwargs.items() if name not in sent}
        added |= _changed(request.kwargs or {}, self._kwargs)
        removed = sent.keys() - self._kwargs.keys()
        received, now = (dict(enumerate(each or ())) for each in (request.args, self._args))
        replaced = _changed(received, now)
        if not replaced and len(received) == len(now):
            return ArgumentChanges(added, removed)
        beyond = {slot: now[slot] for slot in range(min(len(call.args), len(received)), len(now))}
        return ArgumentChanges(added, removed, len(now), replaced | beyond)

    def _deliver(self, run: Run) -> ev.Event:
        ending = self.state.ending
        assert ending
        if self.state.is_shard:  # Celery knows only of the parent
            return ev.Delivered()
        if ending.outcome == "succeeded":
            data = self._log.reader.values.read(ending.result, self.state.progressed)
            self.result = result_for_celery(self._task, self._definition.codec, data)
        deliver(self._task, self._log.created().call, ending, self.result, self._recorder.retrying)
        return ev.Delivered()

    def _hand_on(self) -> bool:
        if not self.state.ending:
            carry_out_requests(self._log, self._inbox)
        self._dispatcher.sync(self._log)
        return True


def _changed(before: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, Any]:
    return {
        slot: value
        for slot, value in now.items()
        if slot in before and value is not before[slot] and difference(before[slot], value)
    }
