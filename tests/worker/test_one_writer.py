"""Whatever is delivered twice or wakes up late, a job has one owner."""

import signal

import pytest
from faults import fault, hold, hold_the_gil, poison, segfault
from servers import is_gone, wait_for
from shop import expected


def test_a_frozen_worker_that_wakes_adds_nothing_and_its_unit_is_stopped(cluster):
    frozen = cluster.start_worker()
    job = cluster.start(
        5, {3: fault(hold, with_subprocess=True, times=1), 4: fault(hold, until="end")}
    )
    [started] = wait_for(lambda: cluster.traced("subprocess"))
    successor = cluster.start_worker().ready()
    frozen.signal(signal.SIGSTOP)
    cluster.wait_for_unit(4)
    frozen.signal(signal.SIGCONT)
    wait_for(lambda: is_gone(started["pid"]) and is_gone(started["child"]))
    cluster.set("end")

    assert job.get(60) == expected(5)
    assert cluster.units() == [1, 2, 3, 3, 4, 5]
    writers = [record["by"] for record in cluster.records(job, "checkpoint")]
    assert set(writers[2:]) == {successor.name}
    assert not cluster.records(job, "failure")
    assert frozen.alive


@pytest.mark.long
def test_a_woken_unit_that_finishes_at_once_cannot_checkpoint(cluster):
    frozen = cluster.start_worker()
    job = cluster.start(5, {3: fault(hold, times=1)})
    cluster.wait_for_unit(3)
    successor = cluster.start_worker().ready()
    frozen.signal(signal.SIGSTOP)
    cluster.delivered(job)
    successor.kill()
    log = cluster.records(job)
    cluster.set("go")
    frozen.signal(signal.SIGCONT)
    cluster.drain()
    assert cluster.records(job) == log
    assert (job.get(60), cluster.units()) == (expected(5), [1, 2, 3, 3, 4, 5])


def test_duplicate_messages_start_nothing(cluster):
    shop = cluster.shop
    cluster.start_worker(slots=2)
    link = shop.callback.s(name="link")
    job = shop.squares.apply_async((4, {2: fault(hold), 3: fault(poison)}), link=link)

    def duplicate():
        for headers in ({}, {"lazaretto_dispatch": 1}):
            shop.app.send_task("shop.squares", (4,), task_id=job.id, link=link, headers=headers)
        cluster.drain()

    cluster.wait_for_unit(2)
    duplicate()
    cluster.set("go")
    cluster.parked(job)
    duplicate()
    wait_for(lambda: job.state == "QUARANTINED")
    cluster.lz.quarantine.skip(job.id)
    cluster.delivered(job)
    duplicate()
    assert job.get(60) == expected(4, without=[3])
    assert (cluster.units(), cluster.callbacks()) == ([1, 2, 3, 4], ["link"])


def test_celerys_own_redelivery_settings_change_nothing(cluster):
    names = ("acks_late", "reject_on_worker_lost", "retry_on_worker_lost", "track_started")
    cluster.given["conf"] = {f"task_{name}": True for name in names}
    cluster.start_worker()
    cluster.parked(job := cluster.start(3, {2: fault(segfault)}))
    cluster.drain()
    assert (cluster.units(), job.state) == ([1, 2, 2, 2], "QUARANTINED")
    wait_for(lambda: not cluster.redis.client.hlen("unacked"))


@pytest.mark.long
def test_a_unit_that_holds_the_gil_past_the_lease_keeps_its_job(cluster):
    for _ in range(2):
        cluster.start_worker().ready()
    job = cluster.start(2, {1: fault(hold_the_gil, seconds=6)})
    assert job.get(60) == expected(2)
    assert cluster.units() == [1, 2]


@pytest.mark.long
def test_several_supervisors_give_one_verdict(cluster):
    doomed = cluster.start_worker(slots=2)
    jobs = [cluster.start(3, {2: fault(hold, times=1)}) for _ in range(2)]
    cluster.wait_for_unit(2, times=2)
    for worker in [cluster.start_worker() for _ in range(3)]:
        worker.ready()
    doomed.kill()
    for job in jobs:
        assert job.get(60) == expected(3)
        assert cluster.units(job) == [1, 2, 2, 3]
        assert len(cluster.records(job, "released")) == 1
