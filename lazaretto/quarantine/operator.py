"""How a person's action gets into a job's log."""

import getpass
import logging
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from lazaretto.errors import NewerFormat, Refused, Unavailable, UnknownJob
from lazaretto.model.events import Action
from lazaretto.model.state import JobState
from lazaretto.model.triage import objection
from lazaretto.storage.agenda import Due
from lazaretto.storage.log import Log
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

    def decide(state: JobState) -> Action | None:
        why_not = objection(state, action)
        if action.place and not why_not:
            was, now = (each.trouble(action.place).failures for each in (seen, state))
            if was != now:
                why_not = f"Job {state.id} was released by someone else, and is parked again."
        if why_not:
            raise Refused(why_not)
        return None if state.phase == "running" else action

    if decide(seen) is None and not dry_run:
        return _request(services, seen, action, wait)
    if dry_run:
        return seen
    note = services.inbox.leave(seen.id)
    log = services.log(seen.id, action.who)
    if not log.update(decide):
        return _request(services, log.state, action, wait)
    recorded = log.state.model_copy()  # settling reads on, and a worker may be quick
    if _settle(services, log):
        services.inbox.remove(note)
    return recorded


def set_going(services: Services, log: Log, unstarted: JobState) -> None:
    """Make a job known whose log was written here. `unstarted` is its state at the first record."""
    note = services.inbox.leave(log.state.id)
    services.catalog.mark(unstarted)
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
        services.catalog.mark(log.state)
        return False
    try:
        services.dispatcher.settle(log)
    except Unavailable as error:
        logger.warning("Recorded; job %s will go on after the outage. %s", log.state.id, error)
        return False
    return True


def _request(services: Services, seen: JobState, action: Action, wait: bool) -> JobState:
    note = services.inbox.leave(seen.id, action)
    if services.app:
        with suppress(Unavailable):
            services.dispatcher.agenda.add(Due("request", seen.id), 0)
    log, deadline = services.catalog.view(seen.id), time.monotonic() + _WAIT_FOR_OWNER
    while wait and time.monotonic() < deadline and not log.state.ending:
        if note.name in log.state.requests:
            break
        time.sleep(0.1)
        log.catch_up(log.view)
    return log.state
