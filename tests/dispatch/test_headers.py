"""A job sees what a plain task in the same app sees."""

import os
from contextlib import closing, contextmanager

import pytest
import tenants
from celery_once import AlreadyQueued
from cluster import Cluster
from faults import fault, poison, retry_later, sigkill, value_error
from servers import wait_for

CALLER = {"by_caller": "request-7"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, minio):
    """One for all the tests here, which leave its worker up."""
    with closing(Cluster(tmp_path_factory.mktemp("tenants"), minio.url)) as cluster:
        cluster.module = tenants
        cluster.start_worker(C_FORCE_ROOT="1")
        yield cluster


@pytest.fixture
def app(cluster):
    os.environ["AWS_ENDPOINT_URL"] = cluster.endpoint
    return cluster.shop


@contextmanager
def acting_for(name):
    before = tenants.tenant.set(name)
    yield
    tenants.tenant.reset(before)


def test_headers_stay_through_every_kind_of_resume_and_reach_shards_and_children(cluster, app):
    faults = [
        fault(sigkill, times=1),
        fault(value_error, times=1),
        fault(retry_later, times=1),
        None,
    ]
    with acting_for("acme"):
        expected = app.plain.apply_async(headers={**CALLER}).get(60)
        jobs = [
            app.looking.apply_async((faults,), options, headers={**CALLER}, countdown=countdown)
            for options, countdown in [
                ({}, None),
                ({}, 1),
                ({"shards": 2}, None),
                ({"concurrency": 2}, None),
                ({"child": app.looking.name}, None),
            ]
        ]
        parked = app.looking.apply_async(([fault(poison, times=1)],), headers={**CALLER})
    assert expected[:4].count([None, None]) == 0
    cluster.parked(parked)
    with acting_for("ops"):
        app.lz.quarantine.retry(parked.id)
    for job in (*jobs, parked):
        job.get(90)
    seen = [each["seen"] for each in cluster.traced("context")]
    assert len(seen) > 60
    assert [each for each in seen if each != expected] == []


def test_celery_once_holds_its_lock_from_the_call_until_the_job_ends(cluster, app):
    first = app.once.delay(1)
    with pytest.raises(AlreadyQueued):
        app.once.delay(1)
    wait_for(lambda: len(cluster.records(first, "claimed")) == 2)
    with pytest.raises(AlreadyQueued):
        app.once.delay(1)
    other = app.once.delay(2)
    cluster.set("go")
    assert (first.get(60), other.get(60)) == (1, 2)
    # The worker has one slot, so by now it has run the first job's `after_return`.
    app.plain.delay().get(60)
    assert app.once.delay(1).get(60) == 1


def test_arguments_arrive_as_they_were_sent_before_and_after_a_crash(cluster, app):
    app.typed.delay({1: 0.5}).get(60)
    app.typed.apply_async(({2: 1.5}, tenants.LOOSE), serializer="pickle").get(60)
    sent = [[{1: 0.5}, None]] * 2 + [[{2: 1.5}, tenants.LOOSE]] * 2
    assert [each["seen"] for each in cluster.traced("arguments")] == [*map(repr, sent)]


def test_what_hooks_do_to_the_arguments_reaches_the_job(app):
    with acting_for("acme"):
        plain, job = (task.delay("a", second="b", third="c") for task in (app.echo_plain, app.echo))
    assert job.get(60) == plain.get(60) == [["A", "added"], {"second": "B", "third": "acme"}]
