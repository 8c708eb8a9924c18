"""The records that release 0.2 added open, and their jobs resume."""

import json
import tarfile
from pathlib import Path

import pytest
from released import jobs_0_2 as code

from lazaretto.model.events import Created
from lazaretto.operations.client import Client
from lazaretto.storage.backends.urls import open_store
from lazaretto.tasks.run.hooks import SkippingClock
from lazaretto.worker.in_process import InProcessWorker

STORE = Path(__file__).parent / "0.2.0.tar.gz"
RESULT = {"sums": [60, 100, 280, 30, 660, 60, 60], "inner": 3, "pets": ["Dog", "Dog"], "paid": 500}


@code.lz.job
def reusing(job):
    return [*job.map("shared", code.tenfold, [1, 2, 3, 4], reuse="released")]


@pytest.fixture
def client(tmp_path):
    with tarfile.open(STORE) as packed:
        packed.extractall(tmp_path, filter="data")
    code.ran.clear()
    return Client.on_store(open_store(tmp_path.as_uri())).with_code(code.app)


def finish(client, job_id):
    """The calls that it takes to end the job with the right result."""
    InProcessWorker(client.catalog, code.app, clock=SkippingClock()).drive(job_id)
    assert client.jobs.show(job_id).result == RESULT
    assert client.jobs.audit(job_id).intact
    return [(what, n) for job, what, n in code.ran if job == job_id]


def test_it_has_every_new_kind_of_record():
    fields = set()
    kinds = set()

    def note(found):
        fields.update(found)
        kinds.add(found.get("kind"))
        return found

    with tarfile.open(STORE) as packed:
        for member in packed:
            if "/records/" in member.name:
                json.loads(packed.extractfile(member).read() or "{}", object_hook=note)
    assert kinds >= {"inner", "saved", "step", "step_put_off", "halved", "second_try", "refused"}
    assert fields >= {"in_place", "beside", "more", "partial", "budget", "alone", "sent"}
    assert fields >= {"exact", "marked", "redo", "idempotency_keys", "inputs", "reused"}


ROWS = [("rows", 1), ("rows", 2), ("rows", 3)]
INNER = [("chunk", 0), ("chunk", 1), ("chunk", 2), ("step", 1), ("step", 2)]


@pytest.mark.parametrize(
    ("job_id", "calls"),
    [
        ("new-succeeded", []),
        ("new-inside", INNER[2:]),
        ("new-retried", [*(("many", n) for n in range(1, 12)), *ROWS, *INNER]),
        ("new-patched", [("rows", 2), *INNER]),
        ("new-over-budget", [*ROWS[1:], *INNER]),
    ],
)
def test_a_job_goes_on_where_it_was(client, job_id, calls):
    assert finish(client, job_id) == calls


def test_a_suspect_goes_on_at_the_unit_that_lost_its_worker(client):
    assert finish(client, "new-suspect")[0] == ("outage", 1)


def test_waiting_jobs_take_their_values(client):
    [redo] = client.jobs.show("new-succeeded").redone_by
    for job_id in ("new-unpaid", redo):
        client.jobs.send(job_id, "paid", 500)
        assert finish(client, job_id) == []


def test_calls_with_an_unknown_outcome_are_not_made_again(client):
    client.quarantine.supply("new-in-step", 2)
    assert finish(client, "new-in-step") == []
    client.quarantine.supply("new-unknown", 10, unit=1)
    client.quarantine.retry("new-unknown", unit=2)
    assert [n for what, n in finish(client, "new-unknown") if what == "once"] == [2]


def test_a_refused_request_is_still_shown(client):
    [request] = client.jobs.show("new-refused").requests
    assert (request.action, request.status) == ("pause", "refused")
    client.quarantine.retry("new-refused")
    assert ("shared", 1) not in finish(client, "new-refused")


def test_a_name_of_format_1_is_reused_after_one_accept(client):
    def run(job_id):
        client.catalog.create(Created(id=job_id, task=reusing.name), "test")
        InProcessWorker(client.catalog, code.app, clock=SkippingClock()).drive(job_id)
        return client.jobs.show(job_id)

    [entry] = run("first").quarantine
    assert (entry.part, "did not record its code" in entry.detail) == ("function", True)
    client.quarantine.accept("first")
    InProcessWorker(client.catalog, code.app, clock=SkippingClock()).drive("first")
    assert client.jobs.show("first").result == run("second").result == [10, 20, 30, 40]
    assert code.ran == [("first", "shared", 4)]
