"""A worker waits for a Redis that answers but takes no writes, and then goes on."""

import time

import bulky
import pytest
from cases import long
from faults import fault, hold
from refusing import full, loading, master_down, read_only, unable_to_save, without_replicas
from servers import wait_for
from shop import expected

OTHERS = (master_down, full, without_replicas, unable_to_save, loading)


def is_calm(cluster):
    """Whether Redis gets fewer requests than a loop without a pause would make."""

    def requests():
        stats = cluster.redis.client.info("stats")
        return stats["total_reads_processed"] + stats["total_connections_received"]

    before = requests()
    began = time.monotonic()
    time.sleep(2)
    return (requests() - before) / (time.monotonic() - began) < 300


@pytest.mark.parametrize(
    ("refusal", "options"),
    [
        (read_only, ["-E"]),
        long(read_only, ["--pool", "threads"]),
        *(long(each, ["-E"]) for each in OTHERS),
    ],
)
def test_a_worker_outlasts_a_redis_that_refuses_writes(cluster, refusal, options):
    worker = cluster.start_worker(*options)
    running = cluster.start(3, {2: fault(hold)}, max_attempts=1)
    cluster.wait_for_unit(2)
    prefetched = cluster.start(2, max_attempts=1)
    plain = cluster.shop.callback.delay(1, name="plain")
    # A worker that has just started may send the first job's message a second time.
    wait_for(lambda: cluster.redis.client.hlen("unacked") >= 2)
    with refusal(cluster.redis):
        cluster.set("go")
        wait_for(lambda: f"Job {running.id} waits" in worker.output or not worker.alive)
        assert is_calm(cluster)
        assert worker.alive
    for job, units in ((running, 3), (prefetched, 2), (cluster.start(1), 1)):
        cluster.delivered(job)
        assert (job.get(60), cluster.units(job)) == (expected(units), [*range(1, units + 1)])
    assert plain.get(60) == 1
    assert worker.alive


@pytest.mark.parametrize("refusal", [long(each) for each in (read_only, *OTHERS)])
def test_a_worker_that_starts_meanwhile_waits(cluster, refusal):
    job = cluster.start(2)
    with refusal(cluster.redis):
        worker = cluster.start_worker()
        wait_for(lambda: "Lazaretto waits" in worker.output or not worker.alive)
        assert is_calm(cluster)
        assert worker.alive
    cluster.delivered(job)
    assert job.get(60) == expected(2)


@pytest.mark.parametrize("refusal", [long(full), long(without_replicas)])
def test_acknowledgements_that_were_refused_are_made_later(cluster, refusal):
    cluster.module = bulky
    cluster.given["conf"] = {"task_ignore_result": True}
    worker = cluster.start_worker("--prefetch-multiplier", 2)
    cluster.shop.held.delay()
    names = ["a", "b", "c", "d", "e"]
    for name in names:
        cluster.shop.callback.delay(name=name)
    wait_for(lambda: cluster.redis.client.hlen("unacked") == 2 and cluster.traced("held"))
    with refusal(cluster.redis):
        cluster.set("go")
        wait_for(lambda: len(cluster.callbacks()) >= 2)
    wait_for(lambda: len(cluster.callbacks()) >= 5 and not cluster.redis.client.hlen("unacked"))
    assert cluster.callbacks() == names
    assert worker.alive


@pytest.mark.long
def test_a_worker_that_waits_can_be_stopped(cluster):
    worker = cluster.start_worker().ready()
    with read_only(cluster.redis):
        wait_for(lambda: "Lazaretto waits" in worker.output or not worker.alive)
        worker.process.terminate()
        assert worker.process.wait(60) == 0


@pytest.mark.long
def test_a_callback_is_sent_though_the_outage_ends_while_its_queue_is_declared(cluster):
    cluster.start_worker("--include", "racing").ready()
    link = cluster.shop.callback.s(name="link").set(queue="new")
    job = cluster.shop.squares.apply_async((1, {1: fault(hold)}), link=link)
    cluster.wait_for_unit(1)
    for flag in ("refuse-once", "go"):
        cluster.set(flag)
    cluster.delivered(job)
    assert not (cluster.folder / "flag-refuse-once").exists()
    assert cluster.redis.client.llen("new") == 1


@pytest.mark.long
def test_a_worker_outlasts_a_lost_connection_while_a_pool_process_dies(cluster):
    worker = cluster.start_worker("--include", "racing").ready()
    assert cluster.shop.app.control.broadcast(
        "notice_a_death_early", reply=True, limit=1, timeout=30
    )
    cluster.redis.client.client_kill_filter(_type="normal", skipme=True)
    wait_for(lambda: worker.output.count("Connected to redis") > 1)
    job = cluster.start(1)
    wait_for(lambda: job.ready() or not worker.alive)
    assert worker.alive
