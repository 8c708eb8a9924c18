"""Does a pool process's work on a job's message: claim, run, record, deliver.

Jobs that are suspected of killing a worker are kept apart, so that its next death points at one.
"""

import fcntl
import logging
import os
import time
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from celery import Task
from celery.app.task import Context

from lazaretto import shared_clock
from lazaretto.dispatch.delivery import Delivery, Postponed, result_for_celery
from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.message import DISPATCH_HEADER, NEEDS_LOG_HEADER, describe_request
from lazaretto.errors import NewerFormat, Unavailable, UsageError
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.events import Call
from lazaretto.model.rules import Isolation
from lazaretto.model.state import JobState
from lazaretto.quarantine.actions import REVOKE, carry_out_requests, take_action
from lazaretto.storage.backends.base import Patience, at_once, is_in_doubt
from lazaretto.storage.backends.wrappers import RetryingStore
from lazaretto.storage.cache.schedule import Due, Guard
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.inbox import InboxItem
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.writer import Log, Packer
from lazaretto.tasks.definition import Definition
from lazaretto.tasks.run.ownership import Suspended
from lazaretto.tasks.run.run import Run
from lazaretto.values.arguments import ArgumentChanges
from lazaretto.values.comparing import difference
from lazaretto.worker.ipc.dumps import call_marked
from lazaretto.worker.ipc.folder import Ticket, WorkerFolder
from lazaretto.worker.pool.publishing import RunMetrics
from lazaretto.worker.pool.recorder import Recorder

logger = logging.getLogger("lazaretto")

# A delivery that an outage holds up for one lease frees its slot for so many.
_LEASES_BETWEEN_DELIVERIES = 3


