"""What a healthy server will never take is parked. What an outage holds up is not."""

import signal
from contextlib import contextmanager
from sqlite3 import connect

import bulky
import pytest
from bulky import MIB
from cases import long
from celery import chord
from celery.exceptions import ChordError, TaskRevokedError
from faults import fault, hold
from refusing import configured, full, read_only
from servers import Redis, wait_for


@pytest.fixture
def cluster(cluster):
    cluster.module = bulky
    return cluster


@pytest.fixture
def backend(cluster):
    """A result backend that is not the broker."""
    cluster.others.append(server := Redis(cluster.folder / "backend"))
    cluster.given["conf"] = {"result_backend": server.url}
    return server


def parked_delivery(cluster, job, size):
    entry = cluster.parked(job)
    assert entry.part == "delivery"
    assert size in entry.detail
    assert "retry" in entry.detail
    assert "xxx" not in entry.detail
    return entry


@pytest.mark.parametrize(
    ("limit", "value", "mebibytes"),
    [
        long("maxmemory", "20mb", 30),
        ("proto-max-bulk-len", "1mb", 3),
        long("client-query-buffer-limit", "1mb", 3),
    ],
)
def test_a_result_that_can_never_fit_is_parked_until_there_is_room(
    cluster, limit, value, mebibytes
):
    cluster.start_worker()
    link = cluster.shop.callback.si(name="link")
    with configured(cluster.redis, limit, value):
        job = cluster.shop.text_of.apply_async((mebibytes * MIB,), link=link)
        parked_delivery(cluster, job, f"{mebibytes} MiB")
        wait_for(lambda: job.state == "QUARANTINED")
        cluster.lz.quarantine.retry(job.id)
        wait_for(lambda: len(cluster.records(job, "failure")) == 2)
        cluster.drain()
    cluster.lz.quarantine.retry(job.id)
    cluster.delivered(job)
    assert len(job.get(60)) == mebibytes * MIB
    cluster.drain()
    assert cluster.callbacks() == ["link"]
    assert [child.state for child in job.children] == ["SUCCESS"]


def test_a_link_that_is_too_large_for_the_broker_parks_a_job_that_can_be_cancelled(
    cluster, backend
):
    shop = cluster.shop
    cluster.redis.client.config_set("proto-max-bulk-len", "1mb")
    cluster.start_worker()
    links = [shop.callback.si(name="small"), shop.measure.s(name="large")]
    job = shop.text_of.apply_async((3 * MIB,), link=links, link_error=shop.errback.s())
    assert "bulky.measure" in parked_delivery(cluster, job, "3 MiB").detail
    cluster.lz.jobs.cancel(job.id)
    cluster.delivered(job)
    with pytest.raises(TaskRevokedError):
        job.get(60)
    cluster.drain()
    assert (cluster.callbacks(), len(cluster.traced("errback"))) == (["small"], 1)


@pytest.mark.long
def test_results_that_fill_redis_for_each_other_are_all_parked(cluster):
    cluster.redis.client.config_set("maxmemory", "6mb")
    cluster.start_worker(slots=4)
    links = (None, cluster.shop.measure.s(name="link")) * 2
    jobs = [cluster.shop.text_of.apply_async((8 * MIB, fault(hold)), link=each) for each in links]
    wait_for(lambda: all(job.state == "PROGRESS" for job in jobs))
    cluster.set("go")
    for job in jobs:
        parked_delivery(cluster, job, "8 MiB")


@pytest.mark.long
def test_a_chord_goes_on_once_its_member_fits(cluster):
    shop = cluster.shop
    cluster.start_worker()
    with configured(cluster.redis, "proto-max-bulk-len", "1mb"):
        body = chord([shop.text_of.s(3 * MIB), shop.text_of.s(1)], shop.measure.s(name="body"))()
        [entry] = wait_for(cluster.lz.quarantine.list)
    cluster.lz.quarantine.retry(entry.job_id)
    assert body.get(60) == 2
    assert cluster.callbacks() == ["body"]


@pytest.mark.long
def test_celery_fails_a_chord_whose_body_is_too_large_for_the_broker(cluster, backend):
    shop = cluster.shop
    cluster.redis.client.config_set("proto-max-bulk-len", "1mb")
    cluster.start_worker()
    body = chord([shop.text_of.s(3 * MIB), shop.text_of.s(1)], shop.measure.s(name="body"))()
    with pytest.raises(ChordError):
        body.get(60)
    wait_for(lambda: not [*cluster.dispatcher.catalog.ids("live")])


