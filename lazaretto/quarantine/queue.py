"""The quarantine queue. The command line and Flower call this class too."""

import builtins
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

from lazaretto.dispatch.shown import shown_job
from lazaretto.errors import CorruptLog, Refused, Rejected
from lazaretto.evidence.masking import Masker, storable
from lazaretto.formatting.changes import changes_of
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.summary import QuarantineEntry, entries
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
from lazaretto.values.typed_numbers import as_typed

_ATTEMPTS_SHOWN = 50


class Quarantine(OperatorCalls):
    """Inspect and release the work that is in quarantine. You get it as `lz.quarantine`.

    The quarantine has an entry for each failure that has parked a job, and for each unit that was
    deferred or skipped. One job can have several entries.

    These parameters mean the same in every method:

    - `job_id`: the job's id, or a prefix that no other id has. If no job has it, the method
      raises `UnknownJob`.
    - `unit`, `stage`: a unit's number and a stage's name, to pick one of the job's entries.
    - `token`: an entry's `token`, to pick exactly that entry. The call is refused if the entry has
      been released since, even if the same unit is parked again.
    - `reason`: why you take the action. It is stored in the job's log, with your name and the time.
    - `dry_run`: check that the action is allowed, and change nothing.

    An action is stored by the time that its method returns, and survives any crash. If the job is
    running, its worker carries the action out after the current unit. A method raises `Refused` if
    no entry matches, if it needs one entry and several match, or if the entry does not allow the
    action. Both errors are in `lazaretto.errors`.

    Example:
        ```python
        for entry in lz.quarantine.list(cause="timeout"):
            print(entry.job_id, entry.stage, entry.key, entry.detail)
            lz.quarantine.retry(entry.job_id, token=entry.token)
        ```
    """

    def list(
        self, *, offset: int = 0, limit: int | None = None, **where: str | None
    ) -> builtins.list[QuarantineEntry]:
        """List the entries in quarantine, oldest first.

        Args:
            offset: how many entries to leave out at the start.
            limit: the most entries to return.
            **where: filters, all of which must match. `task`, `stage` and `cause` are whole names,
                `fingerprint` is the start of one, and `job` is any part of a job's id. Each word of
                `search` must be a part of the task's name, the stage's name or the job's id.
        """
        return self._listing(**where).page(offset, limit)

    def _listing(self, **where: Any) -> Listing:
        return Listing(self._catalog, self._channel, Filter(**where))

    def select(self, action: ev.Verb, **where: Any) -> builtins.list[QuarantineEntry]:
        """List the entries that an action is meant for, to pass to `release`.

        For `"dismiss"` those are the skipped units, and for any other action the rest. For
        `"restart"` and `"cancel"` you get one entry for each job.

        Args:
            action: the name of an action, as for `release`.
            **where: the filters of `list`.
        """
        return meant_for(action, self.list(**where))

    def groups(self, **where: str | None) -> builtins.list[Group]:
        """List one group for each fingerprint, oldest first. A group is usually one bug.

        Args:
            **where: the filters of `list`.
        """
        return self._listing(**where).groups()

    def entry(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
    ) -> QuarantineEntry:
        """Return one of a job's entries, as `list` has it. For its evidence, use `show`."""
        return self._find(job_id, Choice(unit, stage, token))[1]

    def show(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
    ) -> EntryReport:
        """Return one of a job's entries, with its input, its failed attempts and any notes.

        Example:
            ```python
            entry = lz.quarantine.show(job_id)
            print(entry.diagnosis, entry.input)
            print(entry.failures[-1].stack)
            ```
        """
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
        """Try what failed again, with a fresh set of attempts.

        Without `unit` or `token`, this retries all of the job's entries, or all in `stage`. If
        there are several, it leaves out any whose cause is `outcome_unknown`, because that unit
        may already have had its effect. Retry such an entry by its `unit` or `token`.

        Args:
            queue: move the job to this Celery queue from now on.

        Returns:
            The result for one entry. Its `others` has the rest, and its `left` names any that were
                left out.

        Example:
            ```python
            lz.quarantine.retry(job_id, reason="the fix is deployed")
            lz.quarantine.retry(other_id, queue="large-memory")
            ```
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
        """Let the job go on without the failed unit.

        The unit has no output, and the job's reports list it as skipped. Once the job has ended,
        `lz.jobs.redo` can still run it.
        """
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
        """Run the failed unit on a corrected input, with a new idempotency key.

        To check the input, a child process runs the job function as far as the unit. If that is
        not possible here, a worker checks it.

        Args:
            input: the new input, as JSON data. For a step with several arguments, give a list.
            partial: change only some fields of the real input. `input` then maps the path of each
                field to its new value.

        Raises:
            Refused: the input does not fit the unit, or has masked or shortened text that was
                copied from `show`.

        Example:
            ```python
            lz.quarantine.patch(job_id, {"address.city": "Bern"}, partial=True)
            lz.quarantine.patch(other_id, "photos/0040-repaired.png")
            ```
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
        """Give the failed unit its output by hand, so that the job goes on without running it.

        The output is checked in the same way as the input of a `patch`. If the unit stopped in an
        inner step with `idempotent=False`, this gives that step's output, and the unit goes on.

        Args:
            output: the output, as JSON data.

        Raises:
            Refused: the output does not fit the unit's return type or its `verify=`.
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
        """Let a job go on although its source has changed, after the last item that it finished.

        This is for an entry whose cause is `source_changed`. To run the whole stage on the changed
        source, use `restart`. If it is a function under `reuse=` that has changed, this keeps the
        name's outputs in use.
        """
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
        """Run the entry's whole stage again from its first unit, with new idempotency keys.

        Units that had finished run again, and so repeat their effects. If the entry is for a
        changed function, this also deletes the outputs under its `reuse=` name.
        """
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
        """Remove the entry of a unit that `on_poison="skip"` left out. It stays skipped."""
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
        """Take one action on many entries.

        Args:
            action: `"retry"`, `"skip"`, `"patch"`, `"supply"`, `"accept"`, `"restart"`,
                `"dismiss"`, or `"cancel"` to cancel each entry's job.
            selection: entries from `list` or `select`.
            value: the input for `"patch"`, or the output for `"supply"`.
            partial: as for `patch`.
            queue: as for `retry`.
            spread: send the jobs back to work over this many seconds, so that they do not overload
                a service that has just recovered. By default five go back each second.

        Returns:
            One result for each entry, in the same order. An entry that is refused raises nothing
                and does not stop the others: its result has the reason in `refused`.

        Example:
            ```python
            parked = lz.quarantine.select("retry", fingerprint="9c41")
            lz.quarantine.release("retry", parked, spread=60, reason="the provider is back")
            ```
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
        """Store a note on a job's failure, to be shown with every entry of the same fingerprint.

        This works after the entry has been released too: the note then goes to the last entry
        that matches. Notes stay when their job is deleted.

        Args:
            text: the note, such as the cause and the fix.
            fingerprint: a whole fingerprint, to pick one of the job's failures.

        Raises:
            Refused: the text is empty, or the job has never had such an entry.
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
            raise Refused(f"Job {job.id} has no such entry, and has never had one.")
        raise Refused(f"Job {job.id} has never been in quarantine.")

    def notes(self, fingerprint: str) -> builtins.list[Note]:
        """List the notes on one failure, oldest first.

        Args:
            fingerprint: the whole fingerprint of an entry or a group.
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
        """Run only the failed unit again, in a child process, to see whether it still fails.

        The job function runs from the top, and finished stages return their stored outputs.
        Nothing is written to the log and the entry stays in quarantine, but the unit has its real
        effects. A failure or a crash of the unit is returned, and not raised.

        Args:
            pdb: stop in the debugger at the start of the unit's function.

        Raises:
            Refused: the job's task is not registered in this app.

        Example:
            ```python
            if lz.quarantine.replay(job_id).passed:
                lz.quarantine.retry(job_id)
            ```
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
        """Write a folder that reproduces the failure, with no need for Redis or the store.

        It has the job's log, the unit's input, a post-mortem, and a pytest file that fails until
        the bug is fixed. The data in it is real, and secrets are not masked.

        Args:
            folder: a folder that is empty or does not exist yet.
            app: your app, as for `celery -A`. It is needed only if importing the job's own module
                does not create the app.

        Raises:
            Refused: the folder is not empty or cannot be written, or the job's task is not
                registered in this app.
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
                masker = shown_job(log, self._definitions.get(entry.task)).masker
                typed = as_typed(Codec.encode_given(given))
                before = shown[-1][0] if shown else None
                changes = changes_of(before, typed, is_given_by_fields, masker)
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
    earlier = as_typed(log.reader.values.read(failed.order.data, failed.ordered))
    if failed.order.partial:  # they are applied in order
        return {path: each for path, each in earlier.items() if path not in fields} | fields, True
    try:
        return with_fields((earlier,), fields, as_data=True)[0], False
    except Rejected as error:
        raise Refused(str(error)) from None


def _attempts(log: Log, entry: QuarantineEntry) -> Iterator[Attempt]:
    """The entry's failed attempts, with those from before it was last released."""
    if entry.cause == "corrupt_log":
        yield Attempt(seq=log.state.since, cause=entry.cause, at=entry.at, detail=entry.detail)
        return
    for seq in log.state.failures_at(entry.place).failures[-_ATTEMPTS_SHOWN:]:
        with suppress(CorruptLog):
            record = log.reader.read(seq)
            for each in ev.failures_in(record.event):
                if each.place.id == entry.place.id:
                    yield Attempt(**dict(each.evidence), seq=seq, cause=each.cause, at=record.at)
