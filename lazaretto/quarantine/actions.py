"""How a person's action gets into a job's log."""

import getpass
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TypeVar

from lazaretto.dispatch.channel import Channel
from lazaretto.errors import NewerFormat, Refused, UnknownJob
from lazaretto.model import rules
from lazaretto.model.events import Action
from lazaretto.model.state import JobState
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import timed_name
from lazaretto.tasks.definition import Definitions

T = TypeVar("T")
R = TypeVar("R")

IN_TURN = "released in turn"
_GAP = 0.2
_WAIT_FOR_OWNER = 3.0


def whoever_runs_this() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()


class Actions:
    """Records operators' actions, or requests them of the worker that has the job."""

    def __init__(self, catalog: Catalog, channel: Channel, definitions: Definitions) -> None:
        self._catalog = catalog
        self._inbox = catalog.inbox
        self._channel = channel
        self._definitions = definitions

    def take(
        self, seen: JobState, action: Action, *, dry_run: bool = False, wait: bool = True
    ) -> JobState:
        """Take `action` on a job that the operator saw as `seen`, and return its new state.

        Once this returns, the action survives any crash. Of two at once, the second is `Refused`.
        A running job's worker has to take the action; `wait` gives it a few seconds to.
        """
        about = rules.occasion(seen, action)

        def decide(state: JobState) -> Action | None:
            if why_not := rules.stale_objection(state, action, about):
                raise Refused(why_not)
            return None if state.phase == "running" else action

        decide(seen)
        if about and (earlier := self._inbox.request_about(seen.id, about)):
            raise _taken(seen, earlier)
        if dry_run:
            return seen
        if seen.phase == "running":
            return self._request(seen, action, about, wait)
        if action.wait:  # It runs from the time of its record.
            self._channel.now()
        reminder = self._inbox.leave(seen.id)
        log = self._definitions.load_log(self._catalog.store, seen.id, action.who)
        if not log.update(decide):
            return self._request(log.state, action, about, wait)
        recorded = log.state.model_copy()  # syncing reads on, and a worker may be quick
        if self._channel.sync(log):
            self._inbox.remove(reminder)
        return recorded

    def start(self, log: Log, unstarted: JobState) -> None:
        """Start a job whose log was written here. `unstarted` is its state at the first record."""
        reminder = self._inbox.leave(log.state.id)
        self._catalog.update_markers(unstarted)
        if self._channel.sync(log):
            self._inbox.remove(reminder)

    @contextmanager
    def waking(self, job_id: str) -> Iterator[None]:
        """Around a write that may end the job's wait. If we die, a supervisor wakes the job."""
        reminder = self._inbox.leave(job_id)
        yield
        log = self._definitions.load_log(self._catalog.store, job_id, whoever_runs_this())
        # A job that is running looks again once it has begun to wait.
        log.update(lambda s: self._catalog.end_of_wait(s) if _waits_for_value(s) else None)
        if log.state.phase == "running" or self._channel.sync(log):
            self._inbox.remove(reminder)

    def is_pausing(self, job_id: str) -> bool:
        """Whether the last thing that a running job has been asked is to pause."""
        asked = (item.request for item in self._inbox.requests(job_id) if item.request)
        last = max(asked, key=lambda action: action.request or "", default=None)
        return last is not None and last.action == "pause"

    def take_after_others(self, seen: JobState, action: Action) -> None:
        """For an action that the job will allow only once its pending requests are carried out."""
        self._request(seen, action, 0, wait=False)

    def _request(self, seen: JobState, action: Action, about: int, wait: bool) -> JobState:
        name = timed_name(datetime.now(UTC))  # for requests to be shown in order
        request = action.model_copy(update={"request": name})
        if not about:
            self._inbox.leave(seen.id, request)
        elif not self._inbox.leave_first(seen.id, request, about):
            raise _taken(seen, self._inbox.request_about(seen.id, about))
        self._channel.hurry(seen.id)
        log = self._catalog.view(seen.id)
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
    """What `Jobs`, `Quarantine` and `Reviews` all work with. `who` is named in their actions."""

    def __init__(
        self, catalog: Catalog, channel: Channel, definitions: Definitions, who: str
    ) -> None:
        self._catalog = catalog
        self._channel = channel
        self._definitions = definitions
        self._actions = Actions(catalog, channel, definitions)
        self._who = who


def in_turn(
    selection: Sequence[T],
    one: Callable[[T, float], R],
    refused: Callable[[T, str], R],
    spread: float | None = None,
) -> list[R]:
    """Act on each, with a delay that spreads them evenly. A refusal does not stop the rest."""
    gap = _GAP if spread is None else spread / max(1, len(selection) - 1)
    began = time.monotonic()
    results = []
    for number, each in enumerate(selection):
        try:
            results.append(one(each, max(0, round(number * gap - (time.monotonic() - began), 2))))
        except (Refused, UnknownJob, NewerFormat) as error:
            results.append(refused(each, str(error)))
    return results


def _taken(job: JobState, earlier: Action | None) -> Refused:
    what = (
        f"A request to {earlier.action} that, by {earlier.who}," if earlier else "Another request"
    )
    return Refused(f"{what} is pending for job {job.id}. Its worker will carry it out.")
