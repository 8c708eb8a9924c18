"""Redis may lose everything, and any process may die between any two writes."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
from cases import long
from celery import chord
from faults import fault, hold, poison, segfault
from servers import wait_for
from shop import expected


def test_jobs_in_every_state_are_found_again_after_redis_restarts_empty(cluster):
    worker = cluster.start_worker()
    parked = cluster.start(3, {2: fault(poison)})
    cluster.parked(parked)
    running = cluster.start(3, {2: fault(hold)})
    cluster.wait_for_unit(2, running)
    queued = [cluster.start(2) for _ in range(6)]
    scheduled = cluster.shop.squares.apply_async((2,), countdown=5)
    wait_for(lambda: cluster.redis.client.hlen("unacked") > 1)
    cluster.redis.kill()
    wait_for(lambda: "Cannot connect to redis" in worker.output or not worker.alive)
    cluster.redis.start()

    wait_for(lambda: parked.state == "QUARANTINED")
    assert [entry.job_id for entry in cluster.lz.quarantine.list()] == [parked.id]
    cluster.set("go")
    for job in (*queued, scheduled):
        assert job.get(60) == expected(2)
        assert cluster.units(job) == [1, 2]
    assert (running.get(60), cluster.units(running)) == (expected(3), [1, 2, 3])
    assert worker.alive


def test_jobs_that_a_dead_worker_had_prefetched_start_elsewhere(cluster):
    doomed = cluster.start_worker("--prefetch-multiplier=16")
    first = cluster.start(1, {1: fault(hold, times=1)})
    cluster.wait_for_unit(1)
    jobs = [cluster.start(2), cluster.start(2), cluster.shop.app.send_task("shop.squares", (2,))]
    leases = cluster.dispatcher.leases
    wait_for(lambda: {*leases.living()[0].held} == {job.id for job in (first, *jobs)})
    doomed.kill()
    cluster.start_worker()
    assert [job.get(60) for job in (first, *jobs)] == [expected(1), *[expected(2)] * 3]


def test_a_message_that_vanishes_is_sent_again(cluster):
    job = cluster.start(2)
    assert cluster.redis.client.delete("celery")
    cluster.start_worker()
    assert job.get(60) == expected(2)


def wait_for_a_look_at(cluster, job):
    """A supervisor that has looked for a job's message sets the time of its next look."""

    def next_look():
        return cluster.redis.client.zscore(cluster.dispatcher.cache.key("sent-due"), job.id)

    before = next_look()
    wait_for(lambda: next_look() > before + cluster.given["lease_seconds"] / 2)


def test_a_long_backlog_is_not_mistaken_for_loss(cluster):
    jobs = [cluster.start(1, {1: fault(hold)}), *(cluster.start(1) for _ in range(20))]
    cluster.start_worker()
    cluster.wait_for_unit(1)
    for _ in range(2):
        wait_for_a_look_at(cluster, jobs[-1])
    assert cluster.redis.client.llen("celery") + cluster.redis.client.hlen("unacked") == 20
    cluster.set("go")
    assert {job.get(60) for job in jobs} == {expected(1)}


def test_a_job_sent_by_name_during_a_store_outage_is_not_lost(cluster, proxy):
    worker = cluster.start_worker().ready()
    proxy.fault = lambda method, path: "down"
    job = cluster.shop.app.send_task("shop.squares", (2,))
    wait_for(lambda: f"Job {job.id} waits" in worker.output)
    assert cluster.redis.client.hlen("unacked") == 1
    proxy.fault = lambda method, path: None
    assert job.get(60) == expected(2)
    wait_for(lambda: not cluster.redis.client.hlen("unacked"))


def test_a_job_whose_storing_was_cut_short_can_be_found_once_it_runs(cluster, proxy):
    worker = cluster.start_worker().ready()

    def refuse_markers(method, path):
        return "down" if method == "PUT" and ("/live/" in path or "/jobs/" in path) else None

    proxy.fault = refuse_markers
    job = cluster.shop.app.send_task("shop.squares", (3, {2: fault(hold, times=1)}))
    wait_for(lambda: f"Job {job.id} waits" in worker.output or cluster.units(job))
    proxy.fault = lambda method, path: None
    cluster.wait_for_unit(2, job)
    worker.kill()
    cluster.redis.kill()
    cluster.redis.start()
    cluster.start_worker()
    cluster.wait_for_state(job, "succeeded")
    assert cluster.units(job) == [1, 2, 2, 3]
    assert [each.id for each in cluster.lz.jobs.list()] == [job.id]


def test_a_job_whose_worker_is_killed_as_it_stores_it_is_found(cluster, proxy):
    doomed = cluster.start_worker().ready()

    def hold_markers_until_the_kill(method, path):
        if method == "PUT" and ("/live/" in path or "/jobs/" in path):
            held.append(path)
            wait_for(lambda: not doomed.alive)
            return "down"
        return None

    held = []
    proxy.fault = hold_markers_until_the_kill
    job = cluster.shop.app.send_task("shop.squares", (2,))
    wait_for(lambda: held)
    doomed.kill()
    wait_for(lambda: not doomed.alive)
    proxy.fault = lambda method, path: None
    catalog = cluster.dispatcher.catalog
    assert catalog.exists(job.id) and not [*catalog.ids("live")]
    assert cluster.redis.client.delete("unacked")
    cluster.start_worker()
    assert (job.get(60), cluster.units(job)) == (expected(2), [1, 2])
    assert [each.id for each in cluster.lz.jobs.list()] == [job.id]


