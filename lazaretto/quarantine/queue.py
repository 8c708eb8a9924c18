"""The quarantine queue. The command line and Flower call this class too."""

import builtins
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lazaretto.errors import Refused
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model.summary import QuarantineEntry
from lazaretto.quarantine.actions import OperatorCalls, Options
from lazaretto.quarantine.dry_run import DryRun, Replayed, replay
from lazaretto.quarantine.export import Exported, export
from lazaretto.quarantine.patches import changes_in_force
from lazaretto.quarantine.plain_tasks import TaskReplay
from lazaretto.quarantine.plan import (
    ENTRY_ACTIONS,
    Plan,
    Target,
    checked_verb,
    plan_for_entries,
    plan_for_entries_of_job,
)
from lazaretto.quarantine.releasing import attempts_of
from lazaretto.quarantine.reports import EntryReport, Group, Note, Released, diagnosis
from lazaretto.quarantine.selection import EntryList, Selection
from lazaretto.quarantine.triage import keep_note, past_entries, read_notes
from lazaretto.storage.log.writer import Log


class Quarantine(OperatorCalls):
    """Inspect and release the work that is in quarantine. You get it as `lz.quarantine`.

    The quarantine has an entry for each failure that has parked a job, and for each unit that was
    deferred or skipped. One job can have several entries. Under `quarantine_tasks` it also has
    plain tasks, whose `job_id` is the task's id. They take `retry`, `patch` and `dismiss`.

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
        self, *, offset: int = 0, limit: int | None = None, **where: Any
    ) -> builtins.list[QuarantineEntry]:
        """List the entries in quarantine, oldest first.

        Args:
            offset: how many entries to leave out at the start.
            limit: the most entries to return.
            **where: filters, all of which must match. `task`, `stage` and `cause` are whole names,
                `fingerprint` is the start of one, `job_id` is a job's whole id, and `job` is any
                part of one. Each word of `search` must be a part of the task's name, the stage's
                name or the job's id.
        """
        return EntryList(self._operator.channel, Selection(**where)).page(offset, limit)

    def select(self, action: ev.Verb, **where: Any) -> builtins.list[QuarantineEntry]:
        """List the entries that an action is meant for, to pass to `release`.

        For `"dismiss"` those are the skipped units, and for any other action the rest. Plain tasks
        are among them for `"retry"`, `"patch"` and `"dismiss"`. For `"restart"` and `"cancel"` you
        get one entry for each job. For `"retry"` you get none whose cause is `outcome_unknown`,
        since such a unit may have had its effect.

        Args:
            action: the name of an action, as for `release`.
            **where: the filters of `list`.
        """
        plan = plan_for_entries(self._operator, action, Selection(**where), Options())
        return [target.entry for target in plan.covered if target.entry]

    def groups(self, **where: Any) -> builtins.list[Group]:
        """List one group for each fingerprint, oldest first. A group is usually one bug.

        Args:
            **where: the filters of `list`.
        """
        return EntryList(self._operator.channel, Selection(**where)).groups()

    def entry(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
    ) -> QuarantineEntry:
        """Return one of a job's entries, as `list` has it. For its evidence, use `show`."""
        return self._find(Selection(job_id, unit, stage, token))[1]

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
        log, entry = self._find(Selection(job_id, unit, stage, token))
        attempts = [*attempts_of(log, entry)]
        original = attempts[0].input if attempts else None
        return EntryReport(
            **dict(entry),
            diagnosis=diagnosis(entry),
            input=attempts[-1].input if attempts else None,
            failures=attempts,
            notes=self.notes(entry.fingerprint),
            changes=changes_in_force(log, self._operator.definitions, entry.place, original),
        )

    def retry(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        stage: str | None = None,
        token: str | None = None,
        queue: str | None = None,
        original: bool = False,
        reason: str = "",
        dry_run: bool = False,
    ) -> Released:
        """Try what failed again, with a fresh set of attempts.

        Without `unit` or `token`, this retries all of the job's entries, or all in `stage`. If
        there are several, it leaves out any whose cause is `outcome_unknown`, because that unit
        may already have had its effect. Retry such an entry by its `unit` or `token`.

        Args:
            queue: move the job to this Celery queue from now on. This also moves a job that has
                been retried already, and still waits in another queue.
            original: drop any patch, and run the unit on the input that its source gives.

        Returns:
            The result for one entry. Its `others` has the rest, and its `left` names any that were
                left out.

        Example:
            ```python
            lz.quarantine.retry(job_id, reason="the fix is deployed")
            lz.quarantine.retry(other_id, queue="large-memory")
            ```
        """
        options = Options(reason, queue=queue, original=original)
        return self._act("retry", Selection(job_id, unit, stage, token), options, dry_run)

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
        return self._act("skip", Selection(job_id, unit, stage, token), Options(reason), dry_run)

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
        not possible here, a worker checks it. The result's `warning` names any fields that the
        patch drops or adds. `retry` with `original=True` takes a patch back.

        Args:
            input: the new input, as JSON data. For a step with several arguments, give a list.
            partial: change only some fields of the real input. `input` then maps the path of each
                field to its new value.

        Raises:
            Refused: the input does not fit the unit, seems to misspell a field, or has masked or
                shortened text that was copied from `show`.

        Example:
            ```python
            lz.quarantine.patch(job_id, {"address.city": "Bern"}, partial=True)
            lz.quarantine.patch(other_id, "photos/0040-repaired.png")
            ```
        """
        options = Options(reason, input, partial)
        return self._act("patch", Selection(job_id, unit, stage, token), options, dry_run)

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
        options = Options(reason, output)
        return self._act("supply", Selection(job_id, unit, stage, token), options, dry_run)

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
        return self._act("accept", Selection(job_id, None, stage, token), Options(reason), dry_run)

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
        return self._act("restart", Selection(job_id, unit, stage, token), Options(reason), dry_run)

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
        """Remove the entry of a unit that `on_poison="skip"` left out, or give a plain task up.

        The unit stays skipped. A plain task that was held now fails, and its errbacks are called.
        """
        return self._act("dismiss", Selection(job_id, unit, stage, token), Options(reason), dry_run)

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
                and does not stop the others: its result has the reason in `refused`. A retry of
                several entries refuses those whose cause is `outcome_unknown`.

        Example:
            ```python
            parked = lz.quarantine.select("retry", fingerprint="9c41")
            lz.quarantine.release("retry", parked, spread=60, reason="the provider is back")
            ```
        """
        options = Options(reason, value, partial, queue=queue, spread=spread)
        plan = Plan(
            self._operator,
            checked_verb(action, ENTRY_ACTIONS),
            [*map(Target.of, selection)],
            options,
        )
        return plan.carry_out(dry_run=dry_run)

    def _act(self, verb: ev.Verb, chosen: Selection, options: Options, dry_run: bool) -> Released:
        plan = plan_for_entries_of_job(self._operator, verb, chosen, options)
        return plan.carry_out(dry_run=dry_run)[0]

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
        log = self._catalog.view(job_id, token)
        fingerprint = self._failure_meant(log, Selection(None, unit, stage, token), fingerprint)
        if not text.strip():
            raise Refused("The note is empty.")
        at = datetime.now(UTC)
        note = Note(
            fingerprint=fingerprint,
            job_id=log.state.id,
            who=self._operator.who,
            at=at,
            text=storable(text),
        )
        if not dry_run:
            keep_note(self._catalog.store, note)
        return note

    def _failure_meant(self, log: Log, choice: Selection, fingerprint: str | None) -> str:
        def is_meant(entry: QuarantineEntry) -> bool:
            return choice.matches(entry) and fingerprint in (None, entry.fingerprint)

        job = log.state
        current = self._catalog.summary(job).entries
        if found := [*filter(is_meant, current)]:
            is_one_failure = len({entry.fingerprint for entry in found}) == 1
            return (found[0] if is_one_failure else choice.one(job, found)).fingerprint
        # Damage to a log parks its job without the record of a failure.
        if job.last_fingerprint and (choice, fingerprint) == (Selection(), None):
            return job.last_fingerprint
        past = past_entries(log)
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
        return read_notes(self._catalog.store, fingerprint)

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
        log, entry = self._find(Selection(job_id, unit, stage, token))
        return replay(self._dry_run(log, entry, pdb=pdb))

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
        log, entry = self._find(Selection(job_id, unit, stage, token))
        records = log.reader.flat_records()
        report = self.show(job_id, token=entry.token)
        return export(self._dry_run(log, entry), log, report, records, Path(folder), app)

    def _dry_run(
        self, log: Log, entry: QuarantineEntry, *, pdb: bool = False
    ) -> DryRun | TaskReplay:
        definitions = self._operator.definitions
        definition = definitions.get(entry.task)
        if definition and not entry.task_log:
            return DryRun(definition, log, entry.place, pdb=pdb)
        if definition:
            raise Refused(f"{entry.task} is a job now, and was a plain task. Retry it to start it.")
        if entry.task_log and definitions.app and (task := definitions.app.tasks.get(entry.task)):
            return TaskReplay(task, log, pdb=pdb)
        error = Refused(f"This needs the code of {entry.task}, which is not loaded here.")
        error.add_note("Name its app: lazaretto -A APP ...")
        raise error

    def _find(self, choice: Selection) -> tuple[Log, QuarantineEntry]:
        catalog = self._catalog
        log = catalog.view(choice.job_id or "", choice.token)
        entry = choice.one(log.state, catalog.summary(log.state).entries)
        return log if entry.log_id == log.state.id else catalog.view(entry.log_id), entry