class Execution:
    """Handles one message in a pool process, and outwaits outages of the store and of Redis.

    Attributes:
        delivered: whether this process has handed the job's ending to Celery.
        result: the job's result for Celery, if it has.
        refusal: why a message that was sent by name could not be stored.
    """

    # A drill's worker puts a subclass here.
    recorder_class = Recorder

    def __init__(
        self,
        task: Task,
        dispatcher: Dispatcher,
        backoff: float,
        ticket: Ticket,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        Patience.as_a_worker()  # A pool process that was spawned has not inherited that.
        definition: Definition = task._definition
        self.delivered = False
        self.result: Any = None
        self.refusal: UsageError | None = None
        self._task = task
        self._definition = definition
        self._dispatcher = dispatcher
        self._backoff = backoff
        self._ticket = ticket
        self._args = args
        self._kwargs = kwargs
        self._first_run = False
        # Whether nothing had happened to the job before this run.
        self._is_untouched = False
        self._masker = Masker(definition.options.redact)
        self._recorder = self.recorder_class(
            ticket, definition.version, self._masker, dispatcher, self._past_a_unit
        )
        self._admission = Admission(self._recorder.folder, ticket.token, dispatcher.lease_seconds)
        self._metrics = RunMetrics(dispatcher.cache, ticket.task)
        store = dispatcher.catalog.store
        self._catalog = Catalog(RetryingStore(store, self._recorder.retrying))
        self._log = Log(self._catalog.store, ticket.job_id, ticket.worker, definition.version)
        # On the plain store: a wait for an outage there must not stop a unit's clock.
        self._log.packer = Packer(LogReader(store, ticket.job_id), in_background=True)

    @property
    def state(self) -> JobState:
        return self._log.state

    def perform(self) -> None:
        """Claim, run and deliver the job. It never raises, or Celery would end the task."""
        with self._recorder.recording():
            try:
                if self._guarded(self._claim):
                    call_marked(self._ticket.token, 0, self._work)
                    self._admission.release()
                    if not self._recorder.retrying(self._finish_first_run):
                        self._guarded(self._hand_on)
                    self._metrics.close()
            except NewerFormat as error:
                logger.warning("Job %s is left for another worker. %s", self.state.id, error)
            except UsageError as error:  # a message by name whose arguments cannot be stored
                self.refusal = error
            except Suspended:
                return  # The ticket stays, so the monitor finishes what we could not.
            except Exception as error:
                logger.exception(
                    "Lazaretto had an internal error in job %s: %r", self.state.id, error
                )
                return
            finally:
                self._admission.release()
                self._recorder.close()
            if not self.state.held_by(self._ticket.token):
                self._recorder.finish()

    def _past_a_unit(self) -> None:
        self._metrics.saved(self.state, self._log.write_seconds)
        if not self.state.suspect:
            self._admission.release()

    def _guarded(self, change: Callable[[Guard], bool]) -> bool:
        def once() -> bool:
            with self._dispatcher.schedule.guard(self.state.id, self._ticket.lease) as guard:
                return change(guard)

        return self._recorder.retrying(once)

    def _load(self) -> list[InboxItem]:
        """Read the log, and return the requests that wait for the job."""
        requests = partial(self._catalog.inbox.requests, self._ticket.job_id)
        if self._ticket.dispatch > 1:
            found: list[InboxItem] = at_once(self._catalog.store, self._log.load, requests)[1]
            return found
        # An operator writes to the log of a job that has never run. Only other jobs leave requests.
        # After an outage, the log may have this run's own claim.
        state = self._log.load(is_new=not self.state.seq).state
        return requests() if state.seq != 1 or state.parent or state.redo else []

    def _claim(self, guard: Guard) -> bool:
        log = self._log
        ticket = self._ticket
        inbox = self._catalog.inbox
        began = time.monotonic()
        requests = self._load()
        if not self.state.seq and self._task.request.get(NEEDS_LOG_HEADER):
            logger.warning("The store no longer has job %s, so it is not run.", ticket.job_id)
        elif not self.state.seq:
            self._catalog.create(
                describe_request(self._task, self._task.request),
                ticket.worker,
                log.version,
            )
            log.load()
        elif not ticket.stored:
            # Its first record may have been written without its markers. Nobody adds those once it
            # is claimed, and without them it could not be found after a loss of Redis.
            self._catalog.update_markers(self.state)
        if ticket.revoked and self.state.seq:
            take_action(log, REVOKE)
        if rules.claimable(self.state, ticket.dispatch):
            carry_out_requests(log, inbox, requests)
        if rules.claimable(self.state, ticket.dispatch):
            if self._recorder.stopping() or not self._admission.admit(self.state):
                self._dispatcher.schedule.add(Due(f"turned-{ticket.token}", ticket.job_id), 1)
                self._dispatcher.sent.forget(ticket.job_id)
                return False
            is_known_alive = guard.lease_is_alive and not is_in_doubt(began)
            if not (is_known_alive or self._dispatcher.leases.alive(ticket.lease)):
                raise Unavailable("This worker has no lease yet.")
            self._recorder.is_alone = rules.isolation(self.state) is rules.Isolation.ALONE
            self._first_run = not self.state.started
            interrupted_at = self.state.interrupted_at
            owner = ev.Owner(
                lease=ticket.lease, run=ticket.token, worker=ticket.worker, pid=os.getpid()
            )
            if self._definition.claim(log, owner, self._backoff, ticket.dispatch):
                self._is_untouched = self.state.seq == 2
                self._metrics.claimed(self.state, interrupted_at)
                logger.info("Started. Units done so far: %d", self.state.units_done)
                # If the job is taken from us meanwhile, the run's end puts all this right.
                self._catalog.update_markers(self.state)
                self._dispatcher.announce(log, guard=guard)
                return True
        self._dispatcher.sync(log)
        return self.state.held_by(ticket.token)

    def _work(self) -> None:
        if not self.state.ending:
            self._run(self._call)
        if self.state.must_catch_up and self.state.held_by(self._ticket.token):
            self._run(self._call)
        if self.state.ending and self.state.held_by(self._ticket.token):
            self._run(self._deliver)
            self.delivered = self.state.phase == "finished"

    def _run(self, work: Callable[[Run], ev.Event]) -> None:
        self._definition.run(self._log, self._recorder, self._backoff, self._masker, work)

    def _call(self, run: Run) -> ev.Event:
        call = self._log.created().call
        state = self.state
        changes = argument_changes(call, self._task.request, self._args, self._kwargs)
        if run.only_catches_up:
            return self._definition.call(run, call, changes)
        parent_ended = state.parent is not None and self._catalog.has_ended(state.parent.id)
        if ended := rules.no_longer_wanted(
            state, shared_clock.now(), first_run=self._first_run, parent_ended=parent_ended
        ):
            return ended
        turn = (
            None if state.is_shard else self._definition.exclusive_name(state.task, call, changes)
        )
        if turn and (holder := self._catalog.turns.take(turn, state.id)):
            return rules.turn_is_taken(holder, skip=self._definition.options.on_conflict == "skip")
        return self._definition.call(run, call, changes)

    def _deliver(self, run: Run) -> ev.Event:
        ending = self.state.ending
        assert ending
        if self.state.is_shard:  # Celery knows only of the parent
            return ev.Delivered()
        if ending.outcome == "succeeded":
            data = self._log.reader.values.read(ending.result, self.state.progressed)
            codec = self._definition.codec.in_format(self.state.begun_in)
            self.result = result_for_celery(self._task, codec, data)
        lease = self._dispatcher.lease_seconds
        should_give_way = partial(self._should_give_way, after=time.monotonic() + lease)
        delivery = Delivery(
            self._task, self._log, self._recorder.retrying, should_give_way, self._is_replaced
        )
        try:
            delivery.deliver(ending, self.result)
        except Postponed as outage:
            why = self._masker.text(f"its outcome cannot be delivered to Celery yet. {outage}")
            return ev.Waiting(wait=ev.Wait(why=why, seconds=_LEASES_BETWEEN_DELIVERIES * lease))
        return ev.Delivered()

    def _is_replaced(self) -> bool:
        return bool(self._log.catch_up()) and not self.state.held_by(self._ticket.token)

    def _should_give_way(self, after: float) -> bool:
        """Return whether to leave a delivery that is held up to a later run.

        Without our own Redis no job starts, so this one may as well keep the slot.
        """
        if self._is_replaced():
            return True  # A worker that has Redis delivers it.
        if time.monotonic() < after:
            return False
        try:
            self._dispatcher.schedule.add(Due("delivery", self.state.id), 0)
        except Unavailable:
            return False
        return True

    def _finish_first_run(self) -> bool:
        """Hand on a job that has had no other run, in one request to Redis if that will do."""
        is_first = self._is_untouched and self.delivered
        self._is_untouched = False  # After an outage, everything is looked at.
        return is_first and self._dispatcher.finish_first_run(self._log, self._metrics.tally.take)

    def _hand_on(self, guard: Guard) -> bool:
        if self.state.seq and not self.state.ending:
            carry_out_requests(self._log, self._catalog.inbox)
        self._dispatcher.sync(self._log)
        return True


# The locks that a run holds for as long as it is a suspect, and whether others may share each.
_LOCKS = {
    Isolation.SUSPECT: {"suspects": True},
    Isolation.APART: {"suspects": True, "apart": False},
    Isolation.ALONE: {"suspects": False, "alone": False},
}


class Admission:
    """Lets a pool process run a job, or not, by the suspects that are running on its worker."""

    def __init__(self, folder: WorkerFolder, token: str, patience: float) -> None:
        """Take no lock yet.

        A job that must be alone waits up to `patience` seconds for others to leave.
        """
        self._folder = folder
        self._token = token
        self._patience = patience
        self._locks: list[IO[bytes]] = []

    def admit(self, state: JobState) -> bool:
        self.release()
        isolation = rules.isolation(state)
        if isolation is Isolation.NONE:
            admitted = self._take("alone", shared=True)
            self.release()
            return admitted or state.ending is not None
        if not all(self._take(name, shared=shared) for name, shared in _LOCKS[isolation].items()):
            self.release()
            return False
        if isolation is Isolation.ALONE:
            self._let_others_leave()
        return True

    def _let_others_leave(self) -> None:
        """Wait for the other runs to end.

        One that has only just started may be about to take the worker down.
        """
        deadline = time.monotonic() + self._patience
        while {*self._folder.tokens("runs")} - {self._token} and time.monotonic() < deadline:
            if self._folder.stopping:
                return
            time.sleep(0.05)

    def release(self) -> None:
        while self._locks:
            with self._locks.pop() as lock:
                # Closing is not enough if the job has forked.
                fcntl.flock(lock, fcntl.LOCK_UN)

    def _take(self, name: str, *, shared: bool) -> bool:
        if lock := self._folder.lock(name, shared=shared):
            self._locks.append(lock)
        return lock is not None


def argument_changes(
    call: Call, request: Context, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ArgumentChanges:
    """Return what a task's base class did to the arguments, between the message and the call.

    `call` is as stored, `request` as received, and the arguments as they have reached us.
    """
    # A message that we did not send may be another call under the same id.
    sent = call.kwargs if request.get(DISPATCH_HEADER) else request.kwargs or {}
    added = {name: value for name, value in kwargs.items() if name not in sent}
    added |= _changed(request.kwargs or {}, kwargs)
    removed = sent.keys() - kwargs.keys()
    received, now = (dict(enumerate(each or ())) for each in (request.args, args))
    replaced = _changed(received, now)
    if not replaced and len(received) == len(now):
        return ArgumentChanges(added, removed)
    beyond = {slot: now[slot] for slot in range(min(len(call.args), len(received)), len(now))}
    return ArgumentChanges(added, removed, len(now), replaced | beyond)


def _changed(before: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, Any]:
    return {
        slot: value
        for slot, value in now.items()
        if slot in before and value is not before[slot] and difference(before[slot], value)
    }
