"""An ending wakes one of the jobs that wait for a turn, and turns leave nothing behind."""

from glob import glob

import crowd_shop
import pytest
from crowd_shop import requests
from servers import wait_for

long = pytest.mark.long


@pytest.fixture
def crowd(cluster):
    cluster.module = crowd_shop
    cluster.given["store"] = (cluster.folder / "store").as_uri()
    return cluster


def line_up(cluster, count):
    """One job that holds the turn until "go", and those that wait for it."""
    holder = cluster.shop.one_at_a_time.delay("a", "slow")
    wait_for(lambda: cluster.traced("turn", holder))
    jobs = [cluster.shop.one_at_a_time.delay("a") for _ in range(count)]
    wait_for(lambda: len(cluster.lz.jobs.list("waiting")) == count)
    return jobs


def assert_one_at_a_time(cluster):
    edges = [each["edge"] for each in cluster.traced("turn")]
    assert edges == ["in", "out"] * (len(edges) // 2)


@pytest.mark.parametrize("large", [20, pytest.param(200, marks=long)])
def test_a_waiting_job_costs_the_same_however_many_wait(crowd, large):
    crowd.start_worker(slots=2).ready()
    costs = []
    for count in (5, large):
        before = requests(crowd).count
        jobs = line_up(crowd, count)
        crowd.set("go")
        wait_for(lambda: not [*crowd.dispatcher.catalog.ids("live")], 120)
        costs.append((requests(crowd).count - before) / (count + 1))
        assert sum(len(crowd.records(job, "woken")) for job in jobs) < 1.3 * count + 2
        (crowd.folder / "flag-go").unlink()
    assert costs[1] < 1.4 * costs[0]
    assert_one_at_a_time(crowd)


@long
@pytest.mark.parametrize("emptied", [False, True])
def test_paused_and_cancelled_jobs_hold_up_none_behind_them(crowd, emptied):
    crowd.given["lease_seconds"] = 10
    crowd.start_worker(slots=2).ready()
    jobs = line_up(crowd, 40)
    for job in jobs[:10]:
        crowd.lz.jobs.pause(job.id)
    for job in jobs[10:20]:
        crowd.lz.jobs.cancel(job.id)
    crowd.set("go")
    if emptied:
        wait_for(lambda: len(crowd.traced("turn")) > 6)
        crowd.redis.client.flushall()
    for job in jobs[20:]:
        crowd.wait_for_state(job, "succeeded")
    assert_one_at_a_time(crowd)


@long
def test_show_names_the_job_that_has_the_turn_now(crowd):
    crowd.start_worker(slots=2).ready()
    first = crowd.shop.one_at_a_time.delay("a", "parked")
    crowd.parked(first)
    jobs = [crowd.shop.one_at_a_time.delay("a", "parked") for _ in range(3)]
    wait_for(lambda: len(crowd.lz.jobs.list("waiting")) == 3)
    crowd.lz.jobs.cancel(first.id)
    [holder] = wait_for(lambda: [job for job in jobs if crowd.state(job) == "quarantined"])
    for job in {*jobs} - {holder}:
        wait_for(lambda job=job: holder.id in crowd.lz.jobs.show(job.id).why)


@long
def test_names_that_are_used_no_more_leave_nothing_in_the_store(crowd):
    crowd.given["lease_seconds"] = 2
    crowd.start_worker(slots=2)
    for job in [crowd.shop.one_at_a_time.delay(number % 15) for number in range(30)]:
        job.get(60)
    turns = crowd.folder / "store" / "turns"
    # `Path.rglob` raises if a folder is removed while it walks.
    wait_for(lambda: glob("**", root_dir=turns, recursive=True, include_hidden=True) == ["names"])
