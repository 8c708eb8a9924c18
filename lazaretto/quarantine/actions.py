"""How a person's action gets into a job's log."""

import getpass
import logging
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from lazaretto.errors import NewerFormat, Refused, Unavailable, UnknownJob
from lazaretto.model.events import Action
from lazaretto.model.state import JobState
from lazaretto.model.triage import occasion, stale_objection
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import timed_name
from lazaretto.tasks.services import Services

T = TypeVar("T")
R = TypeVar("R")

IN_TURN = "released in turn"
_GAP = 0.2
_WAIT_FOR_OWNER = 3.0

logger = logging.getLogger("lazaretto")


def whoever_runs_this() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # a container's user may have no name
        return socket.gethostname()


def act(
    services: Services, seen: JobState, action: Action, *, dry_run: bool = False, wait: bool = True
) -> JobState:
    """Take `action` on a job that the operator saw as `seen`, and return its new state.

    Once this returns, the action survives any crash. Of two at once, the second is `Refused`.
    A running job's owner has to take the action; `wait` gives it a few seconds to.
    """

    about = occasion(seen, action)

    def decide(state: JobState) -> Action | None:
        if why_not := stale_objection(state, action, about):
            raise Refused(why_not)
        return None if state.phase == "running" else action

    decide(seen)
    if about and (earlier := services.inbox.request_about(seen.id, about)):
        raise _taken(seen, earlier)
    if dry_run:
        return seen
    if seen.phase == "running":
        return _request(services, seen, action, about, wait)
    note = services.inbox.leave(seen.id)
    log = services.log(seen.id, action.who)
    if not log.update(decide):
        return _request(services, log.state, action, about, wait)
    recorded = log.state.model_copy()  # settling reads on, and a worker may be quick
    if _settle(services, log):
        services.inbox.remove(note)
    return recorded


def set_going(services: Services, log: Log, unstarted: JobState) -> None:
    """Make a job known whose log was written here. `unstarted` is its state at the first record."""
    note = services.inbox.leave(log.state.id)
    services.catalog.update_markers(unstarted)
    if _settle(services, log):
        services.inbox.remove(note)


def in_turn(
    selection: Sequence[T],
    one: Callable[[T, float], R],
    refused: Callable[[T, str], R],
    spread: float | None = None,
) -> list[R]:
    """Act on each, with a delay that spreads them evenly. A refusal does not stop the rest."""
    gap = _GAP if spread is None else spread / max(1, len(selection) - 1)
    began, results = time.monotonic(), []
    for number, each in enumerate(selection):
        try:
            results.append(one(each, max(0, round(number * gap - (time.monotonic() - began), 2))))
        except (Refused, UnknownJob, NewerFormat) as error:
            results.append(refused(each, str(error)))
    return results


def _settle(services: Services, log: Log) -> bool:
    """False if the rest is left to a supervisor, who will find our note."""
    if not services.app:
        services.catalog.update_markers(log.state)
        return False
    try:
        services.dispatcher.sync(log)
    except Unavailable as error:
        logger.warning("Recorded; job %s will go on after the outage. %s", log.state.id, error)
        return False
    return True


def _taken(job: JobState, earlier: Action | None) -> Refused:
    what = (
        f"A request to {earlier.action} that, by {earlier.who}," if earlier else "Another request"
    )
    return Refused(f"{what} is pending for job {job.id}. Its worker will see to it.")


def _request(
    services: Services, seen: JobState, action: Action, about: int, wait: bool
) -> JobState:
    name = timed_name(datetime.now(UTC))  # for requests to be shown in order
    request = action.model_copy(update={"request": name})
    if not about:
        services.inbox.leave(seen.id, request)
    elif not services.inbox.leave_first(seen.id, request, about):
        raise _taken(seen, services.inbox.request_about(seen.id, about))
    if services.app:
        with suppress(Unavailable):
            services.dispatcher.schedule.add(Due("request", seen.id), 0)
    log, deadline = services.catalog.view(seen.id), time.monotonic() + _WAIT_FOR_OWNER
    while wait and time.monotonic() < deadline and not log.state.ending:
        if name in log.state.requests:
            break
        time.sleep(0.1)
        log.catch_up(log.view)
    for refusal in log.state.refusals:
        if refusal.request == name:
            raise Refused(refusal.detail)
    return log.state
