"""The quarantine queue. The CLI and Flower are faces of this class."""

import builtins
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

from lazaretto.dispatch.listing import masker_of
from lazaretto.errors import CorruptLog, Refused, Rejected
from lazaretto.evidence.masking import Masker, storable
from lazaretto.formatting.changes import changes_of
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.summary import QuarantineEntry, entries
from lazaretto.model.tagged import untagged
from lazaretto.quarantine import notes
from lazaretto.quarantine.actions import IN_TURN, OperatorCalls, in_turn
from lazaretto.quarantine.advice import pick
from lazaretto.quarantine.bulk import gone_meanwhile, grouped, release_together
from lazaretto.quarantine.checking import with_value
from lazaretto.quarantine.choosing import Choice, last_action, meant_for
from lazaretto.quarantine.dry_run import DryRun, Replayed
from lazaretto.quarantine.export import Exported, export
from lazaretto.quarantine.listing import Filter, Listing
from lazaretto.quarantine.patched import changes_in_force
from lazaretto.quarantine.replay import replay
from lazaretto.quarantine.reports import Attempt, EntryReport, Group, Note, Released, diagnosis
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definition
from lazaretto.tasks.units.patches import with_fields
from lazaretto.values.codec import Codec

_ATTEMPTS_SHOWN = 50


