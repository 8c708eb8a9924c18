"""A Hypothesis state machine around the real log, unit loop and rules.

Each worker is a thread that runs the real job function, one write to the store at a time, when
Hypothesis says so. In between, supervisors judge (wrongly, too), operators act and workers die.
"""

import threading
from collections import Counter
from functools import cache, partial
from unittest.mock import patch

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from lazaretto import current_unit
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model import records, rules
from lazaretto.quarantine.actions import take_action
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definition
from lazaretto.tasks.options import JobOptions
from lazaretto.tasks.run.hooks import Hooks, SkippingClock
from lazaretto.tasks.run.ownership import Suspended

UNITS, CAP = 4, 3


class Worker:
    """Also the store as this worker sees it."""

    def __init__(self, world, dispatch):
        self.world, self.name = world, f"w{len(world.workers)}"
        self.dead = self.done = self.lose_reply = False
        self._turn, self._yielded = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._live, args=(dispatch,), daemon=True).start()
        self._yielded.acquire()

    def __getattr__(self, name):
        return getattr(self.world.store, name)

    def create(self, key, data):
        if not self.dead:
            self._yielded.release()
            self._turn.acquire()
        if self.dead:
            raise Suspended
        return self.world.store.create(key, data) and not self.lose_reply

    def step(self):
        self._turn.release()
        self._yielded.acquire()

    def _live(self, dispatch):
        try:
            log = Log(self, "job", self.name).load()
            owner = ev.Owner(lease=self.name, run=self.name, worker=self.name, pid=0)
            claim = ev.Claimed(owner=owner, policy=ev.Policy(max_attempts=CAP))
            self.is_alone = rules.isolation(log.state) is rules.Isolation.ALONE
            if log.update(lambda state: claim if rules.claimable(state, dispatch) else None):
                self._work(log)
        except Suspended:
            pass
        except BaseException as error:
            self.world.errors.append(error)
        finally:
            self.done = True
            self._yielded.release()

    def _work(self, log):
        definition = Definition(self._job, JobOptions(max_attempts=CAP))
        if not log.state.ending:
            self._run(log, definition, lambda run: definition.call(run, ev.Call()))
        if log.state.ending and log.state.held_by(self.name):
            self._run(log, definition, lambda run: ev.Delivered())

    def _job(self, job):
        return self.world.job(self, job)

    def _run(self, log, definition, work):
        hooks = Hooks()
        hooks.is_alone, hooks.clock = self.is_alone, self.world.clock
        definition.run(log, hooks, 0, Masker(), work)


class Faults(RuleBasedStateMachine):
    """What can happen to any job. A subclass has the job, and what must hold of it."""

    new_store = MemoryStore

    def __init__(self):
        super().__init__()
        self.store, self.workers, self.errors = self.new_store(), [], []
        self.seen, self.clock = [], SkippingClock()
        self._loaded, self._loaded_from, self._decode = None, None, cache(records.decode)
        self.poison, self.ever_poison, self.messages = set(), set(), [1]
        Log(self.store, "job", "client").append(ev.Created(id="job", task="t"))

    def log(self):
        """Return the log as it is loaded from the store, which is done anew after each write."""
        if (objects := self.store.objects()) != self._loaded_from:
            self._loaded, self._loaded_from = Log(self.store, "job", "other").load(), objects
        return self._loaded

    def state(self):
        return self.log().state

    def stored(self):
        """Return each record's bytes."""
        reader = LogReader(self.store, "job")
        return [data for _, data in reader.fetch_range(1, reader.last_seq())]

    def records(self):
        return [self._decode(seq, data) for seq, data in enumerate(self.stored(), 1)]

    def busy(self):
        return [worker for worker in self.workers if not worker.done]

    def events(self, kind):
        return [record for record in self.records() if record.event.kind == kind]

    @initialize(poison=st.sets(st.integers(1, UNITS), max_size=2))
    def plant(self, poison):
        self.poison, self.ever_poison = poison, set(poison)

    @precondition(lambda self: len(self.busy()) < 3)
    @rule(age=st.sampled_from([0, 0, 0, 1, 2]))
    def a_message_arrives_perhaps_late_or_twice(self, age):
        self.messages.append(self.state().since)
        self.workers.append(Worker(self, self.messages[max(0, len(self.messages) - 1 - age)]))

    @precondition(busy)
    @rule(which=st.integers(0, 2), steps=st.integers(1, 4), lose_reply=st.booleans())
    def a_worker_goes_on(self, which, steps, lose_reply):
        worker = self.busy()[which % len(self.busy())]
        worker.lose_reply = lose_reply
        for _ in range(steps):
            if not worker.done:
                worker.step()

    @precondition(busy)
    @rule(which=st.integers(0, 2))
    def a_worker_dies(self, which):
        worker = self.busy()[which % len(self.busy())]
        worker.dead = True
        worker.step()

    @rule(stopping=st.booleans())
    def a_supervisor_judges(self, stopping=True):
        def decide(state):
            if state.phase == "running":
                return rules.worker_lost(state, 0, was_stopping=stopping)
            if state.phase == "waiting":
                self.clock.sleep(state.wait.seconds or 0)
                return ev.Woken()
            return None

        self.log().update(decide)

    @rule(verb=st.sampled_from(["retry", "skip", "resume"] * 3 + ["pause", "cancel"]))
    def an_operator_acts(self, verb):
        log = self.log()
        places = [each.place for each in log.state.parked] if verb in ("retry", "skip") else [None]
        for place in places:
            take_action(log, ev.Action(action=verb, who="test", place=place))

    @invariant()
    def history_is_only_added_to(self):
        now = self.stored()
        assert now[: len(self.seen)] == self.seen, "history was rewritten"
        self.seen = now