@pytest.mark.long
def test_a_result_that_a_database_refuses_is_parked(cluster):
    pytest.importorskip("sqlalchemy")
    path = cluster.folder / "results.db"
    cluster.given["conf"] = {"result_backend": f"db+sqlite:///{path}"}
    cluster.given["redis_url"] = None
    cluster.dispatcher.results.probe()
    with connect(path) as database:
        database.execute(
            "CREATE TRIGGER at_most BEFORE UPDATE ON celery_taskmeta "
            "WHEN length(NEW.result) > 1000000 BEGIN SELECT RAISE(ABORT, 'too long'); END"
        )
    cluster.start_worker()
    job = cluster.shop.text_of.apply_async((3 * MIB,), link=cluster.shop.callback.si(name="link"))
    parked_delivery(cluster, job, "3 MiB")
    wait_for(lambda: cluster.callbacks())
    assert cluster.shop.text_of.delay(1).get(60) == "x"
    assert cluster.callbacks() == ["link"]


@pytest.mark.long
def test_a_result_that_a_link_cannot_carry_is_parked(cluster):
    cluster.start_worker()
    link = cluster.shop.measure.s(name="link").set(serializer="raw-text")
    job = cluster.shop.text_of.apply_async((5,), link=link)
    parked_delivery(cluster, job, "bytes")


@contextmanager
def down(server):
    server.kill()
    yield
    server.start()


@contextmanager
def frozen(server):
    server.signal(signal.SIGSTOP)
    yield
    server.signal(signal.SIGCONT)


@pytest.mark.parametrize("outage", [long(each) for each in (full, read_only, down, frozen)])
def test_an_outage_of_the_backend_frees_the_slot_and_parks_nobody(cluster, backend, outage):
    cluster.given["conf"] |= {"redis_socket_timeout": 1, "redis_socket_connect_timeout": 1}
    shop = cluster.shop
    cluster.start_worker()
    link = shop.callback.si(name="link").set(ignore_result=True)
    job = shop.text_of.apply_async((3 * MIB, fault(hold)), link=link)
    wait_for(lambda: job.state == "PROGRESS")
    with outage(backend):
        cluster.set("go")
        wait_for(lambda: cluster.callbacks() == ["link"], what="the only slot to be free")
    cluster.delivered(job)
    assert len(shop.app.AsyncResult(job.id).get(60)) == 3 * MIB
    cluster.drain()
    assert cluster.callbacks() == ["link"]
    assert not cluster.records(job, "failure")


@pytest.mark.long
def test_a_redis_that_is_full_for_everybody_parks_nobody(cluster):
    worker = cluster.start_worker()
    job = cluster.shop.text_of.delay(3 * MIB, fault(hold))
    wait_for(lambda: job.state == "PROGRESS")
    with full(cluster.redis):
        cluster.set("go")
        wait_for(lambda: worker.output.count(f"Job {job.id} waits") >= 4)
    assert len(job.get(60)) == 3 * MIB
    assert not cluster.records(job, "failure")


@pytest.mark.long
def test_a_job_whose_own_message_is_too_large_is_parked(cluster):
    shop = cluster.shop
    cluster.start_worker()
    with configured(cluster.redis, "proto-max-bulk-len", "1mb"):
        retried, cancelled = (
            shop.length_of.apply_async(("x" * 2 * MIB,), link_error=shop.errback.s()) for _ in "ab"
        )
        for job in (retried, cancelled):
            assert "2 MiB" in cluster.parked(job).detail
        cluster.lz.jobs.cancel(cancelled.id)
        cluster.delivered(cancelled)
    cluster.lz.quarantine.retry(retried.id)
    assert retried.get(60) == 2 * MIB
    assert [each["job"] for each in cluster.traced("errback")] == [cancelled.id]


@pytest.mark.long
def test_arguments_that_do_not_fit_an_extended_state_do_not_hold_a_job_up(cluster, backend):
    cluster.given["conf"] |= {"result_extended": True}
    backend.client.config_set("proto-max-bulk-len", "1mb")
    cluster.start_worker()
    job = cluster.shop.length_of.delay("x" * 2 * MIB)
    assert "result_extended" in parked_delivery(cluster, job, "2 MiB").detail
    wait_for(lambda: job.state == "QUARANTINED")
