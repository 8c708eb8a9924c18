"""Saves and inner steps through real kills."""

import signal
from collections import Counter

import pytest
from faults import fault, hold, kill_worker, segfault, sigkill, sleep_long
from inner_jobs import NAMES
from servers import wait_for


def epochs(cluster, job):
    return [each["n"] for each in cluster.traced("epoch", job)]


def steps(cluster, job):
    return Counter(each["name"] for each in cluster.traced("step", job))


def plain_loop(count):
    return [[f"{name} {n}" for name in NAMES] for n in range(1, count + 1)]


def test_a_unit_that_saves_outlives_more_kills_than_it_has_attempts(shared):
    killed = (2, 3, 4, 5)
    job = shared.shop.training.delay(6, {n: fault(hold, until=f"go{n}") for n in killed})
    for n in killed:
        wait_for(lambda n=n: n in epochs(shared, job))
        shared.kill_process_of_unit(job, "epoch")
        wait_for(lambda n=n: epochs(shared, job).count(n) == 2)
        shared.set(f"go{n}")
    assert job.get(60) == [1, 2, 3, 4, 5, 6]
    assert epochs(shared, job) == [1, 2, 2, 3, 3, 4, 4, 5, 5, 6]


def test_saving_does_not_stop_the_clock_of_unit_timeout(shared):
    job = shared.shop.training.delay(10**6, pace=0.05, unit_timeout=0.5, max_attempts=1)
    assert shared.parked(job).cause == "timeout"


def test_show_has_a_units_progress(shared):
    job = shared.shop.training.delay(4, {3: fault(sleep_long)})
    wait_for(lambda: shared.lz.jobs.show(job.id).progress.unit_done == 2)
    assert "2 of 4" in shared.cli("show", job.id).stdout
    wait_for(lambda: job.info.get("unit_total") == 4)


def test_a_pause_is_seen_as_stopping_and_taken_at_the_next_save(shared):
    job = shared.shop.until_stopped.delay()
    wait_for(lambda: epochs(shared, job))
    shared.cli("pause", job.id)
    shared.wait_for_state(job, "paused")
    shared.cli("resume", job.id)
    assert (job.get(60), epochs(shared, job)) == ("finished", [0, 1])


def test_a_deploy_hands_a_unit_over_at_its_next_save(cluster):
    old = cluster.start_worker()
    job = cluster.shop.training.delay(300, pace=0.3)
    wait_for(lambda: 2 in epochs(cluster, job))
    old.process.send_signal(signal.SIGTERM)
    assert old.process.wait(60) == 0
    assert len(epochs(cluster, job)) < 300
    cluster.set("hurry")
    cluster.start_worker()
    assert job.get(60) == epochs(cluster, job) == [*range(1, 301)]
    assert cluster.records(job, "failure") == []


@pytest.mark.parametrize("options", [{}, {"checkpoint": "auto"}, {"concurrency": 3}], ids=str)
def test_a_killed_unit_goes_on_at_the_step_that_was_running(shared, options):
    job = shared.shop.documents.delay(3, {"index:2": fault(sigkill, times=1)}, **options)
    assert job.get(60) == plain_loop(3)
    ran = steps(shared, job)
    assert [ran[f"{name}:2"] for name in NAMES] == [1, 1, 2]
    keys = {(each["name"], each["key"]) for each in shared.traced("step", job)}
    assert len(keys) == len({key for _, key in keys}) == 9


@pytest.mark.parametrize("gathered", [False, True])
def test_a_step_that_keeps_crashing_is_parked_by_name(shared, gathered):
    faults = {"embed:2": fault(segfault)}
    job = shared.shop.documents.delay(3, faults, gathered=gathered, concurrency=2)
    entry = shared.parked(job)
    assert (entry.unit, entry.step, entry.cause) == (2, "embed", "signal")
    assert 'step "embed"' in shared.cli("quarantine", "show", job.id).stdout
    before = steps(shared, job)["extract:2"]
    shared.set("fixed")
    shared.cli("quarantine", "retry", job.id)
    assert job.get(60) == plain_loop(3)
    assert steps(shared, job)["extract:2"] == before


def test_a_kill_in_a_step_that_is_not_idempotent_waits_for_a_person(shared):
    job = shared.shop.documents.delay(2, {"embed:2": fault(sigkill)}, once="embed")
    entry = shared.parked(job)
    assert (entry.unit, entry.step, entry.cause) == (2, "embed", "outcome_unknown")
    shared.cli("quarantine", "supply", job.id, "--output", '"embed 2"')
    assert job.get(60) == plain_loop(2)
    assert set(steps(shared, job).values()) == {1}


@pytest.mark.long
def test_a_step_that_keeps_killing_whole_workers_is_parked_by_name(cluster):
    job = cluster.shop.documents.delay(1, {"embed:1": fault(kill_worker)}, max_attempts=1)
    for _ in range(2):
        worker = cluster.start_worker()
        wait_for(lambda worker=worker: not worker.alive)
    cluster.start_worker()
    entry = cluster.parked(job)
    assert (entry.step, entry.cause) == ("embed", "worker_lost")
    assert steps(cluster, job) == {"extract:1": 1, "embed:1": 2}
