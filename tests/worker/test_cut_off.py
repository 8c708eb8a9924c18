"""One worker loses Redis or the store, and the others do not."""

import json

import pytest
from cases import long
from chaos.relay import DROPPED, REFUSED, Relay
from faults import fault, hold, segfault
from servers import wait_for
from shop import expected

HELD = fault(hold)
WAYS = [REFUSED, long(DROPPED)]


class Line:
    """One worker's own way to a server."""

    def __init__(self, port):
        self._relay = Relay(port)
        self.port = self._relay.listen("127.0.0.1", lambda address: "it")

    def cut(self, how):
        self._relay.set_troubles({("it", how)})

    def mend(self):
        self._relay.set_troubles(())


def with_own_redis_line(cluster, **options):
    line = Line(cluster.redis.port)
    url = f"redis://127.0.0.1:{line.port}/0"
    settings = json.dumps(cluster.given | {"broker": url, "redis_url": url})
    return cluster.start_settled_worker(SHOP=settings, **options).ready(), line


def with_own_store_line(cluster, minio, **options):
    line = Line(minio.port)
    url = f"http://127.0.0.1:{line.port}"
    return cluster.start_settled_worker(AWS_ENDPOINT_URL=url, **options).ready(), line


def lease_of(cluster, worker):
    return next((e for e in cluster.dispatcher.leases.all() if e.worker == worker.name), None)


def wait_out_a_lease(cluster, worker):
    """Until supervisors have renewed it for longer than it would have lasted."""
    seen = set()

    def has_lasted():
        seen.add(tuple(lease.signs) if (lease := lease_of(cluster, worker)) else ())
        return len(seen - {()}) > 6

    wait_for(has_lasted)


def signs(cluster):
    return cluster.dispatcher.catalog.store.names("alive")


@pytest.mark.parametrize(
    ("how", "times"), [(REFUSED, 1), pytest.param(DROPPED, 4, marks=pytest.mark.long)]
)
def test_a_worker_that_loses_redis_keeps_its_job(cluster, how, times):
    worker, line = with_own_redis_line(cluster)
    job = cluster.start(3, {2: HELD}, max_attempts=1)
    cluster.wait_for_unit(2)
    cluster.start_worker().ready()
    for _ in range(times):
        line.cut(how)
        wait_out_a_lease(cluster, worker)
        found = cluster.doctor()["cut_off_workers"]
        assert (found["detail"], found["jobs"]) == (f"{worker.name} cannot reach Redis.", [job.id])
        line.mend()
        wait_for(lambda: not (signs(cluster) or lease_of(cluster, worker).cut_off_from))
    cluster.set("go")
    assert job.get(60) == expected(3)
    assert (cluster.units(), len(cluster.records(job, "claimed"))) == ([1, 2, 3], 1)


@pytest.mark.long
def test_its_death_is_noticed_all_the_same(cluster):
    worker, line = with_own_redis_line(cluster)
    job = cluster.start(3, {2: fault(hold, times=1)})
    cluster.wait_for_unit(2)
    cluster.start_worker().ready()
    line.cut(REFUSED)
    wait_out_a_lease(cluster, worker)
    worker.kill()
    assert job.get(60) == expected(3)
    wait_for(lambda: not (signs(cluster) or lease_of(cluster, worker)))


@pytest.mark.long
def test_what_it_cannot_do_without_redis_is_done_elsewhere(cluster):
    worker, line = with_own_redis_line(cluster, slots=3)
    link = cluster.shop.callback.s(name="link")
    ending = cluster.shop.squares.apply_async((2, {2: HELD}), link=link)
    limited = cluster.start(4, {2: HELD}, limit={"name": "api", "rate": "100/s"}, max_attempts=1)
    crashing = cluster.start(3, {2: fault(segfault, times=1, after_flag="go")})
    cluster.wait_for_unit(2, times=3)
    prefetched = cluster.start(1)
    wait_for(lambda: len(cluster.dispatcher.leases.living()[0].held) == 4)
    cluster.start_worker().ready()
    line.cut(REFUSED)
    cluster.set("go")
    results = [job.get(60) for job in (ending, limited, crashing, prefetched)]
    assert results == [*map(expected, (2, 4, 3, 1))]
    assert cluster.units(limited) == [1, 2, 3, 4]
    assert not cluster.records(ending, "failure") + cluster.records(limited, "failure")
    # A try that began before the takeover may still send the callback, as promise 7 says.
    wait_out_a_lease(cluster, worker)
    line.mend()
    wait_for(lambda: not [*cluster.folder.glob("lazaretto-worker-*/held/*")])
    assert cluster.callbacks() == ["link"]


@pytest.mark.parametrize("how", WAYS)
def test_a_worker_that_loses_the_store_gives_its_jobs_to_one_that_has_it(cluster, minio, how):
    worker, line = with_own_store_line(cluster, minio)
    running = cluster.start(3, {2: HELD}, max_attempts=1)
    cluster.wait_for_unit(2)
    prefetched = cluster.start(1)
    wait_for(lambda: len(lease_of(cluster, worker).held) == 2)
    line.cut(how)
    by_name = cluster.shop.app.send_task("shop.squares", (2,))
    cluster.set("go")
    wait_for(lambda: lease_of(cluster, worker).cut_off_from)
    assert cluster.doctor()["cut_off_workers"]["detail"] == f"{worker.name} cannot reach the store."
    cluster.start_worker()
    assert [job.get(90) for job in (running, prefetched, by_name)] == [*map(expected, (3, 1, 2))]
    assert not cluster.records(running, "failure")

    line.mend()
    wait_for(lambda: not (lease := lease_of(cluster, worker)).held and not lease.cut_off_from)
    assert [*map(cluster.units, (running, prefetched, by_name))] == [[1, 2, 2, 3], [1], [1, 2]]


@pytest.mark.long
def test_a_unit_that_must_not_run_twice_stays_with_it(cluster, minio):
    worker, line = with_own_store_line(cluster, minio, slots=2)
    once = cluster.start(2, {1: HELD}, idempotent=False)
    plain = cluster.start(2, {1: HELD})
    cluster.wait_for_unit(1, times=2)
    cluster.start_worker().ready()
    line.cut(REFUSED)
    cluster.set("go")
    assert plain.get(60) == expected(2)
    assert once.id in lease_of(cluster, worker).waiting
    line.mend()
    assert (once.get(60), cluster.units(once)) == (expected(2), [1, 2])
