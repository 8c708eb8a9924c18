"""Running a user's job with a real kill in it, apart from all other jobs.

It has its own worker, its own queue and its own corner of the store, and so its own keys in Redis.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from lazaretto.app import Lazaretto
from lazaretto.dispatch.results import outages
from lazaretto.errors import LazarettoError, Refused
from lazaretto.local.drill_report import DrillReport, observe
from lazaretto.local.drill_worker import Plan, Trace, first_after
from lazaretto.local.home import Home
from lazaretto.local.stack import LocalStack
from lazaretto.model import events as ev
from lazaretto.operations.client import Client
from lazaretto.operations.jobs import UNCHANGED
from lazaretto.operations.reports import JobReport
from lazaretto.operations.reviews import Review
from lazaretto.quarantine.reports import diagnosis
from lazaretto.storage.backends.prefixed import PrefixedStore
from lazaretto.storage.backends.urls import open_store
from lazaretto.storage.log.rows import rows
from lazaretto.tasks.definition import Definitions
from lazaretto.worker.wiring import check_servers, connect


class Drill:
    """With no store set, it uses one in `home`, and a Redis of its own."""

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
            turn = definition.turn(created.task, created.call) if definition else None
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
        """Its own and its descendants', and not those that an earlier run has left open."""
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
