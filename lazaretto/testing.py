"""Test that your jobs resume correctly, without Redis, S3 or a worker.

This module is also available as the pytest fixture `lazaretto`.
"""

import contextlib
import importlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from lazaretto.errors import UsageError
from lazaretto.local import targets
from lazaretto.model import rules
from lazaretto.model.events import Evidence, Failure, Place, Requeued
from lazaretto.model.position import FIRST_CALL, InStep, Position
from lazaretto.model.summary import QuarantineEntry
from lazaretto.operations.client import Client
from lazaretto.quarantine.dry_run import Replayed, replay
from lazaretto.quarantine.export import Case, dry_run_of
from lazaretto.quarantine.reports import diagnosis
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.hooks import Hooks, SkippingClock, between
from lazaretto.tasks.run.ownership import FinalRecord, OwnedLog, Suspended
from lazaretto.tasks.unit import current_unit
from lazaretto.worker.in_process import InProcessWorker
from lazaretto.worker.task import JobTask

__all__ = ["Trial", "check_resumes", "replay_export", "run_job"]

# The same in every run, so that runs can be compared.
_JOB_ID = "00000000-0000-4000-8000-000000000000"
_CREATED_AT = datetime.now(UTC)


class _InnerPoint(NamedTuple):
    """A moment inside a unit: the nth time that it passes `point`, such as a save, at `place`."""

    place: str
    point: str
    nth: int


@dataclass(frozen=True)
class Trial:
    """The outcome of running a job with `run_job` or `check_resumes`.

    Attributes:
        state: The job's last state, such as `"succeeded"`, `"failed"`, `"waiting"` or
            `"quarantined"`.
        result: What the job returned, as its return annotation describes it. `None` unless the job
            succeeded.
        why: Why the job failed, is waiting or is parked.
        units: The stage name and number of each unit that was started, in order. A unit that ran
            twice is listed twice.
        quarantine: The job's quarantine entries, including those of skipped units.
    """

    state: str
    result: Any
    why: str
    units: list[tuple[str, int]]
    quarantine: list[QuarantineEntry]
    # The units whose function returned. Only those can be crashed at.
    _returned: list[tuple[str, int]] = field(default_factory=list, repr=False)
    _inner_points: list[_InnerPoint] = field(default_factory=list, repr=False)


class _Crasher(Hooks):
    """Notes the calls that a job makes, and crashes it once at `crash_at`.

    It keeps what a worker's slot would hold, and hands that to the rule that judges a real crash.

    Attributes:
        crash_at: Where the crash is still to come, or `None` once it has.
        verdict: The record that the crash has led to.
    """

    def __init__(self, crash_at: object) -> None:
        super().__init__()
        self.crash_at = crash_at
        self.verdict: Failure | Requeued | None = None
        self.units = list[tuple[str, int]]()
        self.returned: list[tuple[str, int]] = []
        self.inner_points: list[_InnerPoint] = []
        self._passes = Counter[tuple[str, str]]()
        self._lock = threading.Lock()

    def started(self, owned: OwnedLog) -> None:
        for counter in range(FIRST_CALL):  # Each run has a new slot.
            self.counters[counter] = 0
        self._owned = owned
        self._position: Position | None = None
        self._step: InStep | None = None
        self._death: rules.Death | None = None

    def moved(self, position: Position) -> None:
        self._position = position

    def entered_step(self, step: InStep | None) -> None:
        self._step = step

    def passed(self, place: Place, point: str) -> None:
        with self._lock:
            self._passes[key := (str(place), point)] += 1
            self.inner_points.append(here := _InnerPoint(*key, self._passes[key]))
        if self.crash_at == here:
            self._crash()

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def before() -> None:
            if self._death:  # A dead process starts no call, on any of its threads.
                raise Suspended
            self.units += ((unit.stage, unit.number) for unit in current_unit().batch)

        def after() -> None:
            self.returned += ((unit.stage, unit.number) for unit in current_unit().batch)
            if any(self.crash_at in (u.number, (u.stage, u.number)) for u in current_unit().batch):
                self._crash()

        return between(before, fn, after)

    def _crash(self) -> NoReturn:
        self.crash_at = None
        evidence = Evidence(detail="Its process was killed by a simulated crash.", signal="SIGKILL")
        counters = self.counters.tolist()
        self._death = rules.Death("signal", evidence, self._position, self._step, counters)
        self._owned.suspend(None)

    def unwound(self, final_record: FinalRecord) -> None:
        if self._death:
            log = self._owned.log
            self.verdict = rules.process_died(log.state, self._death, log.state.policy, luck=0)
            log.append(self.verdict)


