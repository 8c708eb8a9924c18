"""Workers of one fleet that differ, in the app's code or in how they name the store."""

import bare_shop
import pytest
from celery.exceptions import NotRegistered
from faults import fault, hold, poison
from servers import wait_for
from shop import expected


def test_a_job_that_a_worker_does_not_know_stays_pending_for_one_that_does(cluster):
    old = cluster.start_worker(SHOP_MODULE="bare_shop").ready()
    job, plain = cluster.start(3), cluster.shop.callback.delay(name="plain")
    assert isinstance(plain.get(60, propagate=False), NotRegistered)
    wait_for(lambda: "is left for another worker" in old.output)
    wait_for(lambda: "No worker knows the task shop.squares" in cluster.cli("show", job.id).stdout)
    assert cluster.doctor()["stuck_jobs"]["jobs"] == [job.id]
    assert job.state == "PENDING"

    cluster.start_worker()
    assert job.get(60) == expected(3)
    # These have no header by which the old worker could tell that they are jobs.
    named = [cluster.shop.app.send_task("shop.squares", (2,)) for _ in range(4)]
    assert [each.get(60) for each in named] == [expected(2)] * 4
    assert "stuck_jobs" not in cluster.doctor()


def test_a_job_that_a_worker_without_lazaretto_has_failed_shows_its_state_again(shared):
    job = shared.shop.squares.apply_async((3,), countdown=600)
    shared.shop.app.backend.mark_as_failure(job.id, NotRegistered("shop.squares"))
    shared.lz.jobs.pause(job.id)
    assert job.state == "PAUSED"


def test_a_retry_to_a_queue_that_nobody_takes_from_warns(shared):
    shared.parked(job := shared.start(2, {2: fault(poison)}))
    retry = ("quarantine", "retry", job.id, "--queue")
    assert "Warning" not in shared.cli(*retry, "celery", "--dry-run").stderr
    assert "No worker takes from the queue tpyo" in shared.cli(*retry, "tpyo").stderr
    assert shared.lz.jobs.show(job.id).why == "No worker takes from the queue tpyo."
    shared.set("fixed")
    shared.shop.app.control.add_consumer("tpyo", reply=True, limit=1, timeout=30)
    assert job.get(60) == expected(2)
    wait_for(lambda: shared.dispatcher.statuses.fleet().may_serve("tpyo"))
    shared.shop.app.control.cancel_consumer("tpyo", reply=True, limit=1, timeout=30)
    wait_for(lambda: not shared.dispatcher.statuses.fleet().may_serve("tpyo"))


def judged_for_a_while(cluster):
    """Returns once every supervisor has had its turn to sweep, and so to judge each lease."""
    client = cluster.redis.client
    for key in wait_for(lambda: client.keys("lazaretto:*:turn:sweep")):
        for _ in range(3):
            client.delete(key)
            wait_for(lambda key=key: client.exists(key))


@pytest.mark.long
def test_two_spellings_of_a_database_host_are_one_fleet(cluster, postgres):
    cluster.module = bare_shop
    cluster.use_postgres(postgres, "localhost")
    workers = {"a": cluster.start_worker("-Q", "a").ready()}
    cluster.use_postgres(postgres, "127.0.0.1")
    workers["b"] = cluster.start_worker("-Q", "b").ready()
    jobs = [cluster.shop.held.apply_async(queue=queue) for queue in workers]
    cluster.wait_for_unit(2, times=2)
    prefixes = cluster.redis.client.keys("lazaretto:????????????:leases")
    assert len(prefixes) == 1
    judged_for_a_while(cluster)
    assert [cluster.records(job, "released") for job in jobs] == [[], []]

    workers["a"].kill()
    cluster.wait_for_state(jobs[0], "queued")
    cluster.set("go")
    cluster.start_worker("-Q", "a")
    assert [job.get(60) for job in jobs] == [[1, 2, 3]] * 2


def test_queued_jobs_do_not_look_lost_under_a_global_keyprefix(cluster):
    options = {"global_keyprefix": "shop:"}
    cluster.given["conf"] = {"broker_transport_options": options}
    cluster.start_worker("-Q", "other").ready()
    job = cluster.start(2, {1: fault(hold)})

    def next_look():
        return cluster.redis.client.zscore(cluster.dispatcher.cache.key("sent-due"), job.id)

    first = next_look()
    wait_for(lambda: next_look() > first + 4)  # which takes two looks
    assert cluster.redis.client.llen("shop:celery") == 1
    cluster.redis.client.delete("shop:celery")
    wait_for(lambda: cluster.redis.client.llen("shop:celery") == 1)
