"""Redis may go back in time, and then says things that the logs contradict."""

import pytest
from cases import long
from celery.exceptions import TaskRevokedError
from faults import fault, hold, poison
from servers import wait_for
from shop import expected

from lazaretto.storage.cache.rebuild import LatestRecords


def restart_from_snapshot(cluster):
    cluster.redis.client.save()
    yield
    cluster.redis.kill()
    cluster.redis.start()


def put_keys_back(cluster):
    """The server and its run id stay the same."""
    client = cluster.redis.client
    dump = """
    local found = {}
    for n, key in ipairs(redis.call('KEYS', '*')) do
      found[n] = {key, math.max(0, redis.call('PTTL', key)), redis.call('DUMP', key)}
    end
    return found
    """
    keys = client.eval(dump, 0)
    yield
    with client.pipeline() as batch:
        batch.flushall()
        for each in keys:
            batch.restore(*each)
        batch.execute()


def listed(cluster, *options):
    return {row["id"]: row["state"] for row in cluster.json("jobs", *options)}


@pytest.mark.parametrize("restore", [restart_from_snapshot, long(put_keys_back)])
def test_all_that_an_old_snapshot_says_is_put_right(cluster, restore):
    lz = cluster.lz
    shop = cluster.shop
    index = cluster.dispatcher.index

    def start(name, *args, **options):
        callbacks = {"link": shop.callback.s(name=name), "link_error": shop.errback.s()}
        return shop.squares.apply_async(args, options, task_id=name, **callbacks)

    cluster.start_worker()
    cluster.delivered(old := start("old", 1))
    cluster.delivered(dismissed := start("dismissed", 2, {2: fault(poison)}, on_poison="skip"))
    skipped, cancelled, deleted, still = (
        start(name, 2, {2: fault(poison)}) for name in ("skipped", "cancelled", "deleted", "still")
    )
    wait_for(lambda: still.state == "QUARANTINED")
    cluster.drain()
    limit = {"name": "one", "concurrent": 1}
    running = start("running", 3, {2: fault(hold)}, limit=limit)
    cluster.wait_for_unit(2, running)
    queued = start("queued", 1)
    wait_for(lambda: cluster.redis.client.hlen("unacked") == 1)
    assert listed(cluster)["running"] == "running"
    next(restoring := restore(cluster))

    lz.jobs.pause(queued.id)
    lz.jobs.pause(running.id)
    cluster.set("go")
    cluster.wait_for_state(running, "paused")
    lz.jobs.cancel(deleted.id)
    cluster.delivered(deleted)
    cluster.drain()
    assert sorted(cluster.json("gc", "--older-than", "0s")["deleted"]) == [deleted.id, old.id]
    lz.jobs.resume(queued.id)
    lz.jobs.resume(running.id)
    lz.quarantine.skip(skipped.id)
    lz.quarantine.dismiss(dismissed.id)
    lz.jobs.cancel(cancelled.id)
    for job in (skipped, cancelled, running, queued):
        cluster.delivered(job)
    cluster.drain()
    fired = cluster.callbacks(), cluster.traced("errback")
    next(restoring, None)

    wait_for(lambda: [job.id for job in index.live()] == ["still"], what="the index")
    wait_for(cluster.dispatcher.rebuild.complete)
    assert [entry.job_id for entry in lz.quarantine.list()] == ["still"]
    assert [count for _, count, _ in index.groups()] == [1]
    assert index.owners() == {}
    states = dict.fromkeys(("dismissed", "skipped", "running", "queued"), "succeeded")
    states |= {"cancelled": "cancelled", "still": "quarantined"}
    assert {job.id: job.state for job in lz.jobs.recent()} == states
    assert listed(cluster) == states
    result = shop.app.AsyncResult
    for job, units in ((skipped, 1), (running, 3), (queued, 1)):
        assert result(job.id).get(60) == expected(units)
    with pytest.raises(TaskRevokedError):
        result(cancelled.id).get(60)
    assert [result(job.id).state for job in (still, deleted)] == ["QUARANTINED", "PENDING"]
    assert cluster.start(1, limit=limit).get(60) == expected(1)
    cluster.drain()
    assert (cluster.callbacks(), cluster.traced("errback")) == fired


@pytest.mark.long
def test_a_rebuild_reads_no_log_that_redis_knows_to_be_finished(cluster, proxy):
    cluster.start_worker()
    cluster.delivered(job := cluster.start(1))
    # Supervisors keep checking the store's latest record, so that has to be another job's.
    cluster.delivered(later := cluster.start(1))
    cluster.drain()
    latest = LatestRecords(cluster.dispatcher.cache)
    wait_for(lambda: {each.job_id for each in latest.read()} == {later.id})
    paths = []
    proxy.fault = lambda method, path: paths.append(path)
    for _ in restart_from_snapshot(cluster):
        pass
    wait_for(cluster.dispatcher.rebuild.complete)
    assert not [path for path in paths if "logs" in path and job.id in path]


@pytest.mark.long
def test_a_result_that_was_forgotten_stays_forgotten(cluster):
    cluster.start_worker()
    job = cluster.start(1)
    job.get(60)
    job.forget()
    cluster.delivered(job)
    cluster.drain()
    cluster.dispatcher.sync(cluster.dispatcher.catalog.view(job.id))
    assert cluster.shop.app.AsyncResult(job.id).state == "PENDING"