class World(Faults):
    """A map of plain units, and a step."""

    def __init__(self):
        super().__init__()
        self.starts, self.keys = [], set()

    def job(self, worker, job):
        squares = job.map("square", partial(self._unit, worker), range(1, UNITS + 1))
        return job.step("list", list, squares)

    def _unit(self, worker, number):
        if (state := self.state()).held_by(worker.name):
            settled = state.stages["square"].cursor.unit if state.stages else 0
            self.starts.append((number, settled))
            self.keys.add((number, current_unit().idempotency_key))
        if number in self.poison:
            raise ValueError("poison")
        return number * number

    @invariant()
    def a_resume_starts_at_the_next_unit_under_the_same_key(self):
        assert not self.errors, self.errors
        assert all(number == settled + 1 for number, settled in self.starts)
        assert len(self.keys) == len({number for number, _ in self.keys})

    @invariant()
    def only_the_owner_writes_and_no_loop_is_endless(self):
        owner, failures, lost = None, Counter(), 0
        for record in self.records():
            event = record.event
            if event.kind in ("checkpoint", "intent", "ended", "delivered"):
                assert record.by == owner, "a stale worker wrote"
            else:
                owner = record.by if event.kind == "claimed" else None
            for each in ev.failures_in(event):
                failures[each.place.id] += 1
                assert failures[each.place.id] <= CAP, "the cap was passed"
                fair = each.place.unit in self.ever_poison if each.cause == "exception" else lost
                assert fair, "a healthy place was charged"
            if event.kind == "checkpoint" and not event.is_only_mid_run:
                failures, lost = Counter(), 0
            if event.kind == "action" and event.place:
                del failures[event.place.id]
            lost += event.kind == "released" and event.suspect

    def teardown(self):
        """Once the faults stop and the bug is fixed, the job ends, with the right result."""
        while self.busy():
            self.a_worker_dies(0)
        self.poison = set()
        for _ in range(5):
            self.a_supervisor_judges()
            for verb in ("resume", "retry"):
                self.an_operator_acts(verb)
            self.a_message_arrives_perhaps_late_or_twice(0)
            while self.busy():
                self.a_worker_goes_on(0, 1, False)
        state = self.state()
        assert (state.phase, len(self.events("delivered"))) == ("finished", 1)
        actions = [record.event for record in self.events("action")]
        skipped = {(a.place.stage, a.place.unit) for a in actions if a.action == "skip"}
        if not any(action.action == "cancel" for action in actions):
            squares = [n * n for n in range(1, UNITS + 1) if ("square", n) not in skipped]
            assert state.ending.result.value == (None if ("list", 1) in skipped else squares)


def explore(world, examples):
    chosen = settings(
        max_examples=examples,
        stateful_step_count=40,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    # Hypothesis would draw on the constants of all modules that are loaded. Its examples would then
    # change with every commit, and with the tests that have run before.
    with patch.object(providers, "_get_local_constants", Constants):
        run_state_machine_as_test(world, settings=chosen)
