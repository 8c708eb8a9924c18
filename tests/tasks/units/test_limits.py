"""Limits, as jobs and operators meet them."""

import threading
import time

import pytest
from faults import fault, hold, retry_later
from inline import Bench, as_job, mapping, throw
from servers import wait_for
from shop import expected

from lazaretto import LazarettoError, Limit, RetryLater
from lazaretto.testing import check_resumes, run_job


def starts(cluster, job=None):
    return [each["at"] for each in cluster.traced("unit", job)]


class Overlap:
    """A unit that waits until `together` of its calls run, and notes how many ever did."""

    def __init__(self, together):
        self._barrier = threading.Barrier(together)
        self._running = set()
        self.most = 0

    def __call__(self, n):
        self._running.add(n)
        self._barrier.wait(30)
        time.sleep(0.01)
        self.most = max(self.most, len(self._running))
        self._running.remove(n)
        return n


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "limits nothing"),
        ({"rate": "40"}, "per s, min or h"),
        ({"rate": 40}, "per s, min or h"),
        ({"rate": "0/s"}, "positive"),
        ({"rate": "-1/s"}, "positive"),
        ({"rate": "4/day"}, "per s, min or h"),
        ({"concurrent": 0}, "from 1 up"),
        ({"concurrent": True}, "from 1 up"),
        ({"concurrent": 2, "weight": len}, "needs a rate to count towards"),
        ({"rate": "1/s", "weight": 5}, "function of the item"),
        ({"name": "", "rate": "1/s"}, "short name"),
    ],
)
def test_a_wrong_limit_is_refused_where_it_is_written(arguments, message):
    with pytest.raises(LazarettoError, match=message):
        Limit(**{"name": "api"} | arguments)


def test_a_plain_call_keeps_to_the_rate_with_no_opening_burst(lz):
    times = []
    limit = Limit("plain", rate="50/s")
    task = as_job(
        lz,
        lambda job: job.map("s", lambda n: times.append(time.time()), range(30), concurrency=30),
        limit=limit,
    )
    began = time.time()
    task()
    assert all(at - began >= (count - 5) / 50 - 0.002 for count, at in enumerate(sorted(times), 1))
    assert len(times) == 30


def test_weights_count_in_place_of_calls_in_batches_and_steps_too(lz):
    limit = Limit("tokens", rate="60000/min", weight=len)

    def body(job):
        job.map("s", lambda batch: None, ["x" * 100] * 2, batch_size=2)
        job.step("heavy", len, "x" * 300)
        return job.step("last", lambda text: time.time(), "")

    began = time.time()
    assert as_job(lz, body, limit=limit)() - began >= 0.5 - 0.1


def test_the_test_helpers_keep_to_the_number_at_once_and_skip_waits(lz):
    unit = Overlap(2)
    limit = Limit("slow", rate="1/h"), Limit("few", concurrent=2)
    at_once = as_job(lz, lambda job: [*job.map("s", unit, range(8), concurrency=8, limit=limit[1])])
    assert (run_job(at_once).result, unit.most) == ([*range(8)], 2)

    @lz.job(limit=limit)
    def hourly(job):
        return [*job.map("s", int, range(3), concurrency=2)]

    assert check_resumes(hourly).result == [0, 1, 2]


@pytest.mark.parametrize("weight", [-1, "5", float("nan"), float("inf"), 5 * 86400 + 1])
def test_a_wrong_weight_is_charged_to_its_unit(lz, weight):
    entry = mapping(lz, int, [1], limit=Limit("w", rate="5/s", weight=lambda n: weight)).parked()
    assert (entry.unit, 'weight= of the limit "w"' in entry.detail) == (1, True)


def test_waiting_for_a_limit_is_no_attempt(lz):
    options = {"limit": Limit("hourly", rate="1/h"), "max_attempts": 1, "retry_for": 1}
    bench = mapping(lz, int, range(4), **options)
    assert (len(bench.result()), bench.records("failure")) == (4, [])
    assert 'the limit "hourly" allows 1/h' in bench.records("waiting")[0]["wait"]["why"]


@pytest.mark.parametrize("after", [600, "600"])
@pytest.mark.parametrize("alone", [False, True])
def test_only_an_explicit_wait_pauses_the_limit(lz, alone, after):
    later, calls = [RetryLater("busy", after=after, alone=alone)], []

    def unit(n):
        calls.append(n)
        return throw(later.pop()) if later else n

    limit = Limit("api", concurrent=1)
    bench = Bench(lz, lambda job: [*job.map("s", unit, range(4), concurrency=2, limit=limit)])
    assert bench.result() == [0, 1, 2, 3]
    freed = [each["wait"] for each in bench.records("waiting") if not each.get("in_place")]
    assert any(wait.get("limit") == "api" for wait in freed) != alone


