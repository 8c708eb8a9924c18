"""A job that has to wait frees its worker, and uses no attempt."""

import pytest
from celery.exceptions import TaskRevokedError
from faults import (
    connection_error,
    fault,
    hold,
    poison,
    retry_later,
    value_error,
)
from servers import wait_for
from shop import expected


def test_a_long_wait_holds_no_slot(cluster):
    cluster.given["retry_backoff_seconds"] = 200
    cluster.start_worker()
    failing, put_off = (
        cluster.start(2, {2: fault(value_error)}),
        cluster.start(2, {2: fault(retry_later, seconds=600)}),
    )
    assert cluster.start(3).get(60) == expected(3)
    assert [cluster.state(job) for job in (failing, put_off)] == ["waiting", "waiting"]
    assert 100 <= cluster.records(failing, "failure")[0]["wait"]["seconds"] <= 200


def test_being_put_off_uses_no_attempt_until_retry_for_is_spent(shared):
    later = shared.start(2, {2: fault(retry_later, times=5)}, max_attempts=1)
    transient = shared.start(
        2, {2: fault(connection_error, times=4)}, max_attempts=1, transient=True
    )
    endless = shared.start(2, {2: fault(retry_later)}, retry_for=1)
    assert later.get(60) == transient.get(60) == expected(2)
    assert {each["attempt"] for each in shared.traced("unit")} == {1}
    assert "retry_for" in shared.parked(endless).detail


def test_an_exclusive_job_waits_for_a_parked_one(shared):
    first = shared.shop.nightly.delay(2, {2: fault(poison)})
    shared.parked(first)
    second = shared.shop.app.send_task("nightly", (2,))
    wait_for(lambda: len(shared.lz.jobs.list("waiting")) == 1)
    assert first.id in shared.lz.jobs.show(second.id).why
    assert shared.units(second) == []
    shared.lz.quarantine.skip(first.id)
    assert (first.get(60), second.get(60)) == (expected(1), expected(2))


def test_an_exclusive_job_can_be_skipped_visibly_and_by_argument(cluster):
    cluster.start_worker(slots=2)
    first = cluster.shop.per_size.delay(2, {1: fault(hold)})
    cluster.wait_for_unit(1)
    with pytest.raises(TaskRevokedError, match=f"Skipped.*{first.id}"):
        cluster.shop.per_size.delay(2).get(60)
    assert cluster.shop.per_size.delay(3).get(60) == expected(3)
