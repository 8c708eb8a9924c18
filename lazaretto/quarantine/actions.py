"""Records an operator's action in a job's log, or leaves it in the inbox as a request.

It also carries those requests out, for whoever next has the job.
"""

import getpass
import math
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from lazaretto.dispatch.channel import Channel
from lazaretto.errors import Refused
from lazaretto.evidence.masking import storable
from lazaretto.model import rules
from lazaretto.model.events import Action, Refusal, Verb, Wait
from lazaretto.model.state import JobState, State
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.inbox import Inbox, InboxItem
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import timed_name
from lazaretto.tasks.definition import Definitions
from lazaretto.tasks.options import checked_pilot

_WAIT_FOR_OWNER = 3.0


def whoever_runs_this() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()


@dataclass
class Options:
    """What an operator gives with an action, beside what it is for.

    Attributes:
        reason: why they take it.
        value, partial: the input of a patch or the output to supply; and whether a patch has only
            some fields.
        original: for a retry, whether to drop the patch that is in force.
        queue: the Celery queue to move the jobs to.
        spread: the seconds over which the jobs go back to work.
        budget: for a resume, how many more dollars each job may spend.
        pilot: for a resume after a pilot, how many more units run before the job pauses again.
        state: the state in which they saw the jobs. One that has left it is refused.
    """

    reason: str = ""
    value: Any = None
    partial: bool = False
    original: bool = False
    queue: str | None = None
    spread: float | None = None
    budget: float | None = None
    pilot: int | None = None
    state: State | None = None

    def __post_init__(self) -> None:
        self.queue = (self.queue or "").strip() or None
        checked_pilot(self.pilot)
        if self.budget is not None and not 0 < self.budget < math.inf:
            raise Refused(f"A budget must be above $0, not {self.budget!r}.")

    @staticmethod
    def delayed(seconds: float) -> Wait | None:
        """Return the wait of a job that goes back to work after others of its selection."""
        return Wait(why="released in turn", seconds=seconds) if seconds else None


@dataclass(frozen=True)
class Operator:
    """Records a person's actions in jobs' logs, or requests them of the workers that have the jobs.

    Attributes:
        channel: how changes reach the workers.
        definitions: the jobs' code, with which a patch, an output or an answer is checked here.
        who: the name that actions are recorded under.
    """

    catalog: Catalog
    channel: Channel
    definitions: Definitions = field(default_factory=Definitions)
    who: str = field(default_factory=whoever_runs_this)

    def new_action(self, verb: Verb, reason: str, **fields: Any) -> Action:
        return Action(action=verb, who=self.who, why=storable(reason), **fields)

    def take(
        self,
        seen: JobState,
        action: Action,
        *,
        dry_run: bool = False,
        wait: bool = True,
        paced: bool = False,
    ) -> JobState:
        """Take `action` on a job that the operator saw as `seen`, and return its new state.

        Once this returns, the action survives any crash. Of two at once, the second is `Refused`.
        A running job's worker has to take the action; `wait` gives it a few seconds to.
        With `paced`, the job's message waits its turn among those of its parent's children.
        """
        about = rules.occasion(seen, action)

        def decide(state: JobState) -> Action | None:
            if why_not := rules.stale_objection(state, action, about):
                raise Refused(why_not)
            return None if state.phase == "running" else action

        decide(seen)
        if about and (earlier := self.catalog.inbox.request_about(seen.id, about)):
            raise _taken(seen, earlier)
        if dry_run:
            return seen
        if seen.phase == "running":
            return self._request(seen, action, about, wait)
        if action.wait:  # It runs from the time of its record.
            self.channel.now()
        reminder = self.catalog.inbox.leave(seen.id)
        log = self.definitions.load_log(self.catalog.store, seen.id, action.who)
        if not log.update(decide):
            return self._request(log.state, action, about, wait)
        recorded = log.state.model_copy()  # syncing reads on, and a worker may be quick
        if self.channel.sync(log, paced=paced):
            self.catalog.inbox.remove(reminder)
        return recorded

    def start(self, log: Log, unstarted: JobState) -> None:
        """Start a job whose log was written here. `unstarted` is its state at the first record."""
        reminder = self.catalog.inbox.leave(log.state.id)
        self.catalog.update_markers(unstarted)
        if self.channel.sync(log):
            self.catalog.inbox.remove(reminder)

    @contextmanager
    def waking(self, job_id: str) -> Iterator[None]:
        """Wake the job if a write in the block ends its wait. If we die, a supervisor does."""
        reminder = self.catalog.inbox.leave(job_id)
        yield
        log = self.definitions.load_log(self.catalog.store, job_id, self.who)
        # A job that is running looks again once it has begun to wait.
        log.update(lambda s: self.catalog.end_of_wait(s) if _waits_for_value(s) else None)
        if log.state.phase == "running" or self.channel.sync(log):
            self.catalog.inbox.remove(reminder)

    def pausing_among(self, job_ids: list[str]) -> set[str]:
        """Return those of these jobs whose latest pending request is to pause."""
        latest = {
            job_id: max(asked, key=lambda action: action.request or "")
            for job_id, items in self.catalog.inbox.requests_of_named(job_ids).items()
            if (asked := [item.request for item in items if item.request])
        }
        return {job_id for job_id, action in latest.items() if action.action == "pause"}

    def pending_refusals(self, job: JobState) -> dict[str, str]:
        """Say, by the id of each place that has a pending request, why it takes no other."""
        asked = (item.request for item in self.catalog.inbox.requests(job.id) if item.request)
        return {place.id: str(_taken(job, each)) for each in asked for place in each.places}

    def take_after_others(self, seen: JobState, action: Action) -> None:
        """Request an action that the job allows only once its pending requests are carried out."""
        self._request(seen, action, 0, wait=False)

    def _request(self, seen: JobState, action: Action, about: int, wait: bool) -> JobState:
        name = timed_name(datetime.now(UTC))  # for requests to be shown in order
        request = action.model_copy(update={"request": name})
        if not about:
            self.catalog.inbox.leave(seen.id, request)
        elif not self.catalog.inbox.leave_first(seen.id, request, about):
            raise _taken(seen, self.catalog.inbox.request_about(seen.id, about))
        self.channel.hurry(seen.id)
        log = self.catalog.view(seen.id)
        deadline = time.monotonic() + _WAIT_FOR_OWNER
        while wait and time.monotonic() < deadline and not log.state.ending:
            if name in log.state.requests:
                break
            time.sleep(0.1)
            log.catch_up(log.view)
        for refusal in log.state.refusals:
            if refusal.request == name:
                raise Refused(refusal.detail)
        return log.state