class Quarantine(OperatorCalls):
    """`lz.quarantine`: parked jobs, and units that were set aside. The CLI and Flower call it too.

    An action is a record in the job's log, durable once the call returns. If the job's state does
    not allow it, the call raises `Refused`.

    These parameters mean the same in every method:
        job_id: the job's id, or a prefix that only it has.
        unit, stage: pick one of the job's entries.
        token: picks the entry that was listed or shown with it. The call is refused if that entry
            has been released since, even if the same place is parked again.
        reason: is kept in the job's log.
        dry_run: check the action, and change nothing.
    """

    def list(
        self, *, offset: int = 0, limit: int | None = None, **where: str | None
    ) -> builtins.list[QuarantineEntry]:
        """The entries, oldest first.

        Args:
            offset: how many to leave out at the start.
            limit: the most to return.
            **where: `task`, `stage`, `cause` or `fingerprint`, to list only those that match.
                `job` is a part of a job's id. Each word of `search` is a part of the task's name,
                the stage's name or the job's id.
        """
        return self._listing(**where).page(offset, limit)

    def _listing(self, **where: Any) -> Listing:
        return Listing(self._catalog, self._channel, Filter(**where))

    def select(self, action: ev.Verb, **where: Any) -> builtins.list[QuarantineEntry]:
        """The entries of `list` that `action` is meant for: a skipped unit is only dismissed.

        Args:
            action: the name of an action, such as "retry".
            **where: as for `list`.
        """
        return meant_for(action, self.list(**where))

    def groups(self, **where: str | None) -> builtins.list[Group]:
        """One row for each fingerprint, oldest first. Takes the filters of `list`."""
        return self._listing(**where).groups()

    def entry(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
    ) -> QuarantineEntry:
        """One of a job's entries, as `list` has it."""
        return self._find(job_id, Choice(unit, stage, token))[1]

    def show(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
    ) -> EntryReport:
        """One of a job's entries, with its input, the evidence of each attempt, and notes."""
        log, entry = self._find(job_id, Choice(unit, stage, token))
        attempts = [*_attempts(log, entry)]
        original = attempts[0].input if attempts else None
        return EntryReport(
            **dict(entry),
            diagnosis=diagnosis(entry),
            input=attempts[-1].input if attempts else None,
            failures=attempts,
            notes=self.notes(entry.fingerprint),
            changes=changes_in_force(log, self._definitions, entry.place, original),
        )

    def retry(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
        queue: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> Released:
        """Give fresh attempts.

        Without `unit` or `token` this takes all the job's entries, or all in `stage`. Of several,
        one whose cause is `outcome_unknown` is left, since it may have had its effect.

        Args:
            queue: the Celery queue for the job from now on.
        """
        catalog = self._catalog
        choice = Choice(unit, stage, token)
        job = catalog.view(job_id).state
        found = catalog.summary(job).entries
        left = []
        if unit is not None or token:
            chosen = [entry := choice.one(job, found)]
            if entry.shard and entry.part != "unit":  # what stopped one shard may stop them all
                chosen += (e for e in found if e != entry and e.place.id == entry.place.id)
        elif len(chosen := choice.matching(job, found)) > 1:
            left = [_not_retried(e) for e in chosen if e.cause == "outcome_unknown"]
            chosen = self._may_be_retried([e for e in chosen if e.cause != "outcome_unknown"])
        if not chosen:
            raise Refused(
                "; ".join(left[:10])
                or f"Job {job.id} has gone on without its entries, so they can only be dismissed."
            )
        # What holds the job up comes last, so that a worker finds them all released.
        options: dict[str, Any] = {"queue": queue, "reason": reason, "dry_run": dry_run}
        results = self.release("retry", chosen[::-1], spread=0, **options)[::-1]
        first, *others = sorted(results, key=lambda each: each.refused is not None)
        if first.refused:
            raise Refused(first.refused)
        return first.model_copy(update={"others": others, "left": left})

    def _release_by_id(
        self, action: ev.Verb, job_id: str, choice: dict[str, Any], **options: Any
    ) -> Released:
        """What the command line and Flower do when they are given one job's id."""
        if action == "retry":
            options.pop("spread", None)
            return self.retry(job_id, **choice, **options)
        [released] = self.release(action, [self.entry(job_id, **choice)], **options)
        if released.refused:
            raise Refused(released.refused)
        return released

    def _may_be_retried(
        self, found: builtins.list[QuarantineEntry]
    ) -> builtins.list[QuarantineEntry]:
        """Without the skipped units of stages that have finished."""
        skipping = {entry.log_id for entry in found if entry.status == "skipped"}
        jobs = {log.state.id: log.state for log in self._catalog.views(skipping)}
        return [
            entry
            for entry in found
            if entry.log_id not in jobs
            or not rules.objection(
                jobs[entry.log_id], ev.Action(action="retry", who="", place=entry.place)
            )
        ]

    def skip(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> Released:
        """Go on without the parked unit. The job's reports keep saying that it was skipped."""
        return self._release(
            *self._find(job_id, Choice(unit, stage, token)), "skip", reason, dry_run
        )

    def patch(
        self,
        job_id: str,
        input: Any,
        *,
        partial: bool = False,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> Released:
        """Run the unit on a corrected input, under a new idempotency key.

        Args:
            input: JSON data. Text that was masked or shortened for show is refused.
            partial: `input` has new values for some fields of the real item, by their paths, as in
                `{"address.city": "Bern"}`.
        """
        log, entry = self._find(job_id, Choice(unit, stage, token))
        return self._release(log, entry, "patch", reason, dry_run, value=input, partial=partial)

    def supply(
        self,
        job_id: str,
        output: Any,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> Released:
        """Give the unit an output, in place of running it.

        Args:
            output: JSON data that fits the unit's return type and its `verify`.
        """
        return self._release(
            *self._find(job_id, Choice(unit, stage, token)), "supply", reason, dry_run, value=output
        )

    def accept(
        self,
        job_id: str,
        *,
        stage: str | None = None,
        token: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> Released:
        """Go on with a source that has changed, after the item that was finished last."""
        return self._release(
            *self._find(job_id, Choice(None, stage, token)), "accept", reason, dry_run
        )

    def restart(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> Released:
        """Run the parked stage again from its first unit, under new idempotency keys."""
        return self._release(
            *self._find(job_id, Choice(unit, stage, token)), "restart", reason, dry_run
        )

    def dismiss(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> Released:
        """Take a unit that `on_poison="skip"` left out off the list. It stays skipped."""
        return self._release(
            *self._find(job_id, Choice(unit, stage, token)), "dismiss", reason, dry_run
        )

    def release(
        self,
        action: ev.Verb,
        selection: Sequence[QuarantineEntry],
        *,
        value: Any = None,
        partial: bool = False,
        queue: str | None = None,
        spread: float | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> builtins.list[Released]:
        """Take one action on many entries. One that is refused does not stop the rest.

        Args:
            action: the name of an action, such as "retry".
            selection: entries from `list` or `select`.
            value: the input for "patch", or the output for "supply".
            partial: as for `patch`.
            queue: as for `retry`.
            spread: the seconds over which the jobs go back to work, so that they do not all hit
                whatever has just been mended. By default five go back each second.
        """

        def one(group: builtins.list[QuarantineEntry], delay: float) -> builtins.list[Released]:
            log = self._catalog.view(group[0].log_id)
            if len(group) > 1:
                shared = self._action(action, group[0], reason, queue, delay)
                return release_together(self._actions, log.state, group, shared, dry_run)
            [entry] = group
            if why_not := gone_meanwhile(log.state, entry):
                raise Refused(why_not)
            return [
                self._release(log, entry, action, reason, dry_run, value, queue, delay, partial)
            ]

        def refused(group: builtins.list[QuarantineEntry], why: str) -> builtins.list[Released]:
            return [Released(**dict(e), action=action, dry_run=dry_run, refused=why) for e in group]

        places = grouped(action, selection)
        groups = [[selection[place] for place in each] for each in places]
        results = dict(
            zip(chain(*places), chain(*in_turn(groups, one, refused, spread)), strict=True)
        )
        if warning := queue and self._queue_warning(queue):
            results = {n: e.model_copy(update={"warning": warning}) for n, e in results.items()}
        return [results[place] for place in range(len(selection))]

    def _queue_warning(self, queue: str) -> str:
        if not (fleet := self._channel.fleet()):
            return f"Without the app's Redis, it is not known if a worker takes from {queue}."
        if fleet.may_serve(queue):
            return ""
        return f"No worker takes from the queue {queue}. A job waits there until one does."

    def note(
        self,
        job_id: str,
        text: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
        fingerprint: str | None = None,
        dry_run: bool = False,
    ) -> Note:
        """Keep a post-mortem with the job's failure, to be shown whenever that failure is.

        The entry may have been released since: then the last one that matches is meant.

        Args:
            text: the post-mortem.
            fingerprint: picks one of the failures that the job has been parked by, in full.
        """
        log = self._catalog.view(job_id)
        fingerprint = self._failure_meant(log, Choice(unit, stage, token), fingerprint)
        if not text.strip():
            raise Refused("The note is empty.")
        at = datetime.now(UTC)
        note = Note(
            fingerprint=fingerprint, job_id=log.state.id, who=self._who, at=at, text=storable(text)
        )
        if not dry_run:
            notes.keep(self._catalog.store, note)
        return note

    def _failure_meant(self, log: Log, choice: Choice, fingerprint: str | None) -> str:
        def is_meant(entry: QuarantineEntry) -> bool:
            return choice.matches(entry) and fingerprint in (None, entry.fingerprint)

        job = log.state
        current = self._catalog.summary(job).entries
        if found := [*filter(is_meant, current)]:
            is_one_failure = len({entry.fingerprint for entry in found}) == 1
            return (found[0] if is_one_failure else choice.one(job, found)).fingerprint
        # Damage to a log parks its job without the record of a failure.
        if job.last_fingerprint and (choice, fingerprint) == (Choice(), None):
            return job.last_fingerprint
        past = notes.past_entries(self._catalog, log)
        if found := [*filter(is_meant, past)]:
            return found[-1].fingerprint
        if current or past:
            raise Refused(f"Job {job.id} has no such entry, and its log tells of none.")
        raise Refused(f"Job {job.id} has never been in quarantine.")

    def notes(self, fingerprint: str) -> builtins.list[Note]:
        """The notes that are kept with one failure, oldest first.

        Args:
            fingerprint: that of an entry or a group, in full.
        """
        return notes.read(self._catalog.store, fingerprint)

    def replay(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
        pdb: bool = False,
    ) -> Replayed:
        """Run just the parked unit, in a child of this process. Writes nothing to the log.

        Args:
            pdb: stop in the debugger at the unit's function.
        """
        log, entry = self._find(job_id, Choice(unit, stage, token))
        return replay(DryRun(self._definition(entry), log, entry.place, pdb=pdb))

    def export(
        self,
        job_id: str,
        folder: str | Path,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
        app: str | None = None,
    ) -> Exported:
        """Write the log, the input, a post-mortem and a failing test into a folder.

        Args:
            folder: one that is new or empty.
            app: as for `celery -A`, if importing the job's own module does not make the app.
        """
        log, entry = self._find(job_id, Choice(unit, stage, token))
        records = log.reader.flat_records()
        report = self.show(job_id, token=entry.token)
        return export(self._definition(entry), log, report, records, Path(folder), app)

    def _definition(self, entry: QuarantineEntry) -> Definition:
        if not (definition := self._definitions.get(entry.task)):
            raise Refused(
                f"This needs the code of {entry.task}. Name its app: lazaretto -A APP ..."
            )
        return definition

    def _find(self, job_id: str, choice: Choice) -> tuple[Log, QuarantineEntry]:
        catalog = self._catalog
        log = catalog.view(job_id)
        entry = choice.one(log.state, catalog.summary(log.state).entries)
        return log if entry.log_id == log.state.id else catalog.view(entry.log_id), entry

    def _action(
        self, verb: ev.Verb, entry: QuarantineEntry, reason: str, queue: str | None, delay: float
    ) -> ev.Action:
        return ev.Action(
            action=verb,
            who=self._who,
            why=storable(reason),
            place=None if verb == "cancel" else entry.place,
            queue=queue,
            wait=ev.Wait(why=IN_TURN, seconds=delay) if delay else None,
        )

    def _release(
        self,
        log: Log,
        entry: QuarantineEntry,
        verb: ev.Verb,
        reason: str,
        dry_run: bool,
        value: Any = None,
        queue: str | None = None,
        delay: float = 0,
        partial: bool = False,
    ) -> Released:
        action = self._action(verb, entry, reason, queue, delay)
        checked = False
        shards = []
        changes = []
        if verb == "restart" and entry.shard:  # the whole stage, on new shards
            log = self._catalog.view(entry.job_id)
            if entry.shard not in (shards := log.state.open_children):
                raise Refused(
                    f"Job {entry.job_id} has gone on without that shard.{last_action(log.state)}"
                )
        if verb in ("patch", "supply"):
            self._actions.take(log.state, action, dry_run=True)
            given = value
            is_given_by_fields = partial
            if partial:
                value, partial = _on_top_of_earlier_patch(log, entry, value)
            action = action.model_copy(update={"partial": partial})
            shown = [[each.input, each.output] for each in _attempts(log, entry)]
            action, checked = with_value(self._definitions, log, action, value, dry_run, shown)
            if verb == "patch":
                masker = masker_of(self._definitions.get(entry.task))
                before = shown[-1][0] if shown else None
                changes = changes_of(before, Codec.encode_given(given), is_given_by_fields, masker)
        state = self._actions.take(log.state, action, dry_run=dry_run, wait=False)
        if shards and not dry_run and state.phase != "running":
            self._catalog.cancel_children(state.id, shards)
            ended = (old.state for old in self._catalog.views(shards) if old.state.ending)
            self.release(
                "dismiss", [e for old in ended for e in entries(old)], spread=0, reason=reason
            )
        facts = {"action": verb, "dry_run": dry_run, "delay": delay, "checked": checked}
        return Released.model_validate(
            dict(entry) | facts | {"state": state.name, "changes": changes}
        )


def _not_retried(entry: QuarantineEntry) -> str:
    return (
        f"Not retried: {Masker().text(str(entry.place))}, which may have had its "
        f"effect. If it has not: lazaretto quarantine retry {pick(entry)}"
    )


def _on_top_of_earlier_patch(log: Log, entry: QuarantineEntry, fields: Any) -> tuple[Any, bool]:
    """The data of one patch that does both, and whether that is partial."""
    if not (isinstance(fields, dict) and fields and all(type(path) is str for path in fields)):
        raise Refused('Give the new values by their fields, as in {"amount": 5}.')
    failed = log.state.failures_at(entry.place)
    if not (failed.order and failed.order.action == "patch" and failed.order.data):
        return fields, True
    earlier = untagged(log.reader.values.read(failed.order.data, failed.ordered))
    if failed.order.partial:  # they are applied in order
        return {path: each for path, each in earlier.items() if path not in fields} | fields, True
    try:
        return with_fields((earlier,), fields)[0], False
    except Rejected as error:
        raise Refused(str(error)) from None


def _attempts(log: Log, entry: QuarantineEntry) -> Iterator[Attempt]:
    """Those of earlier stays in quarantine too."""
    if entry.cause == "corrupt_log":
        yield Attempt(seq=log.state.since, cause=entry.cause, at=entry.at, detail=entry.detail)
        return
    for seq in log.state.failures_at(entry.place).failures[-_ATTEMPTS_SHOWN:]:
        with suppress(CorruptLog):
            record = log.reader.read(seq)
            for each in ev.failures_in(record.event):
                if each.place.id == entry.place.id:
                    yield Attempt(**dict(each.evidence), seq=seq, cause=each.cause, at=record.at)