@pytest.mark.parametrize("first_back", ["store", long("redis")])
def test_a_busy_worker_stores_such_jobs_later_though_redis_loses_them(cluster, proxy, first_back):
    cluster.start_settled_worker().ready()
    busy = cluster.start(1, {1: fault(hold)})
    cluster.wait_for_unit(1)
    send = partial(cluster.shop.app.send_task, "shop.squares", (2,))
    proxy.fault = lambda method, path: "down"
    jobs = [send(), send()]
    wait_for(lambda: len(cluster.dispatcher.leases.living()[0].held) == 3)
    if first_back == "store":
        proxy.fault = lambda method, path: None
        jobs.append(send())
        wait_for(lambda: all(cluster.dispatcher.catalog.exists(job.id) for job in jobs))
    cluster.redis.kill()
    cluster.redis.start()
    wait_for(cluster.dispatcher.leases.living)
    proxy.fault = lambda method, path: None
    cluster.set("go")
    assert busy.get(60) == expected(1)
    for job in jobs:
        assert (job.get(60), cluster.units(job)) == (expected(2), [1, 2])


def test_a_chord_outlasts_result_expires_in_quarantine(cluster):
    cluster.given["conf"] = {"result_expires": 4}
    shop = cluster.shop
    cluster.start_worker().ready()
    stuck = shop.squares.s(2, {2: fault(poison)}) | shop.callback.s(name="after")
    chord([shop.squares.s(3), stuck], shop.callback.s(name="chord"))()
    [entry] = wait_for(cluster.lz.quarantine.list)
    for _ in range(2):  # a plain task's result, stored after the chord's, runs out
        plain = shop.callback.delay("up", name="drain")
        wait_for(lambda id=plain.id: shop.app.AsyncResult(id).state == "SUCCESS")
        wait_for(lambda id=plain.id: shop.app.AsyncResult(id).state == "PENDING")
    assert shop.app.AsyncResult(entry.job_id).state == "QUARANTINED"
    cluster.lz.quarantine.skip(entry.job_id)
    wait_for(lambda: "chord" in cluster.callbacks())
    assert cluster.traced("callback")[-1]["args"] == [[expected(3), expected(1)]]


def writes(cluster, job):
    return (cluster.folder / job.id).stat().st_size


@pytest.mark.long
def test_a_worker_or_its_supervisor_may_die_after_any_write(cluster):
    cluster.given["retry_backoff_seconds"] = 0.05
    cluster.start_worker(slots=2, SHOP_DYING="worker")

    def start(n):
        link = cluster.shop.callback.s(name=f"die-{n}-x")
        args = (2, {2: fault(segfault, times=1)}), {"max_attempts": 9}
        return cluster.shop.squares.apply_async(*args, task_id=f"die-{n}-x", link=link)

    unharmed = start(999)
    cluster.delivered(unharmed)
    cluster.drain()
    jobs = [unharmed, *map(start, range(1, writes(cluster, unharmed) + 1))]
    for job in jobs:
        assert job.get(500) == expected(2)
        cluster.delivered(job)
        saved = [u["unit"] for r in cluster.records(job, "checkpoint") for u in r.get("units", [])]
        assert (saved, cluster.units(job)) == ([1, 2, 1], [1, 2, 2])
    wait_for(lambda: set(cluster.callbacks()) == {job.id for job in jobs})
    assert max(Counter(cluster.callbacks()).values()) <= 2
    # How many writes a job makes depends on timing, so the last few jobs may end unharmed.
    assert len(cluster.traced("died")) > max(25, 0.7 * len(jobs))
    wait_for(lambda: not list(cluster.dispatcher.catalog.ids("live")))


@pytest.mark.long
def test_the_command_line_may_die_after_any_write(cluster):
    cluster.start_worker(slots=2)

    def skip(n):
        cluster.parked(job := cluster.start(2, {2: fault(poison)}, task_id=f"die-{n}-x"))
        cluster.cli_process("quarantine", "skip", job.id, expect=None, SHOP_DYING="cli")
        return job

    jobs = [skip(n) for n in range(1, writes(cluster, skip(999)) + 1)]
    recorded = [job for job in jobs if cluster.records(job, "action")]
    assert recorded == jobs[1:]
    assert len(cluster.traced("died")) > 5
    assert {job.get(60) for job in recorded} == {expected(1)}
    wait_for(lambda: [entry.job_id for entry in cluster.lz.quarantine.list()] == [jobs[0].id])


@pytest.mark.long
def test_any_text_serves_as_an_id(cluster):
    cluster.start_worker(slots=2)
    ids = ["../../up", "a b/ü?#%\n", "Case", "case", "x" * 3000, "~", "1 2"]
    for job in [cluster.start(2, {2: fault(segfault)}, task_id=i, max_attempts=1) for i in ids]:
        cluster.parked(job)
    cluster.redis.client.flushall()
    assert {job.id for job in cluster.lz.jobs.list()} == set(ids)
    for job_id in ids:
        cluster.lz.quarantine.skip(job_id)
        cluster.wait_for_state(SimpleNamespace(id=job_id), "succeeded")
