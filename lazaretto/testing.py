"""Help for users' own test suites. Nothing here needs Redis, S3 or a worker."""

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
from typing import Any, NamedTuple

from lazaretto.errors import UsageError
from lazaretto.local import targets
from lazaretto.model.events import Place
from lazaretto.model.summary import QuarantineEntry
from lazaretto.operations.client import Client
from lazaretto.quarantine.dry_run import Replayed
from lazaretto.quarantine.export import Case, dry_run_of
from lazaretto.quarantine.replay import replay
from lazaretto.quarantine.reports import diagnosis
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.clock import SkippingClock
from lazaretto.tasks.run.hooks import Hooks, between
from lazaretto.tasks.run.ownership import OwnedLog
from lazaretto.tasks.unit import current_unit
from lazaretto.worker.in_process import InProcessWorker
from lazaretto.worker.task import JobTask

__all__ = ["Trial", "check_resumes", "replay_export", "run_job"]

# The same in every run, so that runs can be compared.
_JOB_ID = "00000000-0000-4000-8000-000000000000"
_CREATED_AT = datetime.now(UTC)


class _InnerPoint(NamedTuple):
    """A moment inside a unit: the nth time that it passes `point` at `place`."""

    place: str
    point: str
    nth: int


@dataclass(frozen=True)
class Trial:
    """What came of running a job with `run_job`."""

    state: str
    # As the job's return annotation has it. None unless it has succeeded.
    result: Any
    # Why it failed, waits or is parked.
    why: str
    # The stage and number of every unit that was started, in order.
    units: list[tuple[str, int]]
    quarantine: list[QuarantineEntry]
    # Those whose function returned, which are the ones that can be crashed at.
    _returned: list[tuple[str, int]] = field(default_factory=list, repr=False)
    _inner_points: list[_InnerPoint] = field(default_factory=list, repr=False)


class _Crasher(Hooks):
    """Drops the run just after a unit's function has returned: its effects stay, unsaved."""

    def __init__(self, crash_at: object) -> None:
        super().__init__()
        self.crash_at = crash_at
        self.units = list[tuple[str, int]]()
        self.returned: list[tuple[str, int]] = []
        self.inner_points: list[_InnerPoint] = []
        self._passes = Counter[tuple[str, str]]()
        self._lock = threading.Lock()

    def started(self, owned: OwnedLog) -> None:
        self._owned = owned

    def passed(self, place: Place, point: str) -> None:
        with self._lock:
            self._passes[key := (str(place), point)] += 1
            self.inner_points.append(here := _InnerPoint(*key, self._passes[key]))
        if self.crash_at == here:
            self.crash_at = None
            self._owned.suspend(None)

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def after() -> None:
            self.returned += ((unit.stage, unit.number) for unit in current_unit().batch)
            if any(self.crash_at in (u.number, (u.stage, u.number)) for u in current_unit().batch):
                self.crash_at = None
                self._owned.suspend(None)

        def before() -> None:
            self.units += ((unit.stage, unit.number) for unit in current_unit().batch)

        return between(before, fn, after)


def run_job(
    job: JobTask[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    crash_at: int | tuple[str, int] | None = None,
    answers: Mapping[str, Any] | None = None,
) -> Trial:
    """Run a job in this process, with no waits, until it ends or needs a person.

    A crash here unwinds the job, and leaves the process's memory as it is.

    Args:
        job: a function with `@lz.job`.
        args: its arguments.
        kwargs: its keyword arguments.
        crash_at: `(stage, unit)`, or a number for the first unit that has it. The job crashes once,
            when that unit has returned and is not yet saved.
        answers: for its reviews and for `wait_for`, by name.
    """
    return _run(job, args, kwargs, crash_at, answers or {})


def _run(
    job: JobTask[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    crash_at: object,
    answers: Mapping[str, Any],
) -> Trial:
    hooks = _Crasher(crash_at)
    # Without the job's code, or checking an answer would run that once more.
    client = Client.on_store(MemoryStore())
    log = Log(client.catalog.store, _JOB_ID, "test")
    log.append(job._describe(args, kwargs, _JOB_ID, {}), at=_CREATED_AT)
    worker = InProcessWorker(
        client.catalog, job.app, hooks=lambda: hooks, clock=SkippingClock(), answered=answers
    )
    worker.drive(_JOB_ID)
    reviews = client.reviews
    while _answer_one(client, answers):
        worker.drive(_JOB_ID)
    report = client.with_code(job.app).jobs.show(_JOB_ID)
    # A unit that saves by the clock need not come to the same saves twice.
    is_missed = hooks.crash_at is not None and not isinstance(crash_at, _InnerPoint)
    if is_missed and report.state == "succeeded":
        raise UsageError(
            f"crash_at={crash_at!r} is no unit that returns. Those are {hooks.returned[:9]}."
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


def check_resumes(
    job: JobTask[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    answers: Mapping[str, Any] | None = None,
    reset: Callable[[], object] = lambda: None,
    effects: Callable[[], object] = lambda: None,
) -> Trial:
    """Crash the job at every unit in turn, and raise `AssertionError` if one resume goes wrong.

    It is also crashed after every inner step, and before and after every save. Each resume must
    give the result of a clean run, which is returned, with the same units.

    Args:
        job: a function with `@lz.job`.
        args: its arguments.
        kwargs: its keyword arguments.
        answers: for its reviews and for `wait_for`, by name.
        reset: is called before each run.
        effects: returns what the job has changed outside itself, which must equal a clean run's.
    """
    __tracebackhide__ = True
    reset()
    clean = run_job(job, args, kwargs, answers=answers)
    expected = deepcopy(effects())
    if clean.state != "succeeded":
        raise AssertionError(f"Even without a crash, {job.name} is {clean.state}: {clean.why}")
    if not clean.units:
        raise AssertionError(f"{job.name} has no units, so a crash would lose all its work.")
    crashes: dict[object, str] = {e: f'stage "{e[0]}", unit {e[1]}' for e in clean._returned}
    crashes |= {e: f"{e.place}, {e.point} (number {e.nth})" for e in clean._inner_points}
    for place, where in crashes.items():
        reset()
        after = f"After a crash in {where}"
        try:
            trial = _run(job, args, kwargs, place, answers or {})
        except UsageError:
            raise AssertionError(
                f"{job.name} does not have the same stages on every run."
            ) from None
        if any(entry.cause == "outcome_unknown" for entry in trial.quarantine):
            continue  # as a unit that is not idempotent must be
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
    """Run an exported unit on today's code.

    Args:
        folder: the one that `lazaretto quarantine export` wrote.
    """
    folder = Path(folder).resolve()
    case = Case.model_validate_json((folder / "case.json").read_bytes())
    home = folder / case.working_folder
    with contextlib.chdir(home if home.is_dir() else "."):
        sys.path.extend({str((folder / case.import_root).resolve()), str(Path.cwd())} - {*sys.path})
        lz = targets.load(case.app)
        importlib.import_module(case.module)
        job = targets.find_job(lz, case.task)
        return replay(dry_run_of(folder, case, job._definition))