def test_jobs_on_two_workers_share_a_rate(cluster):
    cluster.given["conf"] = {"worker_disable_prefetch": True}
    for worker in [cluster.start_worker(), cluster.start_worker()]:
        worker.ready()
    limit = {"name": "api", "rate": "20/s"}
    began = time.time()
    jobs = [cluster.start(30, limit=limit, concurrency=width) for width in (2, 16)]
    assert [job.get(90) for job in jobs] == [expected(30)] * 2
    times = sorted(starts(cluster))
    assert all(at - began >= (count - 3) / 20 for count, at in enumerate(times, 1))


def test_a_wait_that_one_unit_asks_for_holds_up_other_jobs_until_a_probe_is_done(cluster):
    cluster.start_worker(slots=2)
    limit = {"name": "api", "rate": "1000/s"}
    first = cluster.start(1, {1: fault(retry_later, times=1, seconds=3600)}, limit=limit)
    cluster.wait_for_state(first, "waiting")
    second = cluster.start(4, {1: fault(hold)}, limit=limit, concurrency=4)
    cluster.wait_for_state(second, "waiting")
    [shown] = cluster.json("limits")
    assert (shown["name"], shown["paused"], cluster.units(second)) == ("api", True, [])
    assert "paused for" in cluster.cli("limits").output

    cluster.cli("limits", "set", "api", "--rate", "500/s")
    cluster.wait_for_unit(1, second)
    cluster.set("go")
    released = time.time()
    assert second.get(60) == expected(4)
    probe, *others = starts(cluster, second)
    assert min(others) >= min(released, probe + 4.5)
    assert not cluster.json("limits")[0]["paused"]


def test_a_change_reaches_a_waiting_job_and_outlasts_redis(cluster):
    cluster.start_worker()
    limit = {"name": "api", "rate": "1/h"}
    job = cluster.start(5, limit=limit)
    cluster.wait_for_state(job, "waiting")
    assert 'the limit "api" allows 1/h' in cluster.lz.jobs.show(job.id).why
    wait_for(lambda: cluster.json("limits")[0]["waiting_jobs"] == 1)
    assert "the next call is in 3" in cluster.cli("limits").output
    assert cluster.json("limits", "set", "api", "--rate", "9/s", "--dry-run")["rate"] == "9/s"
    assert cluster.json("limits")[0]["rate"] == "1/h"
    assert "per s, min or h" in cluster.cli("limits", "set", "api", "--rate", "9", expect=2).output

    cluster.cli("limits", "set", "api", "--rate", "100/s")
    assert job.get(60) == expected(5)
    cluster.redis.client.flushall()
    cluster.wait_for_state(cluster.start(5, limit=limit), "succeeded")
    assert cluster.json("limits", "set", "api", "--reset")["rate"] == "1/h"


@pytest.mark.parametrize("whole_worker", [False, True])
def test_the_permit_of_a_killed_run_comes_back(cluster, whole_worker):
    cluster.given["conf"] = {"worker_disable_prefetch": True}
    worker = cluster.start_worker()
    limit = {"name": "db", "concurrent": 1}
    holder = cluster.start(1, {1: fault(hold)}, limit=limit, idempotent=False)
    cluster.wait_for_unit(1, holder)
    cluster.start_worker()
    other = cluster.start(2, limit=limit, unit_timeout=2, max_attempts=1)
    wait_for(lambda: cluster.json("limits")[0]["waiting_jobs"] == 1)
    assert (cluster.json("limits")[0]["in_use"], cluster.units(other)) == (1, [])
    worker.kill() if whole_worker else cluster.kill_process_of_unit(holder)
    assert other.get(90) == expected(2)
    assert cluster.parked(holder).cause == "outcome_unknown"


def test_calls_wait_while_redis_is_away(cluster):
    worker = cluster.start_worker()
    job = cluster.start(3, {1: fault(hold)}, limit={"name": "api", "rate": "100/s"})
    cluster.wait_for_unit(1)
    cluster.redis.kill()
    cluster.set("go")
    wait_for(lambda: "waits for its limit" in worker.output)
    assert cluster.units() == [1]
    cluster.redis.start()
    cluster.wait_for_state(job, "succeeded")
    assert (cluster.units(), cluster.records(job, "failure")) == ([1, 2, 3], [])
