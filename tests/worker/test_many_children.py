"""A child costs the same however many siblings it has, and they hold up no other job."""

import crowd_shop
import pytest
from celery.exceptions import TaskRevokedError
from crowd_shop import requests
from servers import wait_for

from lazaretto.storage.cache.job_sets import BATCH

long = pytest.mark.long


@pytest.fixture
def crowd(cluster):
    cluster.module = crowd_shop
    cluster.given |= {"store": (cluster.folder / "store").as_uri(), "lease_seconds": 10}
    return cluster


def total(count):
    return count * (count - 1)


def all_but_one_have_ended(cluster, job, count):
    def done():
        summary = cluster.dispatcher.index.get(job.id)
        return summary and summary.progress.done == count - 1

    wait_for(done, 150)


def cost_of_a_child(cluster, count, place, how):
    """In requests, in bytes read from the store, and in Redis's commands."""
    before = requests(cluster)
    commands = cluster.redis.client.info()["total_commands_processed"]
    job = cluster.shop.parent.delay(count, {round(place * (count - 1)): how})
    wait_for(lambda: len(cluster.traced("child")) == count, 150)
    commands = cluster.redis.client.info()["total_commands_processed"] - commands
    all_but_one_have_ended(cluster, job, count)
    cluster.set("fixed")
    cluster.set("go")
    if how == "parked":
        [entry] = wait_for(cluster.lz.quarantine.list)
        cluster.lz.quarantine.retry(entry.job_id)
    assert job.get(60) == total(count)
    after = requests(cluster)
    for name in ("flag-fixed", "flag-go", "trace"):
        (cluster.folder / name).unlink()
    return [x / count for x in (after.count - before.count, after.bytes - before.bytes, commands)]


@pytest.mark.parametrize(
    ("place", "how", "large"),
    [
        (0, "parked", 100),
        pytest.param(0, "slow", 400, marks=long),
        pytest.param(0.5, "parked", 400, marks=long),
        pytest.param(1, "slow", 400, marks=long),
    ],
)
def test_a_child_costs_at_most_thirty_requests(crowd, place, how, large):
    crowd.start_worker(slots=2).ready()
    few, many = (cost_of_a_child(crowd, count, place, how) for count in (50, large))
    assert max(few[0], many[0]) <= 30
    assert all(more < 1.3 * less for less, more in zip(few, many, strict=True))


@long
def test_another_job_resumes_ahead_of_the_children(crowd):
    crowd.given["retry_backoff_seconds"] = 1
    crowd.start_worker(slots=2).ready()
    job = crowd.shop.parent.delay(500)
    wait_for(lambda: crowd.traced("child"))
    other = crowd.shop.stumble.delay()
    longest = 0
    while len(crowd.traced("stumble")) < 2:
        longest = max(longest, crowd.redis.client.llen("celery"))
    other.get(60)
    assert longest <= 2 * BATCH
    assert len(crowd.traced("child")) < 500
    assert job.get(150) == total(500)


@long
def test_slow_and_parked_children_hold_no_message_back(crowd):
    slots = BATCH + 4
    crowd.start_worker("--pool", "threads", slots=slots).ready()
    odd = dict.fromkeys(range(30), "parked") | dict.fromkeys(range(30, 60), "slow")
    crowd.shop.parent.delay(60, odd)
    wait_for(lambda: len(crowd.traced("child")) == 30 + slots)


@long
def test_a_busy_worker_that_has_prefetched_all_messages_leaves_no_other_idle(crowd):
    crowd.start_worker("--prefetch-multiplier", 2 * BATCH).ready()
    job = crowd.shop.parent.delay(100, {0: "slow"})
    wait_for(lambda: crowd.traced("child"))
    crowd.start_worker()
    wait_for(lambda: len(crowd.traced("child")) >= 100 - 2 * BATCH)
    crowd.set("go")
    assert job.get(60) == total(100)


@long
@pytest.mark.parametrize("loss", ["emptied", "an old snapshot", "the worker"])
def test_the_parent_is_woken_whatever_is_lost(cluster, loss):
    cluster.module = crowd_shop
    worker = cluster.start_worker(slots=2).ready()
    job = cluster.shop.parent.delay(100)
    wait_for(lambda: len(cluster.traced("child")) > 10)
    if loss == "an old snapshot":
        cluster.redis.client.save()
    wait_for(lambda: len(cluster.traced("child")) > 50)
    if loss == "the worker":
        worker.kill()
        cluster.start_worker(slots=2)
    else:
        cluster.redis.kill()
        cluster.redis.start()
    wait_for(lambda: cluster.state(job) == "succeeded", 120)
    assert cluster.lz.jobs.show(job.id).result == total(100)
    assert len(cluster.records(job, "woken")) == 1


@long
def test_a_process_may_die_after_a_write_about_the_parent(cluster):
    cluster.module = crowd_shop
    cluster.start_worker(slots=2, SHOP_DYING="worker")
    count = BATCH + 4
    send = cluster.shop.parent.apply_async
    send((count,), task_id="die-9999-x").get(60)
    writes = (cluster.folder / "die-9999-x").stat().st_size
    for job in [send((count,), task_id=f"die-{n}-x") for n in range(1, writes, writes // 12)]:
        assert job.get(400) == total(count)  # They run side by side, so the first waits for all.
    assert len(cluster.traced("died")) > 8


@long
@pytest.mark.parametrize("emptied", [False, True])
def test_cancelling_the_parent_reaches_every_child_at_a_constant_cost(crowd, emptied):
    count = 200
    worker = crowd.start_worker(slots=2).ready()
    job = crowd.shop.parent.delay(count, dict.fromkeys(range(count), "parked"))
    wait_for(lambda: len(crowd.lz.quarantine.list()) == count)
    before = requests(crowd)
    crowd.lz.jobs.cancel(job.id)
    with pytest.raises(TaskRevokedError):
        job.get(60)
    if emptied:
        crowd.delivered(job)
        worker.kill()
        crowd.redis.client.flushall()
        crowd.start_worker(slots=2)
    wait_for(lambda: not [*crowd.dispatcher.catalog.ids("live")], 120)
    assert not crowd.lz.quarantine.list()
    assert (requests(crowd).count - before.count) / count < 70


@long
def test_show_reads_no_child_while_they_are_being_started(crowd, monkeypatch):
    crowd.start_settled_worker(slots=2).ready()
    store = type(crowd.dispatcher.catalog.store)
    names, listed = store.names, []
    monkeypatch.setattr(store, "names", lambda *a, **k: listed.append(1) or names(*a, **k))
    job = crowd.shop.parent.delay(500)
    while len(crowd.traced("child")) < 100:
        listed.clear()
        crowd.lz.jobs.show(job.id)
        assert len(listed) < 50
