"""A job goes on at its next unit, whatever died."""

import json
import signal

import pytest
from celery import chain, chord
from faults import fault, give_up, hard_exit, hold, segfault, sigkill, value_error
from servers import is_gone, wait_for
from shop import expected
from warm import FRESH

from lazaretto import Fail


def test_a_killed_worker_is_replaced_at_the_next_unit_on_default_settings(cluster):
    del cluster.given["lease_seconds"], cluster.given["retry_backoff_seconds"]
    for slower_way in ("sweep", "inbox"):  # so that only its lease can tell of the worker's death
        assert cluster.dispatcher.cache.try_lock(slower_way, 3600)
    first = cluster.start_worker(**FRESH)
    job = cluster.start(100, {61: fault(hold, times=1)})
    cluster.wait_for_unit(61)
    cluster.start_worker().ready()
    first.kill()

    assert job.get(60) == expected(100)
    assert cluster.units() == [*range(1, 62), *range(61, 101)]
    before, after = cluster.traced("unit")[60:62]
    assert (after["key"], after["attempt"]) == (before["key"], 1)
    assert len({each["key"] for each in cluster.traced("unit")}) == 100


@pytest.mark.parametrize("action", ["retry", "skip"])
def test_a_unit_that_segfaults_runs_three_times_and_is_parked(shared, action):
    [worker] = shared.workers
    job = shared.start(50, {40: fault(segfault)})
    shared.cli("watch", job.id, expect=3)

    assert shared.units() == [*range(1, 40), 40, 40, 40]
    assert [each["attempt"] for each in shared.traced("unit")[-3:]] == [1, 2, 3]
    [entry] = shared.json("quarantine", "list")
    wanted = {"job_id": job.id, "stage": "square", "unit": 40, "cause": "signal", "attempts": 3}
    assert entry.items() >= wanted.items()
    wait_for(lambda: job.state == "QUARANTINED")
    assert not job.ready()
    assert shared.start(3).get(60) == expected(3)

    shared.set("fixed")
    shared.cli("quarantine", action, job.id, "--reason", "looked at it")
    assert job.get(60) == expected(50, without=[40] if action == "skip" else [])
    assert shared.units(job)[42:] == list(range(40 if action == "retry" else 41, 51))
    [record] = shared.records(job, "action")
    assert (record["action"], record["why"], "@" in record["who"]) == (action, "looked at it", True)
    assert shared.json("show", job.id)["skipped"] == (action == "skip")
    assert shared.json("quarantine", "list") == []
    assert worker.alive


def test_one_crash_each_at_five_units_parks_nothing(shared):
    crashes = [segfault, value_error, sigkill, hard_exit, segfault]
    job = shared.start(12, {2 * n: fault(crash, times=1) for n, crash in enumerate(crashes, 1)})
    assert job.get(60) == expected(12)
    assert shared.units() == sorted([*range(1, 13), 2, 4, 6, 8, 10])


def test_the_state_shows_progress_during_a_long_batch(shared):
    job = shared.shop.batched.delay(100, 65, fault(hold), batch_size=20)
    wait_for(lambda: job.state == "PROGRESS" and job.info["done"] == 60)
    shared.set("go")
    assert job.get(60) == expected(100)


def test_the_state_shows_progress_during_a_long_unit(shared):
    job = shared.start(100, {61: fault(hold)})
    wait_for(lambda: job.state == "PROGRESS" and job.info["done"] == 60)
    assert job.info.items() >= {"stage": "square", "total": 100, "units_done": 60}.items()
    # As a supervisor may, with what it has read of the log a moment earlier.
    job.backend.store_result(job.id, job.info | {"done": 50}, "PROGRESS")
    wait_for(lambda: job.info["done"] == 60)


def test_canvas_comes_through_a_crash_and_a_parking(cluster):
    shop, worker = cluster.shop, cluster.start_worker(slots=2)
    faults = {2: fault(hold), 4: fault(segfault)}
    linked = shop.squares.s(5, faults).set(link=shop.callback.s(name="link"))
    first = shop.callback.s(5, name="before")
    chained = chain(first, shop.squares.s(faults), shop.callback.s(name="chain"))()
    joined = chord([linked, shop.squares.s(3)], shop.callback.s(name="chord"))()
    cluster.wait_for_unit(2, times=2)
    worker.kill()
    cluster.set("go")
    cluster.start_worker(slots=2)
    wait_for(lambda: len(cluster.lz.quarantine.list()) == 2)
    assert not chained.ready()
    assert not joined.ready()

    cluster.set("fixed")
    for entry in cluster.lz.quarantine.list():
        cluster.lz.quarantine.retry(entry.job_id)
    assert chained.get(60) == expected(5)
    assert joined.get(60) == [expected(5), expected(3)]
    wait_for(lambda: len(cluster.callbacks()) >= 4)
    cluster.drain()
    assert cluster.callbacks() == ["before", "chain", "chord", "link"]


def test_fail_ends_the_job_and_fires_its_errback_once(shared):
    job = shared.shop.squares.apply_async(
        (3, {2: fault(give_up)}), link_error=shared.shop.errback.s()
    )
    with pytest.raises(Fail, match="give up"):
        job.get(60)
    shared.drain()
    assert len(shared.traced("errback")) == 1
    assert shared.units() == [1, 2]
    assert shared.json("watch", job.id, expect=1)["state"] == "failed"


def test_files_resume_after_the_last_name_when_only_the_main_process_is_killed(cluster, tmp_path):
    for name in ("a.txt", "b/c.txt", "hold.txt", "z.txt", "other.md"):
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_text("one two")
    worker = cluster.start_worker()
    job = cluster.shop.words.delay(str(tmp_path / "in"))
    cluster.wait_for_unit(3)
    children = worker.children()
    worker.process.send_signal(signal.SIGKILL)
    wait_for(lambda: all(is_gone(child.pid) for child in children))
    (tmp_path / "in/a.txt").unlink()
    cluster.set("go")
    cluster.start_worker()

    assert job.get(60) == {"a.txt": 2, "b/c.txt": 2, "hold.txt": 2, "z.txt": 2}
    assert cluster.units() == [1, 2, 3, 3, 4]
    second = cluster.cli("outputs", job.id[:8], "count").stdout.splitlines()[1]
    assert json.loads(second) == {"unit": 2, "key": "b/c.txt", "output": 2}


def test_a_plain_task_that_crashes_fails_as_it_always_did(shared):
    crash = shared.shop.crash.delay()
    assert "WorkerLostError" in repr(crash.get(60, propagate=False))
    assert shared.lz.jobs.list() == []
