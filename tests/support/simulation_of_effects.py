"""The state machine, on a job with inner steps, effects that must not repeat, waits and batches."""

from collections import Counter
from datetime import UTC, datetime
from functools import partial

from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule
from simulation import Faults

from lazaretto import current_unit
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.quarantine.actions import carry_out_requests
from lazaretto.storage.inbox import Inbox
from lazaretto.storage.log.sent_values import SentValue, SentValues

ORDERS = [1, 2]
OWNERS_ONLY = ("checkpoint", "inner", "intent", "waiting", "ended", "delivered")


class WorldOfEffects(Faults):
    """`met` counts what the logs of all examples have held."""

    met = Counter()

    def __init__(self):
        super().__init__()
        self.effects, self.requests, self.first_value = Counter(), 0, None

    def job(self, worker, job):
        paid = job.map("pay", partial(self._pay, worker), ORDERS, max_attempts=2)
        job.sleep("nap", 60)
        mailed = job.map("mail", partial(self._effect, "mail"), paid, idempotent=False)
        factor = job.wait_for("factor", returns=int)
        scaled = job.map("scale", partial(self._scale, factor), mailed, batch_size=2)
        return job.step("list", list, scaled, max_attempts=1)

    def _pay(self, worker, order):
        unit = current_unit()
        price = unit.step("quote", self._quote, worker, order)
        unit.save(price)
        return unit.step("charge", self._effect, "pay", price, idempotent=False)

    def _quote(self, worker, order):
        state = self.state()
        inside = state.saved_progress_of(ev.Place(part="unit", stage="pay", key=str(order)))
        if state.held_by(worker.name) and inside and "quote" in inside.steps:
            self.errors.append("a finished step ran again")
        if order in self.poison:
            raise ValueError("poison")
        return order * 10

    def _effect(self, stage, price):
        self.effects[stage, price // 10] += 1
        return price

    def _scale(self, factor, prices):
        if len(prices) > 1 or prices[0] // 10 + 2 in self.poison:
            raise ValueError("poison")
        return [price * factor for price in prices]

    @rule(steps=st.integers(4, 30))
    def all_goes_well_for_a_while(self, steps):
        for _ in range(steps):
            if self.busy():
                self.a_worker_goes_on(0, 1, False)
            elif self.state().phase == "queued":
                self.a_message_arrives_perhaps_late_or_twice(0)
            else:
                self.a_supervisor_judges()

    @rule(server=st.sampled_from(["Redis", "the store"]), steps=st.integers(1, 6))
    def a_worker_is_cut_off(self, server, steps):
        self.all_goes_well_for_a_while(steps)
        self.log().update(lambda s: rules.held_up(s, server) if s.phase == "running" else None)

    @rule(steps=st.integers(1, 5))
    def a_machine_is_lost_and_the_job_resumes(self, steps):
        while self.busy():
            self.a_worker_dies(0)
        for _ in range(2):
            self.a_supervisor_judges(stopping=False)
        self.a_message_arrives_perhaps_late_or_twice(0)
        if self.busy():
            self.a_worker_goes_on(0, steps, False)

    @rule(verb=st.sampled_from(["retry", "retry", "resume"]))
    def an_operator_acts(self, verb):
        super().an_operator_acts(verb)

    @rule(verb=st.sampled_from(["pause", "resume"]))
    def an_operator_leaves_a_request(self, verb):
        self.requests += 1
        request = ev.Action(action=verb, who="test", request=f"{self.requests:04}")
        Inbox(self.store).leave("job", request)
        carry_out_requests(self.log(), Inbox(self.store))

    @rule(value=st.integers(2, 3))
    def a_value_is_sent(self, value):
        sent = SentValue(name="factor", who="test", at=datetime.now(UTC), value=value)
        SentValues(self.log().reader).offer(sent)
        self.first_value = self.first_value or value

    @invariant()
    def the_log_explains_all_that_has_happened(self):
        assert not self.errors, self.errors
        owner, allowed, answered = None, Counter(), Counter()
        for record in self.records():
            event = record.event
            assert event.kind not in OWNERS_ONLY or record.by == owner.name, "a stale worker wrote"
            for each in ev.failures_in(event):
                if each.cause == "worker_lost" and each.verdict != "retry":
                    assert owner.is_alone, "a lost worker parked a job that ran beside others"
            if event.kind == "claimed":
                owner = next(each for each in self.workers if each.name == record.by)
            if event.kind == "action" and event.place:
                allowed[event.place.stage, event.place.unit] += 1
            answered[getattr(event, "request", None)] += 1
        assert all(n <= 1 + allowed[unit] for unit, n in self.effects.items()), (
            "an effect was repeated"
        )
        assert all(n == 1 for request, n in answered.items() if request)

    def a_snapshot_changes_nothing(self):
        folded = JobState(id="job")
        for record, data in zip(self.records(), self.stored(), strict=True):
            folded.apply(record, "", len(data))
        assert folded.model_dump(exclude={"hash"}) == self.state().model_dump(exclude={"hash"})

    def teardown(self):
        """Once the faults stop and the bug is fixed, the job ends as a plain loop would."""
        while self.busy():
            self.a_worker_dies(0)
        self.a_snapshot_changes_nothing()
        self.poison = set()
        self.a_value_is_sent(2)
        self.a_supervisor_judges()
        carry_out_requests(self.log(), Inbox(self.store))
        for _ in range(6):
            for verb in ("resume", "retry"):
                self.an_operator_acts(verb)
            self.all_goes_well_for_a_while(30)
        state = self.state()
        assert state.phase == "finished"
        assert state.ending.result.value == [order * 10 * self.first_value for order in ORDERS]
        for event in (each for record in self.records() for each in ev.within(record.event)):
            self.met[getattr(event, "cause", event.kind)] += 1
            if event.kind == "released" and (event.alone or "cannot reach" in event.why):
                self.met["alone" if event.alone else "cut off"] += 1
