"""The jobs of a lost worker resume at once, and one that takes workers down is found among them."""

import pytest
from cases import long
from faults import fault, hold, kill_worker
from servers import wait_for
from shop import expected


def restart_until(cluster, worker, condition, slots):
    """Returns the last worker."""
    while not condition():
        wait_for(lambda w=worker: not w.alive or condition(), 120)
        worker = worker if worker.alive else cluster.start_worker(slots=slots)
    return worker


def test_all_resume_at_once_and_a_second_loss_is_charged_only_until_the_unit_is_done(cluster):
    jobs = [cluster.start(3, {2: fault(hold)}, max_attempts=3) for _ in range(4)]
    for losses in (1, 2):
        worker = cluster.start_worker(slots=4)
        cluster.wait_for_unit(2, times=4 * losses)
        worker.kill()
    cluster.start_worker(slots=4)
    cluster.wait_for_unit(2, times=9)
    # The others are turned away, and sent again each second.
    wait_for(lambda: cluster.workers[-1].output.count("] received") > 10)
    assert cluster.units().count(2) == 9
    cluster.set("go")
    for job in jobs:
        assert job.get(60) == expected(3)
        assert [(e["n"], e["attempt"]) for e in cluster.traced("unit", job)] == [
            (1, 1),
            (2, 1),
            (2, 1),
            (2, 2),
            (3, 1),
        ]


@pytest.mark.parametrize("attempts", [long(3), 2, long(1)])
def test_a_unit_that_kills_whole_workers_is_parked_and_its_neighbours_are_not(cluster, attempts):
    worker = cluster.start_worker(slots=4)
    slow = [cluster.start(2, pace=2, max_attempts=n) for n in (1, 2, 3)]
    cluster.wait_for_unit(1, times=3)
    killer = cluster.start(3, {2: fault(kill_worker)}, max_attempts=attempts)
    restart_until(cluster, worker, lambda: cluster.state(killer) == "quarantined", slots=4)

    entry = cluster.parked(killer)
    assert (entry.cause, entry.unit, entry.input, entry.attempts) == ("worker_lost", 2, 2, attempts)
    assert cluster.units(killer) == [1, *[2] * (attempts + 1)]
    assert [job.get(60) for job in slow] == [expected(2)] * 3


@pytest.mark.long
def test_one_killer_after_another_does_not_park_a_long_unit(cluster):
    worker = cluster.start_worker(slots=3)
    slow = cluster.start(1, pace=5, max_attempts=1)
    cluster.wait_for_unit(1)
    killers = [cluster.start(1, {1: fault(kill_worker)}, max_attempts=1) for _ in range(4)]

    def all_are_parked():
        return {*map(cluster.state, killers)} == {"quarantined"}

    restart_until(cluster, worker, all_are_parked, slots=3)
    assert slow.get(60) == expected(1)
    assert all(len(cluster.units(each)) <= 2 for each in killers)
