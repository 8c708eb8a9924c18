"""Taking an action, such as a retry or a patch, on the quarantine entries of one log."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lazaretto.dispatch.shown import shown_job
from lazaretto.dispatch.task_message import keep_whole
from lazaretto.errors import CorruptLog, Refused
from lazaretto.formatting.changes import changes_of, doubts_about, misspelling
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.model.summary import QuarantineEntry, entries, entry_of
from lazaretto.quarantine.actions import Operator, Options
from lazaretto.quarantine.dry_run import with_value
from lazaretto.quarantine.patches import on_top_of_earlier, patch_in_force
from lazaretto.quarantine.plain_tasks import cannot_undo, patched_message
from lazaretto.quarantine.reports import Attempt
from lazaretto.storage.log.writer import Log
from lazaretto.values.codec import Codec
from lazaretto.values.typed_numbers import as_typed

_ATTEMPTS_SHOWN = 50
_MAY_REPEAT = "This unit may have had its effect already, and a retry would repeat that."


class Releaser:
    """Takes one action on the entries of a `Plan`, those of one log at a time."""

    def __init__(self, operator: Operator, verb: ev.Verb, options: Options) -> None:
        self._operator = operator
        self._catalog = operator.catalog
        self._verb = verb
        self._options = options
        # By token, so that the job's code checks a value once though the plan is shown first.
        self._checked: dict[str, tuple[ev.Action, dict[str, Any]]] = {}

    def release(
        self, chosen: list[QuarantineEntry], delay: float, dry_run: bool
    ) -> list[dict[str, Any]]:
        """Act on those that allow it, in one record. Returns the fields of each one's result."""
        options = self._options
        log = self._catalog.view(chosen[0].log_id)
        action = self._operator.new_action(
            self._verb, options.reason, queue=options.queue, wait=options.delayed(delay)
        )
        refusals = self._refusals(log.state, chosen, action)
        allowed = [entry for entry, why_not in zip(chosen, refusals, strict=True) if not why_not]
        outcome: dict[str, Any] = {}
        if allowed:
            first, *more = {entry.place.id: entry.place for entry in allowed}.values()
            action = action.model_copy(update={"place": first, "more": more})
            outcome = {"delay": delay} | self._take(log, allowed[0], action, dry_run)
        return [{"refused": why_not} if why_not else outcome for why_not in refusals]

    def _refusals(
        self, job: JobState, chosen: list[QuarantineEntry], action: ev.Action
    ) -> list[str | None]:
        pending = self._operator.pending_refusals(job) if job.phase == "running" else {}
        return [
            released_meanwhile(job, entry)
            or rules.objection(job, action.model_copy(update={"place": entry.place}))
            or pending.get(entry.place.id)
            for entry in chosen
        ]

    def _take(
        self, log: Log, entry: QuarantineEntry, action: ev.Action, dry_run: bool
    ) -> dict[str, Any]:
        outcome: dict[str, Any] = {}
        if self._verb == "restart" and entry.shard:
            return self._restart_shards(entry, action, dry_run)
        if self._verb in ("patch", "supply"):
            if entry.token not in self._checked:
                self._checked[entry.token] = self._check(log, entry, action)
            checked, outcome = self._checked[entry.token]
            assert checked.data
            data = checked.data if dry_run else log.reader.values.keep(checked.data.value)
            message = checked.message and (None if dry_run else keep_whole(log, checked.message))
            action = checked.model_copy(
                update={"data": data, "message": message, "wait": action.wait}
            )
        elif self._options.original and patch_in_force(log, entry.place):
            # A patch of no fields takes the place of the earlier one.
            unchanged = {"action": "patch", "partial": True, "data": ev.Stored(value={})}
            action = action.model_copy(update=unchanged)
        if self._verb == "retry" and entry.cause == "outcome_unknown":
            outcome = {"warning": _MAY_REPEAT}
        if entry.task_log:
            said = outcome.get("warning"), cannot_undo(log, entry, self._verb)
            outcome = outcome | {"warning": " ".join(filter(None, said))}
        state = self._operator.take(log.state, action, dry_run=dry_run, wait=False)
        return outcome | {"state": state.name}

    def _check(
        self, log: Log, entry: QuarantineEntry, action: ev.Action
    ) -> tuple[ev.Action, dict[str, Any]]:
        """Return `action` with the operator's value, and what its result says of that value."""
        definitions = self._operator.definitions
        given, is_partial = self._options.value, self._options.partial
        value, partial = given, False
        if is_partial:
            value, partial = on_top_of_earlier(log, entry.place, given)
        action = action.model_copy(update={"partial": partial})
        shown = [[each.input, each.output] for each in attempts_of(log, entry)]
        action, checked = with_value(definitions, log, action, value, True, shown)
        if entry.task_log:
            message = patched_message(log, definitions.app, action)
            action, checked = action.model_copy(update={"message": message}), True
        if self._verb == "supply":
            return action, {"checked": checked}
        masker = shown_job(log, definitions.get(entry.task)).masker
        before = shown[-1][0] if shown else None
        typed = as_typed(Codec.encode_given(given))
        changes = changes_of(before, typed, is_partial, masker)
        if why_not := misspelling(before, typed, changes, entry.detail):
            raise Refused(why_not)
        return action, {"checked": checked, "changes": changes, "warning": doubts_about(changes)}

    def _restart_shards(
        self, entry: QuarantineEntry, action: ev.Action, dry_run: bool
    ) -> dict[str, Any]:
        """Restart the whole stage of which `entry` is in one shard. It gets new shards."""
        job = self._catalog.view(entry.job_id).state
        if entry.shard not in (shards := job.open_children):
            raise Refused(f"Job {job.id} has gone on without that shard.{job.who_acted_last}")
        job = self._operator.take(job, action, dry_run=dry_run, wait=False)
        if not dry_run and job.phase != "running":
            self._catalog.cancel_children(job.id, shards)
            dismissal = Releaser(self._operator, "dismiss", Options(reason=self._options.reason))
            for old in self._catalog.views(shards):
                with suppress(Refused):
                    if old.state.ending and (skipped := entries(old.state)):
                        dismissal.release(skipped, 0, dry_run=False)
        return {"state": job.name}


def released_meanwhile(job: JobState, entry: QuarantineEntry) -> str | None:
    """Say why not to act on `entry`, if it has been released since it was listed."""
    failed = job.failures_at(entry.place)
    if failed.parked_at and entry_of(job, failed).token == entry.token:
        return None
    noun = "Task" if entry.task_log else "Job"
    return f"{noun} {entry.job_id} was released meanwhile.{job.who_acted_last}"


def attempts_of(log: Log, entry: QuarantineEntry) -> Iterator[Attempt]:
    """Yield the entry's failed attempts, with those from before it was last released."""
    if entry.cause == "corrupt_log":
        yield Attempt(seq=log.state.since, cause=entry.cause, at=entry.at, detail=entry.detail)
        return
    for seq in log.state.failures_at(entry.place).failures[-_ATTEMPTS_SHOWN:]:
        with suppress(CorruptLog):
            record = log.reader.read(seq)
            for each in ev.failures_in(record.event):
                if each.place.id == entry.place.id:
                    yield Attempt(**dict(each.evidence), seq=seq, cause=each.cause, at=record.at)
