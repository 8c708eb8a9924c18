"""Looking at any job, and pausing, resuming or cancelling it."""

import builtins
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from lazaretto.dispatch.reader import Found
from lazaretto.errors import Refused
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model.search import Listed, Search
from lazaretto.model.state import State
from lazaretto.model.summary import ENDINGS, by_creation
from lazaretto.operations.exports.outputs import StageOutputs
from lazaretto.operations.reports.audit import AuditReport, audit
from lazaretto.operations.reports.job import JobView
from lazaretto.operations.reports.models import JobReport, JobRow, result_of, row
from lazaretto.operations.reviews.questions import send_value
from lazaretto.quarantine.actions import Operator, OperatorCalls, Options
from lazaretto.quarantine.dry_run import with_value
from lazaretto.quarantine.patches import with_changes
from lazaretto.quarantine.plan import Plan, Target, checked_verb, plan_for_job, plan_for_jobs
from lazaretto.quarantine.reports import Released
from lazaretto.quarantine.selection import Selection
from lazaretto.quarantine.steering import STATES_THAT_ALLOW
from lazaretto.storage.backends.memory import OverlayStore
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.fork import fork
from lazaretto.tasks.earlier_work.redo_plan import PlannedRedo
from lazaretto.tasks.earlier_work.redo_preview import RedoPreview

# The `output` of a fork that is given none. `None` is an output like any other.
UNCHANGED: Any = object()


