"""Runs a user's job with a real kill in it, apart from all other jobs, and reports what it saw.

It has its own worker, its own queue and its own corner of the store, and so its own keys in Redis.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from lazaretto.app import Lazaretto
from lazaretto.dispatch.results import outages
from lazaretto.errors import LazarettoError, Refused
from lazaretto.local.drill_worker import Plan, Seen, Trace, first_after
from lazaretto.local.home import Home
from lazaretto.local.stack import LocalStack
from lazaretto.model import events as ev
from lazaretto.model.summary import Derived
from lazaretto.operations.client import Client
from lazaretto.operations.jobs import UNCHANGED
from lazaretto.operations.reports.models import JobReport
from lazaretto.operations.reviews.questions import Review
from lazaretto.quarantine.reports import diagnosis
from lazaretto.storage.backends.urls import open_store
from lazaretto.storage.backends.wrappers import PrefixedStore
from lazaretto.storage.log.rows import rows
from lazaretto.tasks.definition import Definitions
from lazaretto.worker.wiring import check_servers, connect

# Work outside any stage counts against a job from this many seconds, and this share of its units'.
_NOTICEABLE_SECONDS = 0.5
_NOTICEABLE_SHARE = 0.25


class DrillReport(Derived):
    """What `lazaretto drill` found.

    Attributes:
        passed: whether the drill found no problem.
        task: the name of the job's task.
        state: the state in which the job ended.
        result: what the job returned.
        stage: the stage in which the worker was killed.
        killed_at: the number of the unit in which it was killed.
        resumed_stage: the stage of the first unit that ran after the kill.
        resumed_at: that unit's number.
        redone: how many units had finished before the kill and ran again.
        resume_seconds: all the time that the job ran after the kill.
        remaining_seconds: the part of that time in units that were still to do.
        equals_clean_run: with `--compare`, whether a run without a kill gave the same result.
        problems: why the drill failed.
        remarks: anything else worth knowing.
    """

    passed: bool
    task: str
    state: str
    result: Any = None
    stage: str | None = None
    killed_at: int | None = None
    resumed_stage: str | None = None
    resumed_at: int | None = None
    redone: int = 0
    resume_seconds: float | None = None
    remaining_seconds: float | None = None
    equals_clean_run: bool | None = None
    problems: list[str]
    remarks: list[str] = []


def observe(trace: list[Seen], saved: set[str]) -> dict[str, Any]:
    """Return what a drill's trace shows.

    `saved` are the units that the log held when the worker was killed.
    """
    at = next((number for number, each in enumerate(trace) if each.what == "kill"), None)
    if at is None:
        if any(each.what == "start" for each in trace):
            return {
                "problems": ["The job never came to the unit that the worker was to be killed in."]
            }
        return {
            "problems": [
                "No unit ran, so nothing is checkpointed: a crash would lose all the work."
            ]
        }
    before = trace[:at]
    kill = trace[at]
    after = trace[at + 1 :]
    finished = {unit for each in before if each.what == "end" for unit in each.units}
    begun = {unit for each in (*before, kill) for unit in each.units}
    first = next((each for each in after if (each.what, each.log) == ("start", kill.log)), None)
    redone = finished & {unit for each in after if each.what == "start" for unit in each.units}
    problems = []
    remarks = []
    if not first:
        problems.append("No unit ran after the kill.")
    elif first.units[0] not in begun:
        problems.append(
            f'The resume began at stage "{first.stage}", unit {first.numbers[0]}, which is not '
            "where the job was. Stage names and keys must be the same on every run."
        )
    if redone & saved or (redone and not kill.shares_checkpoints):
        problems.append(f"{len(redone & saved or redone)} units ran again after their checkpoints.")
    elif redone:
        remarks.append(f"{len(redone)} units ran again, since they were to share a checkpoint.")
    if not saved and not kill.shares_checkpoints:
        problems.append("Nothing was checkpointed before the kill. Split the work into more units.")
    elif not saved:
        remarks.append("No checkpoint was due before the kill. A larger input would show more.")
    remaining = _time_in_units(after, finished)
    work = _time_in_units(before, set()) + remaining
    outside = sum(each.outside for each in after)
    skipping = sum(each.source for each in after[: after.index(first) + 1]) if first else 0
    if skipping > max(_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE * work):
        problems.append(
            f"The resume spent {skipping:.1f} s in the source before its first unit, against "
            f"{work:.1f} s in all the job's units. Move work out of a generator and into the unit, "
            "or use a source that can seek."
        )
    if outside > max(_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE * work):
        problems.append(
            f"The resume spent {outside:.1f} s outside any stage, against {work:.1f} s in all the "
            "job's units. A crash loses that work: move it into job.step or job.map."
        )
    return {
        "stage": kill.stage,
        "killed_at": kill.numbers[0],
        "resumed_stage": first and first.stage,
        "resumed_at": first and first.numbers[0],
        "redone": len(redone),
        "resume_seconds": round(_time_in_runs(after), 3),
        "remaining_seconds": round(remaining, 3),
        "problems": problems,
        "remarks": remarks,
    }


def _time_in_runs(trace: list[Seen]) -> float:
    return sum(
        _between(each, following)
        for each, following in pairwise(trace)
        if each.part not in ("idle", "delivery")
    )


def _between(line: Seen, following: Seen) -> float:
    return max(0, following.at - line.at - following.starved)


def _time_in_units(trace: list[Seen], but_for: set[str]) -> float:
    """Return the time during which any unit was running, leaving out those in `but_for`."""
    seconds = 0.0
    running = set[str]()
    for each, following in pairwise(trace):
        if each.what == "start" and each.units[0] not in but_for:
            running.add(each.units[0])
        elif each.what == "end":
            running.discard(each.units[0])
        elif each.part == "idle":
            running.clear()
        seconds += _between(each, following) if running else 0
    return seconds


class Drill:
    """Runs one job with a real kill.

    With no store set, it uses one in `home`, and a Redis of its own.
    """

    def __init__(
        self, lz: Lazaretto, target: str, home: Home, say: Callable[[str], object], answer: Any
    ) -> None:
        self._lz = lz
        self._target = target
        self._home = home
        self._say = say
        self._answer = answer
        self._name = f"lazaretto-drill-{uuid.uuid4().hex[:12]}"
        self._borrows = bool(lz._settings.store)
        self._whole_store = open_store(lz._settings.store or home.store_url)
        self._folder = f"drills/{self._name}"
        corner = PrefixedStore(self._whole_store, self._folder)
        self._client = Client.on_store(corner).acting_as("drill")
        self._trace = Trace(home.path)
        self._saved = set[str]()
        self._remarks = list[str]()

    def run(self, created: ev.Created, plan: Plan, *, compare: bool) -> DrillReport:
        if self._borrows:
            check_servers(real := self._lz._wiring.dispatcher)
            definition = Definitions(real.app).get(created.task)
            turn = definition.exclusive_name(created.task, created.call) if definition else None
            if turn and (holder := real.catalog.turns.holder(turn)):
                raise Refused(f"{created.task} is exclusive, and job {holder} has not ended.")
        try:
            with LocalStack(
                self._home, self._target, self._say, drill=self._name, borrows=self._borrows
            ) as self._stack:
                return self._drill(created, plan, compare)
        finally:
            self._clear_up()

    def _drill(self, created: ev.Created, plan: Plan, compare: bool) -> DrillReport:
        self._stack.start_worker()
        job = self._once(created, plan)
        clean = None
        trace = self._trace.read()
        units = len({unit for each in trace for unit in each.units})
        if (
            units
            and plan.share is not None
            and not plan.stage
            and all(each.what != "kill" for each in trace)
        ):
            self._say(f"No stage tells its size, so that run has counted the {units} units. Again:")
            clean = job
            job = self._once(created, Plan(call=first_after(plan.share, units)))
            trace = self._trace.read()
        facts = observe(trace, self._saved)
        if job.state in ("failed", "cancelled") or job.stuck:
            why = diagnosis(job.quarantine[0]) if job.stuck else job.why
            facts["problems"].insert(0, f"The job did not succeed. It is {job.state}: {why}")
        elif job.state != "succeeded":
            self._remarks.append(f"It was followed only until it was {job.state}: {job.why}.")
        if compare and not facts["problems"]:
            self._say("A clean run, to compare with:")
            clean = clean or self._once(created, Plan())
            facts["equals_clean_run"] = (clean.state, clean.result) == (job.state, job.result)
            if not facts["equals_clean_run"]:
                facts["problems"].append(
                    f"A clean run is {clean.state}, with another result: {clean.result!r:.200}. "
                    "Its job.id, job.created_at and idempotency keys differ too."
                )
        facts["remarks"] = [*facts.get("remarks", []), *self._remarks]
        return DrillReport(
            passed=not facts["problems"],
            task=created.task,
            state=job.state,
            result=job.result,
            **facts,
        )

    def _once(self, created: ev.Created, plan: Plan) -> JobReport:
        job_id = str(uuid.uuid4())
        self._trace.begin(plan)
        self._client.submit(created.model_copy(update={"id": job_id}))
        armed = plan != Plan()
        while True:
            if armed and not self._trace.plan.exists() and self._stack.worker_has_exited():
                self._say("The worker has been killed with SIGKILL, and another one starts.")
                armed = False
                self._saved = {*self._checkpointed()}
            if not armed or self._trace.plan.exists():
                self._stack.tend()
            job = self._client.jobs.show(job_id)
            at_rest = (
                job.state not in ("queued", "running", "waiting")
                or job.stuck
                or self._reviews_of(job_id)
            )
            if at_rest and not self._help_on(job):
                return job
            time.sleep(0.1)

    def _help_on(self, job: JobReport) -> bool:
        """Do what a person would have to, if the drill can."""
        kill = next((each for each in self._trace.read() if each.what == "kill"), None)
        for entry in job.quarantine:
            if kill and (entry.cause, entry.stage, entry.unit) == (
                "outcome_unknown",
                kill.stage,
                kill.numbers[0],
            ):
                if self._remarks:
                    return False
                self._remarks.append(
                    "The unit is not idempotent, and was parked as it should be. "
                    "It had not begun, so it was retried."
                )
                self._client.quarantine.release("retry", [entry])
                return True
        reviews = self._client.reviews
        waiting = [
            each
            for each in self._reviews_of(job.id)
            if not each.refused and self._answer is not UNCHANGED
        ]
        for review in waiting:
            reviews.answer(review.job_id, self._answer)
        return bool(waiting)

    def _reviews_of(self, job_id: str) -> list[Review]:
        """Return the reviews of a job and its descendants, and none of an earlier run's."""
        family = [job_id]
        for each in family:
            family += (
                i for log in self._client.catalog.views([each]) for i in log.state.open_children
            )
        return [each for each in self._client.reviews.list() if each.job_id in family]

    def _checkpointed(self) -> Iterator[str]:
        catalog = self._client.catalog
        for log in catalog.views(catalog.ids("jobs")):
            for name, stage in log.state.stages.items():
                keys = [*stage.early, *(row.key for row in rows(log, name, outputs=False))]
                yield from (f"{log.state.public_id}/{name}/{key}" for key in keys)

    def _clear_up(self) -> None:
        try:
            try:
                if self._borrows:
                    self._clear_servers([*self._client.catalog.ids("jobs")])
            finally:
                self._whole_store.clear(self._folder)
        except LazarettoError as error:
            self._say(f"Some of the drill is left under {self._client.catalog.store.url}. {error}")

    def _clear_servers(self, job_ids: list[str]) -> None:
        app = self._lz.app
        cache = connect(app, self._lz._settings, self._client.catalog.store).dispatcher.cache
        with cache.redis() as client:
            for key in client.scan_iter(f"{cache.key()}*", 1000):
                client.delete(key)
        with outages("broker"), app.connection_for_write() as connection:
            queue = app.amqp.queues.add(self._name)(connection.default_channel)
            queue.declare()
            queue.delete()
            with suppress(NotImplementedError):
                for job_id in job_ids:
                    app.backend.forget(job_id)
