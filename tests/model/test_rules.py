"""Rules that are quicker to try on a state than on a worker."""

import itertools

import pytest
from inline import Bench

from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.position import Position


def test_a_job_that_keeps_shutting_its_worker_down_is_parked_in_the_end(lz):
    log = Bench(lz, int).log("test")
    for deaths in itertools.count(1):  # noqa: B007
        log.append(ev.Claimed(owner=ev.Owner(lease="", run="", worker="w", pid=0)))
        log.append(rules.worker_lost(log.state, 0, was_stopping=True))
        if log.state.parked:
            break
    assert deaths == rules.deaths.FREE_SHUTDOWNS + 4


def test_backoff_doubles_with_jitter_up_to_five_minutes():
    spans = [(rules.backoff(1, n, 0), rules.backoff(1, n, 1)) for n in (0, 1, 2, 9, 5000)]
    assert spans == [(0.5, 1), (1, 2), (2, 4), (150, 300), (150, 300)]


def test_an_outage_of_twenty_minutes_parks_nothing_but_an_endless_one_does(lz):
    log = Bench(lz, int).log()
    place = ev.Place(part="unit", stage="s", unit=1, key="1")
    waited = 0
    while log.state.phase != "quarantined":
        log.append(rules.put_off(log.state, place, ev.Evidence(detail=""), ev.Policy(), None, 0.5))
        waited += log.state.wait.seconds if log.state.wait else 0
    assert 3600 <= waited < 3900


@pytest.mark.parametrize("cause", ["signal", "exception"])
@pytest.mark.parametrize(
    ("place", "shared"),
    [
        (None, False),
        (ev.Place(part="source", stage="pay", unit=6), False),
        (ev.Place(part="unit", stage="pay", unit=5, key="17"), False),
        (ev.Place(part="unit", stage="pay", unit=6, key="97", last=6), True),
    ],
    ids=["no position", "its source", "the unit before", "its wait"],
)
def test_a_death_after_an_intent_parks_that_unit_wherever_the_run_was_last_seen(
    lz, cause, place, shared
):
    log = Bench(lz, int).log("test")
    log.append(ev.Claimed(owner=ev.Owner(lease="", run="", worker="w", pid=0)))
    unit = ev.Place(part="unit", stage="pay", unit=6, key="97")
    policy = ev.Policy(on_poison="skip", max_poisoned=10)
    position = place and Position(place=place, policy=policy, seq=log.state.seq, shared=shared)
    log.append(ev.Intent(place=unit, policy=policy, input=97, once=True))
    death = rules.Death(cause, ev.Evidence(detail="It died."), position)
    failure = rules.process_died(log.state, death, ev.Policy(), 0)
    assert (failure.place, failure.cause, failure.verdict) == (unit, "outcome_unknown", "park")
    assert failure.evidence.input == 97
