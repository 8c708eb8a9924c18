"""A store that loses replies, throttles, lies or rots."""

import itertools

import pytest
from cases import long
from faults import fault, hold
from servers import BUCKET, wait_for
from shop import expected

from lazaretto.model import records
from lazaretto.storage.log.reader import LogReader


def record_key(cluster, job, seq):
    return f"{cluster.prefix}/{LogReader(None, job.id).slot(seq)}"


def test_lost_replies_and_error_answers_cost_nothing(cluster, proxy):
    cluster.start_worker().ready()
    job = cluster.start(12, {1: fault(hold)}, max_attempts=1)
    cluster.wait_for_unit(1)
    answers = itertools.cycle(["lose reply", None, 409, None, 500, None, 503, None, None])
    proxy.fault = lambda method, path: next(answers) if method == "PUT" else None
    cluster.set("go")
    assert job.get(90) == expected(12)
    assert cluster.units() == list(range(1, 13))
    assert len(cluster.records(job, "claimed")) == 1


def test_a_store_that_ignores_conditions_is_refused_at_start_up(cluster, proxy):
    proxy.fault = lambda method, path: "ignore condition"
    worker = cluster.start_worker()
    assert worker.process.wait(60) == 1
    assert "ignores conditional writes" in worker.output


@pytest.mark.parametrize(("unit", "damage"), [(75, "flip"), long(10, "flip"), long(75, "delete")])
def test_a_damaged_record_parks_its_job_which_resumes_from_before_it(cluster, minio, unit, damage):
    worker = cluster.start_worker()
    job = cluster.start(90, {80: fault(hold, times=1)})
    cluster.wait_for_unit(80)
    worker.kill()
    where = {"Bucket": BUCKET, "Key": record_key(cluster, job, unit + 2)}
    data = minio.client.get_object(**where)["Body"].read()
    minio.client.delete_object(**where)
    if damage == "flip":
        minio.client.put_object(**where, Body=data.replace(b'"value":', b'"value":1'))
    cluster.start_worker()

    wait_for(lambda: job.state == "QUARANTINED")
    entry = cluster.parked(job)
    assert (entry.cause, f"Record {unit + 2} " in entry.detail) == ("corrupt_log", True)
    assert cluster.start(3).get(60) == expected(3)
    before = len(cluster.units(job))
    cluster.cli("quarantine", "retry", job.id)
    assert job.get(60) == expected(90)
    assert cluster.units(job)[before:] == list(range(unit, 91))


def test_a_log_in_a_newer_format_is_left_alone(cluster, minio):
    job = cluster.start(2)
    newer = records.with_checksum({"format": records.FORMAT + 1, "seq": 2})
    minio.client.put_object(Bucket=BUCKET, Key=record_key(cluster, job, 2), Body=newer)
    worker = cluster.start_worker()
    assert cluster.start(3).get(60) == expected(3)
    assert "is left for another worker" in worker.output
    assert LogReader(cluster.dispatcher.catalog.store, job.id).last_seq() == 2
    assert (job.state, cluster.units(job)) == ("PENDING", [])
    assert "Upgrade Lazaretto" in cluster.cli("show", job.id, expect=1).stderr
    assert len(cluster.lz.jobs.list()) == 1
    assert cluster.json("jobs")[0]["state"] == "queued"  # as Redis last knew it