class Jobs(OperatorCalls):
    """Inspect and control the jobs in the store. You get it as `lz.jobs`.

    These parameters mean the same in every method:

    - `job_id`: the job's id, or a prefix that no other id has. If no job has it, the method
      raises `UnknownJob`.
    - `reason`: why you take the action. It is stored with your name and the time.
    - `dry_run`: check that the action is allowed, and change nothing.

    An action is stored by the time that its method returns, and survives any crash. If the job's
    state does not allow it, the method raises `Refused`. Both errors are in `lazaretto.errors`.

    Example:
        ```python
        job = lz.jobs.show(result.id)
        print(job.state, job.progress.done, job.progress.total)
        lz.jobs.pause(job.id, reason="database maintenance")
        ```
    """

    def list(self, state: State | None = None) -> list[JobRow]:
        """List jobs with their results, oldest first.

        This reads each job's log from the store. With many jobs, `recent` is faster.

        Args:
            state: list only the jobs in this state, such as `"running"`.
        """
        is_live = state in STATES_THAT_ALLOW["cancel"]
        ids = self._catalog.ids("live") if is_live else self._catalog.job_ids()
        logs = (log for log in self._catalog.views(ids) if log.state.is_listed)
        seen = ((self._catalog.summary(log.state), log) for log in logs)
        found = [(job, result_of(log)) for job, log in seen if state in (None, job.state)]
        found.sort(key=lambda each: by_creation(each[0]))
        return [row(job, result=result) for job, result in found]

    def recent(self, state: State | None = None) -> builtins.list[JobRow]:
        """List all unfinished jobs and up to 1,000 of the latest ended ones, newest first.

        The list comes from Redis, and leaves `result` empty. While Redis cannot give it, this reads
        the whole store.

        Args:
            state: list only the jobs in this state, such as `"running"`.
        """
        jobs = sorted(self._operator.channel.reader().recent(), key=by_creation, reverse=True)
        return [row(job) for job in jobs if job.is_listed and state in (None, job.state)]

    def show(self, job_id: str, *, at: int | None = None) -> JobReport:
        """Return one job's arguments, state, stages and result.

        Args:
            at: the number of a record in the job's log. With it, you get the job as it was just
                after that record.

        Raises:
            Refused: the log has no record `at`.
        """
        return JobView(self._operator, job_id, at).report

    def fork(
        self,
        job_id: str,
        stage: str,
        *,
        unit: int = 1,
        output: Any = UNCHANGED,
        reason: str = "",
        dry_run: bool = False,
    ) -> str:
        """Start a new job that goes on from one unit of another job.

        The new job has a copy of every output before that unit, and new idempotency keys. It runs
        the current code, without the original's callbacks. It is stored by the time that this
        returns. The original may be in any state, and is not changed.

        Args:
            stage: the name of the stage to start in.
            unit: the number of the unit to start at, counted from 1.
            output: JSON data to use as that unit's output. Without it, the unit runs again.

        Returns:
            The new job's id. After a dry run, no job has that id.

        Raises:
            Refused: the job has not reached that unit, or `output` does not fit it.

        Example:
            ```python
            new_id = lz.jobs.fork(job_id, "draft", reason="try the new prompt")
            print(lz.jobs.show(new_id).state)
            ```
        """
        log = self._catalog.view(job_id)
        if log.state.task_id:
            raise Refused(
                f"Task {log.state.task_id} is a plain task, and only a job can be forked."
            )
        why = storable(reason)
        new = _log_like(self._operator, log, dry_run=dry_run)

        def supply(place: ev.Place) -> ev.Action:
            action = self._operator.new_action("supply", reason, place=place)
            return with_value(self._operator.definitions, new, action, output, dry_run=False)[0]

        unstarted = fork(log, new, stage, unit, None if output is UNCHANGED else supply, why)
        if not dry_run:
            log.reader.add_fork(new.state.id)
            self._operator.start(new, unstarted)
        return new.state.id

    def redo(
        self,
        job_id: str,
        stage: str | None = None,
        *,
        keys: Sequence[str] = (),
        reason: str = "",
        dry_run: bool = False,
    ) -> str:
        """Start a new job that runs only some units of an ended job again.

        By default those are the units that were skipped or never finished, in the job and in its
        children. Whatever depends on them runs too, and all other outputs are copied. The new job
        runs the current code, and is stored by the time that this returns.

        Args:
            stage: run this whole stage again or, with `keys`, only those units of it.
            keys: the keys of the units to run again. They need `stage` only if several unrelated
                maps have the same key.

        Returns:
            The new job's id, or `""` after a dry run.

        Raises:
            Refused: the job has not ended, has no such stage or key, or has nothing to redo.

        Example:
            ```python
            lz.jobs.redo(job_id)  # the units that were skipped
            lz.jobs.redo(job_id, "enrich", keys=["17", "40"])  # two outputs that were wrong
            ```
        """
        planned = PlannedRedo(self._catalog.view(job_id), stage, keys)
        return "" if dry_run else start_redo(self._operator, planned, reason)

    def preview_redo(
        self, job_id: str, stage: str | None = None, *, keys: Sequence[str] = ()
    ) -> RedoPreview:
        """Tell which units a `redo` would run, and what they cost last time. Changes nothing.

        Args:
            stage: as for `redo`.
            keys: as for `redo`.

        Raises:
            Refused: `redo` would be refused.
        """
        return PlannedRedo(self._catalog.view(job_id), stage, keys).preview()

    def audit(self, job_id: str) -> AuditReport:
        """Return what a job, its child jobs and its forks decided, and check their logs.

        Every record is read and checked against the hash chain. Damage raises nothing: see the
        report's `intact`.
        """
        return audit(self._catalog, job_id)

    def log(self, job_id: str, *, after: int = 0, skim: bool = False) -> Iterator[dict[str, Any]]:
        """Yield the records of a job's log as dicts, oldest first.

        Each has `seq` (its number), `at`, `kind` and the fields of its kind. The record of a patch
        also has `changes`. A record that cannot be read has the kind `"unreadable"`.

        Args:
            after: start after the record with this number.
            skim: leave out the middle of each series of ordinary checkpoints, which makes a long
                log much faster to read.
        """
        log = self._catalog.view(job_id)
        yield from with_changes(
            log, self._operator.definitions, log.reader.flat_records(after, skim=skim)
        )

    def outputs(self, job_id: str, stage: str) -> Iterator[dict[str, Any]]:
        """Iterate over the outputs that a stage has stored so far, in the order of its units.

        The job may be in any state. Skipped units are left out.

        Args:
            stage: the stage's name.

        Returns:
            A dict for each unit, with its number as `unit`, its `key`, and its `output` as JSON
                data.

        Raises:
            Refused: the job has not reached that stage.

        Example:
            ```python
            for row in lz.jobs.outputs(job_id, "resize"):
                print(row["key"], row["output"])
            ```
        """
        return StageOutputs(self._catalog.view(job_id), stage).all()

    def pause(self, job_id: str, *, reason: str = "", dry_run: bool = False) -> JobRow:
        """Pause a job, with its shards and children, until `resume`. It holds no worker meanwhile.

        A running job first finishes its current unit. This waits up to 3 seconds for that, so the
        job that it returns may still be running.

        Raises:
            Refused: the job is already paused, is parked or has ended.
        """
        return self._act("pause", job_id, Options(reason), dry_run)

    def resume(
        self,
        job_id: str,
        *,
        budget: float | None = None,
        pilot: int | None = None,
        queue: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> JobRow:
        """Let a paused job go on from its next unit, with any shards and children that are paused.

        Args:
            budget: how many more US dollars the job may spend. By default, a job that has spent
                its budget may spend as much again.
            pilot: after a pilot, run only so many more units, and pause again.
            queue: move the job to this Celery queue from now on. With it, the job may also be one
                that is queued.

        Raises:
            Refused: neither the job nor any of its children is paused. For a parked job, use
                `lz.quarantine.retry`.
        """
        options = Options(reason, queue=queue, budget=budget, pilot=pilot)
        return self._act("resume", job_id, options, dry_run)

    def send(
        self, job_id: str, name: str, value: Any, *, reason: str = "", dry_run: bool = False
    ) -> JobRow:
        """Give a job the value that its `job.wait_for(name)` returns.

        The job need not have reached the `wait_for` yet. The value is stored by the time that this
        returns, and sending the same value again is harmless.

        Args:
            name: the name that the job gives to `wait_for`.
            value: JSON data, or a pydantic model.

        Raises:
            Refused: another value has been sent under that name, the wait has timed out, or the
                job has ended without one.

        Example:
            ```python
            # In the job: payment = job.wait_for("payment")
            lz.jobs.send(job_id, "payment", {"amount": 120})
            ```
        """
        log = self._catalog.view(job_id)
        send_value(self._operator, log, name, value, reason, dry_run=dry_run)
        return row(self._catalog.summary(log.view().state))

    def cancel(self, job_id: str, *, reason: str = "", dry_run: bool = False) -> JobRow:
        """End a job as `cancelled`. Its errbacks fire once, and its outputs stay readable.

        On the prefork pool a running unit is killed, and on other pools it finishes first. This
        waits up to 3 seconds for that, so the job that it returns may still be running. The id of a
        shard cancels the whole job that it works for.

        Raises:
            Refused: the job has already ended.
        """
        return self._act("cancel", job_id, Options(reason), dry_run)

    def select(
        self, action: ev.Verb, *, task: str | None = None, state: State | None = None
    ) -> builtins.list[str]:
        """Return the ids of the jobs whose state allows an action, oldest first, for `steer`.

        Args:
            action: `"pause"`, `"resume"` or `"cancel"`.
            task: select only the jobs of the task with this full name.
            state: select only the jobs in this state.
        """
        plan = plan_for_jobs(self._operator, action, Selection(task=task, state=state), Options())
        return [target.job_id for target in plan.covered]

    def steer(
        self,
        action: ev.Verb,
        job_ids: Sequence[str],
        *,
        state: State | None = None,
        budget: float | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> builtins.list[Released]:
        """Pause, resume or cancel several jobs. Resumed jobs go back to work five a second.

        Args:
            action: `"pause"`, `"resume"` or `"cancel"`.
            job_ids: the jobs' ids, such as those from `select`.
            state: refuse each job that is no longer in this state.
            budget: as for `resume`, for each job.

        Returns:
            One result for each id. A job that is unknown or refused raises nothing and does not
                stop the others: its result has the reason in `refused`.

        Example:
            ```python
            ids = lz.jobs.select("pause", task="tasks.enrich")
            lz.jobs.steer("pause", ids, reason="the provider is down")
            ```
        """
        verb = checked_verb(action, STATES_THAT_ALLOW)
        options = Options(reason, budget=budget, state=state)
        plan = Plan(self._operator, verb, [*map(Target, job_ids)], options)
        return plan.carry_out(dry_run=dry_run)

    def _act(self, verb: ev.Verb, job_id: str, options: Options, dry_run: bool) -> JobRow:
        [done] = plan_for_job(self._operator, verb, job_id, options).carry_out(dry_run=dry_run)
        return row_after(self._operator, done)


def start_redo(operator: Operator, planned: PlannedRedo, reason: str) -> str:
    """Store and send the job that carries out a redo, and return its id."""
    new = _log_like(operator, planned.old)
    planned.start(new, operator.start, storable(reason))
    return new.state.id


def _log_like(operator: Operator, old: Log, *, dry_run: bool = False) -> Log:
    """Return an empty log for a fork or a redo of `old`."""
    store = OverlayStore(operator.catalog.store) if dry_run else operator.catalog.store
    version = operator.definitions.version_of(old.state.task)
    return Log(store, str(uuid.uuid4()), operator.who, version)


def row_after(operator: Operator, done: Released) -> JobRow:
    """Return a job as an action has left it, though a worker may have taken it since."""
    job = operator.channel.reader().summary(operator.catalog.view(done.job_id).state)
    return row(job, state=done.state)


def find_jobs(
    operator: Operator,
    search: Search,
    offset: int = 0,
    limit: int | None = None,
    *,
    hurry: bool = False,
) -> Found[JobRow]:
    """Return one page of a search. With `hurry`, answer soon, and say what may be missing."""
    reader = operator.channel.reader()
    code_of = operator.definitions.get
    return reader.find(search, code_of, offset, limit, hurry=hurry, keep=_listed_row)


def _listed_row(listed: Listed) -> JobRow:
    job, details = listed
    return row(
        job,
        progress=details.progress or job.progress,
        skipped=details.skipped or job.skipped,
        args=details.args,
        kwargs=details.kwargs,
        **({"result": details.result} if details.has_result else {}),
    )


def with_results(operator: Operator, jobs: list[JobRow]) -> list[JobRow]:
    """Fill in, from the jobs' logs, the results that are too large or too secret for a row."""
    lacking = (j.id for j in jobs if j.state in ENDINGS and "result" not in j.model_fields_set)
    results = {log.state.id: result_of(log) for log in operator.catalog.views(lacking)}
    return [
        job.model_copy(update={"result": results[job.id]}) if job.id in results else job
        for job in jobs
    ]