def run_job(
    job: JobTask[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    crash_at: int | tuple[str, int] | None = None,
    answers: Mapping[str, Any] | None = None,
) -> Trial:
    """Run a job in this process until it ends or needs a person, with a simulated crash if asked.

    Checkpoints are kept in memory. Sleeps and the waits between retries take no time. A simulated
    crash has the consequences that it has on a worker: it uses one of the unit's attempts, or has
    a batch run again in halves. Unlike a real crash, it runs `finally` blocks and does not
    clear the process's memory.

    Args:
        job: A function decorated with `@lz.job`.
        args: The job's positional arguments.
        kwargs: The job's keyword arguments.
        crash_at: Where to crash once: `(stage, unit_number)`, or a number alone for the first unit
            that has it. The crash comes after the unit's function has returned, and before its
            output is stored.
        answers: Values for the job's `review` and `wait_for` stages, by stage name.

    Returns:
        The outcome. A job that fails or is parked raises nothing, so check `state`.

    Raises:
        UsageError: The job succeeded without reaching `crash_at`.

    Example:
        ```python
        trial = run_job(send_invoices, ["2024-05"], crash_at=("mail", 3))
        assert trial.state == "succeeded"
        assert trial.units.count(("mail", 3)) == 2
        ```
    """
    return _run(job, args, kwargs, _Crasher(crash_at), answers or {})


def _run(
    job: JobTask[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    hooks: _Crasher,
    answers: Mapping[str, Any],
    *,
    as_operator: bool = False,
) -> Trial:
    """Run the job.

    With `as_operator`, go on after a pilot, and retry a unit that the crash has left no attempt.
    """
    if isinstance(args, str):
        raise UsageError(f"A job's arguments go in a list. Pass [{args!r}] instead of {args!r}.")
    crash_at = hooks.crash_at
    # Without the job's code, or checking an answer would run that once more.
    client = Client.on_store(MemoryStore())
    log = Log(client.catalog.store, _JOB_ID, "test")
    log.append(job._describe(args, kwargs, _JOB_ID, {}), at=_CREATED_AT)
    worker = InProcessWorker(
        client.catalog, job.app, hooks=lambda: hooks, clock=SkippingClock(), answered=answers
    )
    worker.drive(_JOB_ID)
    reviews = client.reviews
    while _answer_one(client, answers) or (as_operator and _release_one(client)):
        worker.drive(_JOB_ID)
    report = client.with_code(job.app).jobs.show(_JOB_ID)
    # A unit that saves by the clock need not come to the same saves twice.
    is_missed = hooks.crash_at is not None and not isinstance(crash_at, _InnerPoint)
    if is_missed and report.state == "succeeded":
        raise UsageError(
            f"crash_at={crash_at!r} matches no unit that returned an output. Choose one that "
            f"did, as (stage, unit): {hooks.returned[:9]}."
        )
    result = None
    log = log.view()
    if log.state.ending and report.state == "succeeded":
        result = job._definition.codec.decode(log.reader.values.read(log.state.ending.result, 0))
    refusals = [each.refused for each in reviews.list() if each.refused]
    why = diagnosis(report.quarantine[0]) if report.stuck else " ".join(refusals) or report.why
    return Trial(
        report.state,
        result,
        why,
        hooks.units,
        report.quarantine,
        hooks.returned,
        hooks.inner_points,
    )


def _answer_one(client: Client, answers: Mapping[str, Any]) -> bool:
    for review in client.reviews.list():
        if review.stage in answers and not review.refused:
            client.reviews.answer(review.job_id, answers[review.stage])
            return True
    for log in client.catalog.views({_JOB_ID, *client.catalog.ids("live")}):
        if (name := log.state.wait and log.state.wait.sent) and name in answers:
            client.jobs.send(log.state.id, name, answers[name])
            return True
    return False


def _release_one(client: Client) -> bool:
    if client.catalog.summary(client.catalog.view(_JOB_ID).state).is_after_pilot:
        return bool(client.jobs.resume(_JOB_ID))
    # With no worker, only a simulated crash has this cause.
    for entry in client.quarantine.list():
        if entry.cause == "signal" and entry.status != "skipped":
            client.quarantine.retry(entry.job_id, stage=entry.stage, unit=entry.unit)
            return True
    return False


def check_resumes(
    job: JobTask[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    answers: Mapping[str, Any] | None = None,
    reset: Callable[[], object] = lambda: None,
    effects: Callable[[], object] = lambda: None,
) -> Trial:
    """Crash a job at every unit in turn, and check that each resume matches a run with no crash.

    The job is also crashed after every inner step, and before and after every `save`. It runs from
    the start for each crash, so give it a small input.

    A crash may use a unit's last attempt, as it does under `max_attempts=1`. If that parks or
    defers the unit, it is retried as an operator would retry it, and the check goes on. A crash
    after which `on_poison` skips the unit or raises counts as correct, and so does one that
    parks a unit with `idempotent=False` as `outcome_unknown`. After a `pilot=`, the job is resumed.

    Args:
        job: A function decorated with `@lz.job`.
        args: The job's positional arguments.
        kwargs: The job's keyword arguments.
        answers: Values for the job's `review` and `wait_for` stages, by stage name.
        reset: Called before each run, to undo the side effects of the run before.
        effects: Called after each run. It returns the job's side effects, such as the emails sent,
            which must equal those of the run with no crash.

    Returns:
        The outcome of the run with no crash.

    Raises:
        AssertionError: A run did not succeed, the job has no units, or a resume gave a different
            result, different units or different effects.

    Example:
        ```python
        def test_invoices_resume(outbox):
            check_resumes(send_invoices, ["2024-05"], reset=outbox.clear, effects=lambda: outbox)
        ```
    """
    __tracebackhide__ = True
    reset()
    clean = _run(job, args, kwargs, _Crasher(None), answers or {}, as_operator=True)
    expected = deepcopy(effects())
    if clean.state != "succeeded":
        raise AssertionError(f"Even without a crash, {job.name} is {clean.state}: {clean.why}")
    if not clean.units:
        raise AssertionError(
            f"{job.name} has no units, so a crash would lose all its work. Do the work in job.map "
            "or job.step."
        )
    crashes: dict[object, str] = {e: f'stage "{e[0]}", unit {e[1]}' for e in clean._returned}
    crashes |= {e: f"{e.place}, {e.point} (number {e.nth})" for e in clean._inner_points}
    for place, where in crashes.items():
        reset()
        after = f"After a crash in {where}"
        hooks = _Crasher(place)
        try:
            trial = _run(job, args, kwargs, hooks, answers or {}, as_operator=True)
        except UsageError:
            raise AssertionError(
                f"{job.name} does not have the same stages on every run. Keep times and random "
                "values out of stage names, or compute them in a step."
            ) from None
        if any(entry.cause == "outcome_unknown" for entry in trial.quarantine):
            continue  # as a unit that is not idempotent must be
        if isinstance(hooks.verdict, Failure) and hooks.verdict.verdict in ("skip", "raise"):
            continue  # as its `on_poison` asks
        if trial.state != "succeeded":
            raise AssertionError(f"{after}, the job is {trial.state}: {trial.why}")
        compared = {
            "result is": (trial.result, clean.result),
            "units are": (sorted({*trial.units}), sorted({*clean.units})),
            "effects are": (effects(), expected),
        }
        for what, (found, wanted) in compared.items():
            if found != wanted:
                raise AssertionError(f"{after}, the {what} {found!r:.500}, not {wanted!r:.500}.")
    return clean


def replay_export(folder: str | Path) -> Replayed:
    """Run an exported poison unit again with the current code, as a regression test.

    The unit runs in a child process, so a segfault does not end the test run.

    Args:
        folder: The folder that `lazaretto quarantine export` wrote.

    Returns:
        The outcome, with `passed`, `detail`, `cause`, `stack` and `output`.

    Example:
        ```python
        outcome = replay_export("tests/cases/bad-photo")
        assert outcome.passed, outcome.detail
        ```
    """
    folder = Path(folder).resolve()
    case = Case.model_validate_json((folder / "case.json").read_bytes())
    home = folder / case.working_folder
    with contextlib.chdir(home if home.is_dir() else "."):
        sys.path.extend({str((folder / case.import_root).resolve()), str(Path.cwd())} - {*sys.path})
        lz = targets.load(case.app)
        importlib.import_module(case.module)
        plain = lz.app.tasks.get(case.task) if case.place.part == "task" else None
        return replay(dry_run_of(folder, case, plain or targets.find_job(lz, case.task)))
