"""A running job hears a pause or a cancel from the store alone."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest
from cases import long
from cluster import LAZARETTO
from faults import fault, hold
from servers import is_gone, wait_for
from shop import expected

from lazaretto.model import events as ev
from lazaretto.operations.client import Client
from lazaretto.storage.backends.urls import open_store

OUTAGES = [long("killed"), long("hanging")]
HELD = fault(hold)


@contextmanager
def redis_away(cluster, how):
    cluster.redis.kill() if how == "killed" else cluster.redis.signal(signal.SIGSTOP)
    yield
    cluster.redis.start() if how == "killed" else cluster.redis.signal(signal.SIGCONT)


def store_only(cluster):
    return Client.on_store(cluster.dispatcher.catalog.store)


def wait_for_logs(cluster, ids, state):
    catalog = cluster.dispatcher.catalog
    wait_for(lambda: {catalog.view(each).state.name for each in ids} == {state}, what=state)


def children_of(cluster, job):
    return cluster.dispatcher.catalog.view(job.id).state.open_children


def wait_for_deaths(cluster, *kinds):
    pids = [e.get("child", e["pid"]) for kind in kinds for e in cluster.traced(kind)]
    wait_for(lambda: all(map(is_gone, pids)), what="the units' end")


def nothing_is_left(cluster):
    catalog = cluster.dispatcher.catalog
    return not [*catalog.ids("live")] and not [*catalog.inbox.all()]


@pytest.mark.parametrize("how", OUTAGES)
def test_a_cancel_kills_the_unit_and_a_pause_lets_it_finish_while_redis_is_away(cluster, how):
    cluster.start_worker(slots=2)
    errback = cluster.shop.errback.s()
    stuck = {1: fault(hold, until="never", with_subprocess=True)}
    doomed = cluster.shop.squares.apply_async((3, stuck), link_error=errback)
    paused = cluster.shop.squares.delay(100, {2: HELD}, pace=0.02)
    cluster.wait_for_unit(2, paused)
    wait_for(lambda: cluster.traced("subprocess"))
    with redis_away(cluster, how):
        said = cluster.cli("pause", paused.id).stdout
        assert said == f"Job {paused.id} is still running. The request to pause it is stored.\n"
        said = cluster.cli("cancel", doomed.id, "--yes").stdout
        assert "is cancelled." in said or "The request to cancel it is stored." in said
        wait_for_logs(cluster, [doomed.id], "cancelled")
        wait_for_deaths(cluster, "subprocess")
        cluster.set("go")
        wait_for_logs(cluster, [paused.id], "paused")
        shown = cluster.json("show", paused.id)
        assert (shown["state"], shown["units_done"], shown["requests"]) == ("paused", 2, [])
    cluster.delivered(doomed)
    cluster.cli("resume", paused.id)
    wait_for_logs(cluster, [paused.id], "succeeded")
    assert cluster.lz.jobs.show(paused.id).result == expected(100)
    assert cluster.units(paused) == [*range(1, 101)]
    assert (len(cluster.traced("errback")), cluster.units(doomed)) == (1, [1])
    wait_for(lambda: nothing_is_left(cluster))


@pytest.mark.parametrize("how", OUTAGES)
def test_shards_pause_and_a_parents_child_is_cancelled_while_redis_is_away(cluster, how):
    cluster.start_worker("--prefetch-multiplier=1", slots=3)
    sharded = cluster.start(8, {1: HELD, 2: HELD}, shards=2)
    wait_for(lambda: len(cluster.units(sharded)) == 2)
    parent = cluster.shop.delegating.delay("shop.squares", [], {3: fault(hold, until="never")})
    cluster.wait_for_unit(3)
    shards, children = children_of(cluster, sharded), children_of(cluster, parent)
    with redis_away(cluster, how):
        assert "Still running: 2 of its shards." in cluster.cli("pause", sharded.id).stdout
        cluster.cli("cancel", parent.id, "--yes")
        wait_for_logs(cluster, [parent.id, *children], "cancelled")
        cluster.set("go")
        wait_for_logs(cluster, [sharded.id, *shards], "paused")
        assert sorted(cluster.units(sharded)) == [1, 2]
    cluster.cli("resume", sharded.id)
    wait_for_logs(cluster, [sharded.id], "succeeded")
    assert cluster.lz.jobs.show(sharded.id).result == expected(8)
    wait_for(lambda: nothing_is_left(cluster))


@pytest.mark.parametrize("how", OUTAGES)
def test_shards_hear_an_operator_with_only_the_store_while_redis_is_away(cluster, how):
    cluster.start_worker(slots=3)
    job = cluster.start(8, dict.fromkeys(range(1, 5), HELD), shards=4)
    wait_for(lambda: len(cluster.units(job)) == 3)
    with redis_away(cluster, how):
        cancel_without_the_app(cluster, job)
        wait_for_logs(cluster, children_of(cluster, job), "cancelled")
        wait_for_deaths(cluster, "unit")
    wait_for(lambda: nothing_is_left(cluster))
    assert len(cluster.units(job)) == 3


def cancel_without_the_app(cluster, job):
    environment = os.environ | {"LAZARETTO_STORE": cluster.given["store"]}
    subprocess.run([*LAZARETTO, "cancel", job.id, "--yes"], env=environment, check=True)


@pytest.mark.long
def test_an_operator_with_no_redis_is_heard_long_before_a_supervisors_next_round(cluster, proxy):
    cluster.given["lease_seconds"] = 600
    cluster.start_worker()
    job = cluster.start(3, {2: HELD})
    cluster.wait_for_unit(2)

    def listings():
        return sum("list-type" in path and "inbox" in path for _, path in proxy.requests)

    def wait_for_looks_at_the_bell(count):
        proxy.requests.clear()
        wait_for(lambda: sum("inbox-bell" in path for _, path in proxy.requests) >= count)

    wait_for_looks_at_the_bell(4)
    wait_for_looks_at_the_bell(3)
    assert listings() == 0
    store_only(cluster).jobs.cancel(job.id)
    cluster.delivered(job)
    assert (cluster.state(job), cluster.units()) == ("cancelled", [1, 2])


def test_a_cancel_with_the_store_alone_reaches_all_descendants(tmp_path):
    client = Client.on_store(open_store(tmp_path.as_uri()))
    catalog = client.catalog
    family = {"parent": ["child"], "child": ["queued", "running"], "queued": [], "running": []}
    for job_id, children in family.items():
        log = catalog.create(ev.Created(id=job_id, task="t"), "test")
        if job_id != "queued":
            log.append(ev.Claimed(owner=ev.Owner(lease="", run="", worker="w", pid=1)))
        if children:
            log.append(ev.Spawned(stage="s", children=children, total=len(children)))
            log.append(ev.Waiting(wait=ev.Wait(why="", children="s")))
    client.jobs.cancel("parent")
    states = [client.jobs.show(job_id).state for job_id in family]
    assert states == ["cancelled", "cancelled", "cancelled", "running"]
    assert [each.action for each in client.jobs.show("running").requests] == ["cancel"]
    assert {item.job_id for item in catalog.inbox.all()} == {*family}
