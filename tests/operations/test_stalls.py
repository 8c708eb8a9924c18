"""`doctor` names a job that does not advance and has no reason to wait, whatever the cause."""

from datetime import UTC, datetime, timedelta

import pytest
from faults import fault, hold, poison
from parking import PARKING
from servers import wait_for

from lazaretto.model import events as ev
from lazaretto.storage.cache.workers import Lease, WorkerStatus
from lazaretto.storage.log.writer import Log

CLAIMED = ev.Claimed(owner=ev.Owner(lease="lease", run="run", worker="w", pid=1))


def waiting(**wait):
    return ev.Waiting(wait=ev.Wait(why="a nap", **wait))


# By job id: its records after the first, all two minutes old, and what `doctor` says of it.
CASES = {
    "no-message": ([], "queued. Its message is neither in the queue celery nor with a worker."),
    "prefetched": ([], None),
    "no-owner": ([CLAIMED], "running. No worker that can go on has it."),
    "in-its-first-unit": ([CLAIMED], None),
    "overslept": ([CLAIMED, waiting(seconds=5)], "waiting. Its wait is over"),
    "asleep": ([CLAIMED, waiting(seconds=3600)], None),
    "behind-nobody": ([CLAIMED, waiting(job="gone")], "waiting. Its wait is over"),
    "behind-another": ([CLAIMED, waiting(job="asleep")], None),
    "parked-unseen": ([CLAIMED, PARKING], "quarantined. Redis's lists do not say so."),
    "parked": ([CLAIMED, PARKING], None),
}


def test_each_job_that_is_left_behind_is_named_with_what_it_last_did(cluster):
    cluster.given["lease_seconds"] = 10
    dispatcher = cluster.dispatcher
    then = datetime.now(UTC) - timedelta(minutes=2)
    for job_id, (events, _) in CASES.items():
        log = Log(dispatcher.catalog.store, job_id, "test")
        for event in (ev.Created(id=job_id, task="shop.squares", queue="celery"), *events):
            log.append(event, at=then)
            dispatcher.catalog.update_markers(log.state)
        if job_id == "parked":
            dispatcher.announce(log)
    held = ["prefetched", "in-its-first-unit"]
    dispatcher.leases.renew(Lease(id="lease", worker="w", pool="prefork", held=held), 600)
    dispatcher.statuses.put("lease", WorkerStatus(tasks=["shop.squares"], queues=["celery"]))

    found = cluster.doctor()["stuck_jobs"]
    stuck = {job_id: why for job_id, (_, why) in CASES.items() if why}
    assert (found["level"], {*found["jobs"]}) == ("problem", {*stuck})
    for job_id, why in stuck.items():
        assert f"Job {job_id} is {why}" in found["detail"]
    assert "is `waiting`: a nap; for 5 s." in found["detail"]


@pytest.mark.long
def test_a_unit_that_hangs_is_a_warning_and_the_jobs_that_wait_for_it_are_not_named(cluster):
    cluster.start_worker(slots=2)
    cluster.parked(cluster.start(1, {1: fault(poison)}))
    cluster.wait_for_state(cluster.shop.asking.delay("Why?"), "waiting")
    limit = {"name": "one", "concurrent": 1}
    hanging = cluster.start(5, {4: fault(hold)}, limit=limit)
    cluster.wait_for_unit(4)
    others = [cluster.start(1, limit=limit), *(cluster.start(1) for _ in range(10))]
    wait_for(lambda: cluster.records(others[0], "claimed"))
    found = wait_for(lambda: cluster.doctor().get("stuck_jobs"))
    assert (found["level"], found["jobs"]) == ("warning", [hanging.id])
    assert "is `checkpoint`" in found["detail"]
    assert cluster.doctor()["stuck_jobs"]["jobs"] == [hanging.id]
