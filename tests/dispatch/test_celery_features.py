"""A job is still a Celery task."""

import time

import pytest
from celery.exceptions import TaskRevokedError
from cluster import CELERY
from faults import fault, hold, poison, segfault
from servers import RabbitMq, Server, is_gone, wait_for
from shop import expected

from lazaretto.errors import Refused


def test_revoke_cancels_a_job_in_any_state_and_fires_its_errback_once(shared):
    shop = shared.shop
    faults = ({1: fault(poison)}, {1: fault(hold, with_subprocess=True)}, {})
    jobs = [shop.squares.apply_async((2, each), link_error=shop.errback.s()) for each in faults]
    [started] = wait_for(lambda: shared.traced("subprocess"))
    for job in reversed(jobs):
        job.revoke()
        shared.wait_for_state(job, "cancelled")
    for job in jobs:
        shared.delivered(job)
        with pytest.raises(TaskRevokedError):
            job.get(60)
    wait_for(lambda: is_gone(started["pid"]) and is_gone(started["child"]))
    shared.drain()
    assert sorted(each["job"] for each in shared.traced("errback")) == sorted(j.id for j in jobs)
    assert shared.units() == [1, 1]
    assert shared.lz.quarantine.list() == []


def test_pause_waits_for_the_unit_and_resume_goes_on_from_the_next(shared):
    job = shared.start(5, {2: fault(hold)})
    shared.wait_for_unit(2)
    assert "The request to pause it is stored" in shared.cli("pause", job.id).stdout
    shared.set("go")
    wait_for(lambda: job.state == "PAUSED")
    shared.drain()
    assert (shared.state(job), shared.units()) == ("paused", [1, 2])
    shared.cli("resume", job.id)
    assert (job.get(60), shared.units()) == (expected(5), [1, 2, 3, 4, 5])
    assert "already succeeded" in shared.cli("cancel", job.id, expect=1).stderr


def test_expires_applies_only_until_the_job_has_started(shared):
    shop = shared.shop
    shared.workers[0].ready()
    started = shop.squares.apply_async(
        (2, {1: fault(hold), 2: fault(segfault, times=1)}), expires=4
    )
    late = [
        shop.squares.apply_async((2,), expires=4),
        shop.app.send_task("nightly", (2,), expires=4),
    ]
    deadline = time.time() + 4
    shared.wait_for_unit(1)
    wait_for(lambda: time.time() > deadline)
    shared.set("go")
    assert started.get(60) == expected(2)
    for job in late:
        with pytest.raises(TaskRevokedError, match="expired"):
            job.get(60)
    assert shared.units() == [1, 2, 2]


def test_a_countdown_is_kept_in_the_log_and_not_by_a_worker(shared):
    shared.workers[0].ready()
    earliest = time.time() + 3
    jobs = [
        shared.shop.squares.apply_async((1,), countdown=3),
        shared.shop.app.send_task("shop.squares", (1,), countdown=3),
    ]
    assert [job.get(60) for job in jobs] == [1, 1]
    assert min(each["at"] for each in shared.traced("unit")) > earliest - 0.1
    assert all(shared.records(job, "woken") for job in jobs)


def test_a_resume_keeps_to_the_jobs_queue(cluster):
    cluster.given["conf"] = {"task_routes": {"nightly": {"queue": "night"}}}
    cluster.start_worker("-Q", "night,other")
    routed = cluster.shop.nightly.delay(2, {2: fault(segfault, times=1)})
    named = cluster.shop.app.send_task(
        "shop.squares", (2, {2: fault(segfault, times=1)}), queue="other"
    )
    assert routed.get(60) == named.get(60) == expected(2)


@pytest.mark.long
def test_beat_starts_jobs(cluster):
    entry = {"task": "shop.squares", "schedule": 1, "args": [2]}
    cluster.given["conf"] = {"beat_schedule": {"often": entry}}
    cluster.start_worker()
    cluster.others.append(beat := Server())
    command = [*CELERY, "beat", "--schedule", cluster.folder / "schedule"]
    beat.launch(command, cluster.folder / "beat.log", **cluster.environment)
    [job, *_] = wait_for(lambda: cluster.lz.jobs.list("succeeded"))
    assert job.result == expected(2)


def test_an_id_is_one_call_for_life(cluster):
    cluster.start(2, task_id="once")
    cluster.start(2, task_id="once")
    with pytest.raises(Refused, match="another call"):
        cluster.start(3, task_id="once")
    assert cluster.redis.client.llen("celery") == 1


@pytest.mark.long
def test_rabbitmq_can_be_the_broker_with_redis_for_leases(cluster):
    rabbit = RabbitMq(cluster.folder)
    cluster.others += [rabbit, rabbit.names]
    rabbit.ready()
    cluster.given |= {"broker": rabbit.url}
    refused = cluster.start_worker()
    assert refused.process.wait(60) == 1
    assert "Set LAZARETTO_REDIS_URL" in refused.output

    cluster.given["conf"] = {"lazaretto_redis_url": cluster.redis.url}
    worker = cluster.start_worker()
    link = cluster.shop.callback.s(name="link")
    job = cluster.shop.squares.apply_async(
        (6, {2: fault(hold, times=1), 4: fault(segfault)}), link=link
    )
    cluster.wait_for_unit(2)
    worker.kill()
    cluster.start_worker()
    cluster.parked(job)
    cluster.redis.client.flushall()
    cluster.lz.quarantine.skip(job.id)
    assert job.get(60) == expected(6, without=[4])
    cluster.drain()
    assert (cluster.units(), cluster.callbacks()) == ([1, 2, 2, 3, 4, 4, 4, 5, 6], ["link"])


def test_a_callback_that_cannot_be_called_holds_up_neither_the_result_nor_the_others(shared):
    shop = shared.shop
    job = shop.squares.s(2).set(link=[shop.crash.s(), shop.callback.s(name="link")])
    tail = (job | shop.crash.s()).delay()
    assert isinstance(tail.get(60, propagate=False), TypeError)
    assert tail.parent.get(60) == expected(2)
    shared.drain()
    assert shared.callbacks() == ["link"]


def test_a_message_by_name_that_cannot_be_stored_fails_once(shared):
    [worker] = shared.workers
    sent = shared.shop.app.send_task("shop.words", ["caf\udce9"])
    assert "cannot be stored" in str(sent.get(60, propagate=False))
    shared.drain()
    assert worker.output.count(f"[{sent.id}] received") == 1


def test_an_app_with_no_result_backend(cluster):
    cluster.given["redis_url"] = None
    cluster.start_worker()
    link = cluster.shop.callback.s(name="link")
    cluster.parked(job := cluster.shop.squares.apply_async((3, {2: fault(segfault)}), link=link))
    cluster.lz.quarantine.skip(job.id)
    assert cluster.json("watch", job.id)["result"] == expected(3, without=[2])
    assert wait_for(cluster.callbacks) == ["link"]
