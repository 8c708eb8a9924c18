"""What was released keeps working: its names, and the stores that it wrote."""

import tarfile
from pathlib import Path

import pytest
from released import jobs as code
from released.surface import surface

from lazaretto import LazarettoError
from lazaretto.model import rules
from lazaretto.operations.client import Client
from lazaretto.storage.backends.urls import open_store
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.hooks import SkippingClock
from lazaretto.worker.in_process import InProcessWorker

RELEASED = Path(__file__).parent
STATES = (
    "queued",
    "running",
    "waiting",
    "paused",
    "quarantined",
    "succeeded",
    "failed",
    "cancelled",
)


def test_every_public_name_argument_and_flag_is_still_there_and_is_listed():
    listed, found = {*(RELEASED / "surface.txt").read_text().splitlines()}, {*surface()}
    assert sorted(listed - found) == [], "a released program may depend on these"
    assert sorted(found - listed) == [], "the reference shows these, so add them to surface.txt"


def expected(units):
    sums = [f"{units * (units + 1) / 8:.2f}", "205.00", "5.25", "5.25"]
    return {"sums": sums, "large": 40_000, "notes": 7, "children": [2, 4], "signed": True}


@pytest.fixture(params=sorted(RELEASED.glob("*.tar.gz")), ids=lambda path: path.name)
def client(request, tmp_path):
    with tarfile.open(request.param) as packed:
        packed.extractall(tmp_path, filter="data")
    return Client.on_store(open_store(tmp_path.as_uri())).with_code(code.app)


@pytest.mark.parametrize(
    ("job_id", "choice", "stage", "units"),
    [
        ("succeeded", {"stage": "each", "keys": ["2"]}, "each", [2]),
        ("succeeded", {"stage": "shards", "keys": ["4"]}, "shards", [4]),
        ("failed", {}, "auto", [*range(30, 41)]),
        ("cancelled", {}, "together", []),
    ],
)
def test_a_released_job_can_be_redone(client, job_id, choice, stage, units):
    runner = InProcessWorker(client.catalog, code.app, clock=SkippingClock())
    code.ran.clear()
    runner.drive(redo := client.jobs.redo(job_id, **choice))
    client.reviews.answer(redo, True)
    runner.drive(redo)
    assert client.jobs.show(redo).result == expected(3)
    assert sorted(n for _, name, n in code.ran if name == stage) == units


def test_a_released_store_opens_whole_and_resumes(client):
    jobs = client.jobs
    queue = client.quarantine
    reviews = client.reviews
    runner = InProcessWorker(client.catalog, code.app, clock=SkippingClock())

    ours = [job.id for job in jobs.list() if job.task == "everything"]
    assert [jobs.show(state).state for state in STATES] == [*STATES]
    assert all(jobs.audit(job_id).intact for job_id in ours)
    assert jobs.show("succeeded").result == expected(3)
    assert queue.show("quarantined").notes[0].text == "Seen before."
    with pytest.raises(LazarettoError, match="has been deleted"):
        jobs.show("deleted")

    code.ran.clear()
    Log(client.catalog.store, "running", "test").load().update(
        lambda s: rules.worker_lost(s, 0, was_stopping=False)
    )
    jobs.resume("paused")
    queue.release("retry", queue.list())
    for job_id in {*ours} - {"succeeded", "failed", "cancelled"}:
        runner.drive(job_id)
        reviews.answer(job_id, True)
        runner.drive(job_id)
        assert jobs.show(job_id).result == expected(270 if job_id == "running" else 3)

    def ran(job_id, stage):
        return sorted(n for job, name, n in code.ran if (job, name) == (job_id, stage))

    assert (len(ours), ran("running", "each"), ran("waiting", "each")) == (
        11,
        [*range(260, 271)],
        [2, 3],
    )
    assert (ran("deferred", "shards"), ran("reviewed", "each")) == ([3], [])
    assert 3 not in ran("quarantined", "together")
