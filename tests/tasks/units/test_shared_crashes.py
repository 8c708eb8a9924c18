"""Under real kills, the unit at fault is found among those that shared a call or a checkpoint."""

from collections import Counter
from itertools import pairwise

import pytest
from cases import long
from faults import fault, hold, kill_worker, segfault
from servers import wait_for
from shop import expected


@pytest.mark.parametrize(
    ("crash", "size", "bad"),
    [(segfault, 20, 27), long(segfault, 1000, 1437), long(kill_worker, 20, 27)],
)
def test_one_bad_row_in_a_batch_is_found_and_poisoned_alone(cluster, crash, size, bad):
    job = cluster.shop.batched.delay(3 * size, bad, fault(crash), batch_size=size, on_poison="skip")
    worker = cluster.start_worker()
    while wait_for(lambda w=worker: job.ready() or not w.alive, 150) and not job.ready():
        worker = cluster.start_worker()

    assert job.get(60) == expected(3 * size, without=[bad])
    calls = [(each["first"], each["size"]) for each in cluster.traced("batch")]
    if crash is kill_worker:
        singles = [(n, 1) for n in sorted([*range(size + 1, 2 * size + 1), bad, bad])]
        whole = [(size + 1, size)] * 2
        assert calls == [(1, size), *whole, *singles, (2 * size + 1, size)]
    else:
        crashed = [count for first, count in calls if first <= bad < first + count]
        assert (crashed[0], crashed[-3:]) == (size, [1, 1, 1])
        assert all(now <= (was + 1) // 2 for was, now in pairwise(crashed))
        assert len(calls) <= 6 + 2 * size.bit_length()
        spans = [range(first, first + count) for first, count in calls]
        passed = [n for span in spans if bad not in span for n in span]
        assert passed == [n for n in range(1, 3 * size + 1) if n != bad]
    [entry] = cluster.json("quarantine", "list")
    assert (entry["unit"], entry["attempts"], entry["status"]) == (bad, 3, "skipped")
    cluster.redis.client.flushall()
    wait_for(cluster.dispatcher.rebuild.complete)
    cluster.cli("quarantine", "dismiss", "--all", "--yes")
    assert (cluster.lz.quarantine.list(), cluster.lz.jobs.show(job.id).skipped) == ([], 1)


AUTO = {"checkpoint": "auto", "checkpoint_after": 60_000}


def test_a_crash_among_unsaved_units_names_the_guilty_one_for_one_more_crash(shared):
    jobs = {
        "auto": shared.start(500, {300: fault(segfault)}, **AUTO),
        "threads": shared.start(40, {20: fault(segfault)}, pace=0.01, concurrency=8),
        "async": shared.start(40, {20: fault(segfault)}, pace=0.01, concurrency=8, awaited=True),
    }
    for kind, job in jobs.items():
        bad, units = (300, 500) if kind == "auto" else (20, 40)
        entry = shared.parked(job)
        assert (entry.unit, entry.cause, entry.input, entry.attempts) == (bad, "signal", bad, 3)
        assert "in segfault" in entry.failures[0].stack
        counted = shared.starts(job)
        assert (counted.pop(bad), max(counted.values()) <= 2) == (4, True)
        shared.lz.quarantine.skip(job.id)
        assert job.get(60) == expected(units, without=[bad])
    assert len(shared.records(jobs["auto"], "checkpoint")) < 8

    steps = shared.shop.steps.delay(50, {30: fault(segfault)})
    assert (shared.parked(steps).stage, shared.starts(steps)[30]) == ("step:30", 4)
    assert shared.lz.jobs.show(steps.id).units_done == 29
    assert len(shared.records(steps, "checkpoint")) == 1

    hung = shared.start(9, {5: fault(hold)}, concurrency=4, unit_timeout=0.5, max_attempts=1)
    assert (shared.parked(hung).unit, shared.parked(hung).cause) == (5, "timeout")


def test_what_was_done_past_a_slow_unit_survives_the_worker(cluster):
    worker = cluster.start_worker()
    job = cluster.start(300, {3: fault(hold)}, concurrency=4)
    wait_for(lambda: cluster.lz.jobs.show(job.id).units_done == 299)
    worker.kill()
    cluster.set("go")
    cluster.start_worker()
    assert job.get(60) == expected(300)
    assert cluster.starts(job) == Counter([*range(1, 301), 3])


@pytest.mark.long
def test_a_unit_that_takes_the_worker_down_is_found_among_unsaved_ones(cluster):
    job = cluster.start(60, {40: fault(kill_worker)}, max_attempts=1, **AUTO)
    for _ in range(2):
        cluster.start_worker().process.wait(60)
    cluster.start_worker()
    entry = cluster.parked(job)
    assert (entry.unit, entry.cause, cluster.starts(job)[40]) == (40, "worker_lost", 2)


def test_a_batch_whose_worker_was_lost_runs_again_whole(cluster):
    job = cluster.shop.batched.delay(2000, 1250, fault(kill_worker, times=1), batch_size=500)
    worker = cluster.start_worker()
    wait_for(lambda: not worker.alive)
    cluster.start_worker()
    assert job.get(60) == expected(2000)
    calls = [(each["first"], each["size"]) for each in cluster.traced("batch")]
    assert calls == [(first, 500) for first in (1, 501, 1001, 1001, 1501)]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_crash_on_the_fast_path_is_charged_to_its_unit(shared, concurrency):
    job = shared.shop.quick_squares.delay(5000, 4321, fault(segfault), concurrency=concurrency)
    entry = shared.parked(job)
    assert (entry.unit, entry.cause, entry.input, entry.attempts) == (4321, "signal", 4321, 3)
    shared.lz.quarantine.skip(job.id)
    assert job.get(60) == expected(5000, without=[4321])
