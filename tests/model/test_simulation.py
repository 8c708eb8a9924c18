"""The promises, under every order of events that Hypothesis finds."""

from collections import Counter

import pytest
from hypothesis.errors import FlakyFailure
from simulation import World, explore
from simulation_of_effects import WorldOfEffects

from lazaretto.model import rules
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.log import writer as log_module


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(log_module, "SNAPSHOT_EVERY", 5)


def test_the_promises_hold():
    explore(World, 120)


def test_without_the_fence_they_do_not():
    class Overwriting(MemoryStore):
        def create(self, key, data):
            self.delete(key)
            return super().create(key, data)

    class Unfenced(World):
        new_store = Overwriting

        def teardown(self):
            while self.busy():
                self.a_worker_dies(0)

    with pytest.raises(AssertionError, match=r"history was rewritten|a stale worker wrote"):
        explore(Unfenced, 500)


@pytest.mark.long
def test_without_the_cap_they_do_not(monkeypatch):
    charge = rules.charge

    def never_park(*args, **options):
        return charge(*args, **options).model_copy(update={"verdict": "retry"})

    monkeypatch.setattr(rules.exceptions, "charge", never_park)
    with pytest.raises(AssertionError, match="the cap was passed"):
        explore(World, 1000)


def what_breaks(world):
    """Hypothesis wraps a failure that it cannot bring about a second time."""
    with pytest.raises((AssertionError, FlakyFailure)) as raised:
        explore(world, 500)
    return repr(getattr(raised.value, "exceptions", raised.value))


def test_they_hold_for_inner_steps_effects_waits_and_requests():
    class Counting(WorldOfEffects):
        met = Counter()

    explore(Counting, 30)
    kinds = {"saved", "step", "intent", "halved", "waiting", "woken", "refused", "action"}
    causes = {"exception", "worker_lost", "outcome_unknown"}
    assert Counting.met.keys() >= kinds | causes | {"alone", "cut off"}


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_without_intents_an_effect_is_repeated(monkeypatch):
    monkeypatch.setattr(rules, "needs_intent", lambda state, place, once: False)
    assert "an effect was repeated" in what_breaks(WorldOfEffects)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_without_isolation_a_job_is_parked_beside_others(monkeypatch):
    monkeypatch.setattr(rules, "leave_to_be_alone", lambda state, intent: None)
    assert "beside others" in what_breaks(WorldOfEffects)
