"""The limits that RabbitMQ and SQS put on deliveries, acknowledgements and sizes."""

import signal
import uuid
from contextlib import suppress

import bulky
import pytest
from amqp import ResourceLocked
from celery import Celery
from faults import fault, hold
from servers import Moto, RabbitMq, wait_for
from shop import expected

pytestmark = pytest.mark.long

SETTINGS = {"consumer_timeout": 5000, "channel_tick_interval": 500, "max_message_size": 65536}


@pytest.fixture(scope="module")
def rabbit(tmp_path_factory):
    yield from RabbitMq(tmp_path_factory.mktemp("rabbitmq"), **SETTINGS).serving()


def use(cluster, rabbit, kind="classic", **conf):
    """Give the cluster a queue of its own, and return what counts the messages that wait there."""
    name = uuid.uuid4().hex
    conf |= {"task_default_queue": name, "task_default_queue_type": kind}
    conf |= {"lazaretto_redis_url": cluster.redis.url, "control_exchange": name}
    cluster.given |= {"broker": rabbit.url, "conf": conf}

    def waiting():
        with Celery(broker=rabbit.url, set_as_current=False).connection_for_read() as connection:
            return connection.default_channel.queue_declare(name, passive=True).message_count

    return waiting


def test_a_job_that_is_passed_on_outlasts_a_quorum_queues_delivery_limit(cluster, rabbit):
    use(cluster, rabbit, "quorum", worker_prefetch_multiplier=1)
    new = cluster.start_worker().ready()
    held = [cluster.start(1, {1: fault(hold)}) for _ in range(2)]
    wait_for(lambda: new.output.count("] received") == 2)
    old = cluster.start_worker(SHOP_MODULE="bare_shop").ready()
    link = cluster.shop.callback.s(name="link")
    job = cluster.shop.app.send_task("shop.squares", (3,), link=link, compression="gzip")
    wait_for(lambda: old.output.count(f"Job '{job.id}' is left") > 22, 90)
    old.kill()
    cluster.set("go")
    assert [each.get(60) for each in (*held, job)] == [1, 1, expected(3)]
    assert wait_for(cluster.callbacks) == ["link"]


@pytest.mark.parametrize(("kind", "pool"), [("classic", "prefork"), ("quorum", "threads")])
def test_jobs_behind_a_long_one_outlast_the_consumer_timeout_and_are_not_hoarded(
    cluster, rabbit, kind, pool
):
    waiting = use(cluster, rabbit, kind)
    worker = cluster.start_worker("--pool", pool).ready()
    first = cluster.start(80, {80: fault(hold)}, pace=0.1)
    cluster.wait_for_unit(1, first)
    behind = [cluster.start(2) for _ in range(9)]
    behind.append(cluster.shop.app.send_task("shop.squares", (2,)))
    cluster.wait_for_unit(80, first)
    assert worker.alive
    assert "timed out" not in worker.output
    assert cluster.doctor().get("stuck_jobs", {"jobs": []})["jobs"] in ([], [first.id])
    assert waiting() >= 2
    cluster.set("go")
    assert [job.get(60) for job in (first, *behind)] == [expected(80)] + [expected(2)] * 10
    assert len(cluster.units()) == 100


def test_acknowledged_jobs_of_a_lost_worker_start_elsewhere(cluster, rabbit):
    use(cluster, rabbit)
    worker = cluster.start_worker().ready()
    first = cluster.start(40, {30: fault(hold, times=1)}, pace=0.1)
    behind = [cluster.start(2) for _ in range(3)]
    cluster.wait_for_unit(30, first)
    worker.kill()
    cluster.start_worker()
    assert [job.get(60) for job in (first, *behind)] == [expected(40)] + [expected(2)] * 3


@pytest.mark.parametrize("pool", ["prefork", "solo", "gevent"])
def test_a_message_that_does_meet_the_consumer_timeout_does_not_end_the_worker(
    cluster, rabbit, pool
):
    waiting = use(cluster, rabbit)
    worker = cluster.start_worker("--pool", pool).ready()
    job = cluster.start(80, pace=0.1)
    cluster.wait_for_unit(1)
    plain = [cluster.shop.callback.delay("up", name="plain") for _ in range(2)]
    behind = cluster.start(2)
    assert [each.get(60) for each in (job, *plain, behind)] == [
        expected(80),
        "up",
        "up",
        expected(2),
    ]
    wait_for(lambda: "timed out" in worker.output)
    assert cluster.start(1).get(60) == 1
    assert (worker.alive, waiting(), cluster.units(job)) == (True, 0, [*range(1, 81)])


def test_a_worker_that_connects_again_waits_for_its_control_queue(cluster, rabbit):
    """The broker may still keep that queue for the worker's last connection, as ours does here."""
    use(cluster, rabbit, broker_heartbeat=2)
    worker = cluster.start_worker().ready()
    queue = f"worker1@test.{cluster.given['conf']['control_exchange']}.pidbox"
    with Celery(broker=rabbit.url, set_as_current=False).connection_for_read() as connection:

        def take_the_queue():
            with suppress(ResourceLocked):
                return connection.channel().queue_declare(queue, exclusive=True)

        worker.signal(signal.SIGSTOP)
        wait_for(take_the_queue)
        worker.signal(signal.SIGCONT)
        wait_for(lambda: "RESOURCE_LOCKED" in worker.output)
    assert cluster.start(2).get(30) == expected(2)


@pytest.mark.parametrize("broker", ["rabbitmq", "sqs"])
def test_a_message_that_is_too_large_parks_its_own_job_and_no_other(cluster, request, broker):
    cluster.module = bulky
    if broker == "rabbitmq":
        use(cluster, request.getfixturevalue("rabbit"))
        size = 100_000
    else:
        cluster.others.append(moto := Moto(cluster.folder))
        options = {"is_secure": False, "wait_time_seconds": 1}
        conf = {"broker_transport_options": options, "lazaretto_redis_url": cluster.redis.url}
        cluster.given |= {"broker": moto.url.replace("http://", "sqs://key:secret@"), "conf": conf}
        size = 2**21
    shop = cluster.shop
    cluster.start_worker().ready()
    job = shop.length_of.apply_async(("x" * size,), link_error=shop.errback.s())
    assert [shop.length_of.delay("x" * n).get(60) for n in (1, 20_000)] == [1, 20_000]
    assert "The broker refuses the job's message" in cluster.parked(job).detail
    cluster.lz.jobs.cancel(job.id)
    cluster.delivered(job)

    for link in (shop.measure.s(name="a"), shop.measure.s(name="a") | shop.callback.s(name="b")):
        job = shop.text_of.apply_async((size,), link=link)
        assert cluster.parked(job).part == "delivery"
    assert shop.length_of.delay("abc").get(60) == 3
