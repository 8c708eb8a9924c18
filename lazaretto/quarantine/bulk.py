"""One action on many entries of one job, as one record."""

from collections import defaultdict
from collections.abc import Sequence

from lazaretto.model import rules
from lazaretto.model.events import Action, Verb
from lazaretto.model.state import JobState
from lazaretto.model.summary import QuarantineEntry, entry_of
from lazaretto.quarantine.actions import Actions
from lazaretto.quarantine.choosing import last_action
from lazaretto.quarantine.reports import Released

# Up to so many get a record each, which a worker of any release can read.
_MOST_APART = 10
_MAY_SHARE = ("retry", "skip", "dismiss")


def grouped(verb: Verb, selection: Sequence[QuarantineEntry]) -> list[list[int]]:
    """Indexes into `selection`. Those in one list share a record."""
    by_log = defaultdict(list)
    for index, entry in enumerate(selection):
        by_log[entry.log_id].append(index)
    groups = []
    for indexes in by_log.values():
        together = verb in _MAY_SHARE and len(indexes) > _MOST_APART
        groups += [indexes] if together else [[index] for index in indexes]
    return sorted(groups)


def gone_meanwhile(job: JobState, entry: QuarantineEntry) -> str | None:
    """Why not to act on `entry`, if it has been released since it was listed."""
    failed = job.failures_at(entry.place)
    if failed.parked_at and entry_of(job, failed).token == entry.token:
        return None
    return f"Job {entry.job_id} was released meanwhile.{last_action(job)}"


def release_together(
    actions: Actions, job: JobState, entries: list[QuarantineEntry], action: Action, dry_run: bool
) -> list[Released]:
    """Take `action` on each of `entries` that allows it. Raises `Refused` for all or for none."""
    refusals = [
        gone_meanwhile(job, entry)
        or rules.objection(job, action.model_copy(update={"place": entry.place}))
        for entry in entries
    ]
    allowed = (entry for entry, why_not in zip(entries, refusals, strict=True) if not why_not)
    done: dict[str, object] = {}
    if places := [*{entry.place.id: entry.place for entry in allowed}.values()]:
        action = action.model_copy(update={"place": places[0], "more": places[1:]})
        state = actions.take(job, action, dry_run=dry_run, wait=False)
        done = {"state": state.name, "delay": action.wait.seconds if action.wait else 0}
    facts = {"action": action.action, "dry_run": dry_run}
    return [
        Released.model_validate(dict(entry) | facts | ({"refused": why_not} if why_not else done))
        for entry, why_not in zip(entries, refusals, strict=True)
    ]
