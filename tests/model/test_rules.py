"""Rules that are quicker to try on a state than on a worker."""

import itertools

from inline import Bench

from lazaretto.model import events as ev
from lazaretto.model import rules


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
