"""A job goes on at its next unit, whatever died."""

import json
import signal
import time

import pytest
from celery import chain, chord
from servers import is_gone, wait_for
from shop import expected

from lazaretto import Fail


def test_a_killed_worker_is_replaced_at_the_next_unit_on_default_settings(cluster):
    del cluster.given["lease_seconds"], cluster.given["retry_backoff_seconds"]
    first = cluster.start_worker()
    job = cluster.start(100, {"61": "hold*1"})
    cluster.wait_for_unit(61)
    cluster.start_worker().ready()
    first.kill()
    killed_at = time.time()

    assert job.get(60) == expected(100)
    assert cluster.units() == [*range(1, 62), *range(61, 101)]
    before, after = cluster.traced("unit")[60:62]
    assert (after["key"], after["attempt"]) == (before["key"], 1)
    assert len({each["key"] for each in cluster.traced("unit")}) == 100
    assert after["at"] - killed_at < 15, "the lease, and not a slower fallback, must find it"


@pytest.mark.parametrize("action", ["retry", "skip"])
def test_a_unit_that_segfaults_runs_three_times_and_is_parked(cluster, action):
    worker = cluster.start_worker()
    job = cluster.start(50, {"40": "segfault"})
    cluster.cli("watch", job.id, expect=3)

    assert cluster.units() == [*range(1, 40), 40, 40, 40]
    assert [each["attempt"] for each in cluster.traced("unit")[-3:]] == [1, 2, 3]
    [entry] = cluster.json("quarantine", "list")
    wanted = {"job_id": job.id, "stage": "square", "unit": 40, "cause": "signal", "attempts": 3}
    assert entry.items() >= wanted.items()
    wait_for(lambda: job.state == "QUARANTINED")
    assert not job.ready()
    assert cluster.start(3).get(60) == expected(3)

    cluster.set("fixed")
    cluster.cli("quarantine", action, job.id, "--reason", "looked at it")
    assert job.get(60) == expected(50, without=[40] if action == "skip" else [])
    assert cluster.units(job)[42:] == list(range(40 if action == "retry" else 41, 51))
    [record] = cluster.records(job, "action")
    assert (record["action"], record["why"], "@" in record["who"]) == (action, "looked at it", True)
    assert cluster.json("show", job.id)["skipped"] == (action == "skip")
    assert cluster.json("quarantine", "list") == []
    assert worker.alive


def test_one_crash_each_at_five_units_parks_nothing(cluster):
    cluster.start_worker()
    crashes = ["segfault", "raise", "sigkill", "hard-exit", "segfault"]
    job = cluster.start(12, {str(2 * n): f"{crash}*1" for n, crash in enumerate(crashes, 1)})
    assert job.get(60) == expected(12)
    assert cluster.units() == sorted([*range(1, 13), 2, 4, 6, 8, 10])


def test_the_state_shows_progress_during_a_long_unit(cluster):
    cluster.start_worker()
    job = cluster.start(100, {"61": "hold"})
    wait_for(lambda: job.state == "PROGRESS" and job.info["done"] == 60)
    assert job.info.items() >= {"stage": "square", "total": 100, "units_done": 60}.items()


def test_canvas_comes_through_a_crash_and_a_parking(cluster):
    shop, worker = cluster.shop, cluster.start_worker(slots=2)
    plans = {"2": "hold", "4": "segfault"}
    linked = shop.squares.s(5, plans).set(link=shop.callback.s(name="link"))
    first = shop.callback.s(5, name="before")
    chained = chain(first, shop.squares.s(plans), shop.callback.s(name="chain"))()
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


def test_fail_ends_the_job_and_fires_its_errback_once(cluster):
    cluster.start_worker()
    job = cluster.shop.squares.apply_async((3, {"2": "fail"}), link_error=cluster.shop.errback.s())
    with pytest.raises(Fail, match="give up"):
        job.get(60)
    cluster.drain()
    assert len(cluster.traced("errback")) == 1
    assert cluster.units() == [1, 2]
    assert cluster.json("watch", job.id, expect=1)["state"] == "failed"


def test_a_value_is_the_same_on_the_first_run_and_after_a_resume(cluster):
    cluster.start_worker()
    cluster.shop.values.delay().get(60)
    first, resumed = cluster.traced("values")
    assert first["pid"] != resumed["pid"]
    assert first["seen"] == resumed["seen"]
    for part in ("Invoice(total=Decimal('1.10')", "lines=(1, 2)", r"b'\xff\x00'", "'1': [2, 3]"):
        assert part in first["seen"]


def test_a_value_that_cannot_be_stored_parks_its_unit_at_once(cluster):
    cluster.start_worker()
    entry = cluster.parked(cluster.shop.unstorable.delay())
    assert (entry.unit, entry.attempts, entry.cause) == (2, 1, "rejected")
    assert 'stage "lock", unit 2 returned a _thread.lock, which cannot be stored' in entry.detail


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


def test_a_plain_task_that_crashes_fails_as_it_always_did(cluster):
    cluster.start_worker()
    crash = cluster.shop.crash.delay()
    assert "WorkerLostError" in repr(crash.get(60, propagate=False))
    assert cluster.lz.jobs.list() == []