def _waits_for_value(state: JobState) -> bool:
    return bool(state.phase == "waiting" and state.wait and state.wait.sent)


class OperatorCalls:
    """Is the base of `Jobs`, `Quarantine` and `Reviews`, an operator's calls in Python."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._catalog = operator.catalog


def _taken(job: JobState, earlier: Action | None) -> Refused:
    what = (
        f"A request to {earlier.action} that, by {earlier.who}," if earlier else "Another request"
    )
    return Refused(f"{what} is pending for job {job.id}. Its worker will carry it out.")


REVOKE = Action(action="cancel", who="Celery", why="the task was revoked")


def take_action(log: Log, action: Action) -> bool:
    """Append `action` if the job allows it. False if that has to wait for the job's worker."""
    log.update(lambda s: None if s.phase == "running" or rules.objection(s, action) else action)
    return log.state.phase != "running" or rules.objection(log.state, action) is not None


def carry_out_requests(
    log: Log, inbox: Inbox, items: list[InboxItem] | None = None
) -> list[InboxItem]:
    """Carry out this job's requests, and return those that have to wait for its worker.

    The caller may have read them already, as `items`. It syncs the job afterwards, under a guard.
    """
    waiting = []
    items = inbox.requests(log.state.id) if items is None else items
    # In the order in which they were made, as a resume after a pause.
    for item in sorted(items, key=lambda item: (item.request and item.request.request) or ""):
        assert item.request
        if item.request.action == "pause":
            _pass_pause_on(log, inbox, item.request)
        # An operator's has an id. Those of Celery and of a parent come in copies, and have none.
        if item.request.request:
            over = _reply_to(item, log, inbox)
        else:
            over = take_action(log, item.request.model_copy(update={"request": item.name}))
        if over:
            inbox.remove(item)
        elif not rules.objection(log.state, item.request):
            waiting.append(item)
    return waiting


def _reply_to(item: InboxItem, log: Log, inbox: Inbox) -> bool:
    """Record that the request is done or refused. False if that has to wait for the worker."""
    request = item.request
    assert request

    def decide(state: JobState) -> Action | Refusal | None:
        event = rules.reply(state, request, item.occasion)
        # Another supervisor may have carried it out, too long ago for the state to remember.
        return None if isinstance(event, Refusal) and not inbox.holds(item) else event

    log.update(decide)
    return log.state.phase != "running" or request.request in log.state.requests


def _pass_pause_on(log: Log, inbox: Inbox, pause: Action) -> None:
    """Ask the same of the children that a job has started since it was asked to pause."""
    job = log.state
    if job.phase == "running" or rules.objection(job, pause):
        return
    request = Action(action="pause", who=pause.who, why=pause.why)
    for child in Catalog(log.reader.store).views(job.open_children):
        # The operator has reached those that were there, and one of them may have been resumed.
        if not (child.state.last_action or rules.objection(child.state, request)):
            inbox.leave(child.state.id, request)
