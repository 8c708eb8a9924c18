"""Every request that is accepted is shown as pending, and ends in the log as done or refused."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from cases import long
from faults import fault, give_up, hold, poison, sigkill
from servers import wait_for
from shop import add_up, expected

from lazaretto import LazarettoError


def requests_of(cluster, job):
    return [(each.action, each.status) for each in cluster.lz.jobs.show(job.id).requests]


@pytest.mark.parametrize("killed", [False, long(True)])
def test_of_actions_on_one_deferred_unit_of_a_running_job_one_is_accepted(cluster, killed):
    worker = cluster.start_worker()
    job = cluster.start(4, {1: fault(poison), 3: fault(hold)}, on_poison="defer")
    cluster.wait_for_unit(3)

    def supply(output):
        [released] = cluster.lz.quarantine.release("supply", entries, value=output)
        return None if released.refused else output

    entries = cluster.lz.quarantine.list()
    with ThreadPoolExecutor(3) as threads:
        accepted = [*filter(None, threads.map(supply, (100, 200, 300)))]
    assert (len(accepted), requests_of(cluster, job)) == (1, [("supply", "pending")])
    assert "is pending" in cluster.cli("quarantine", "skip", job.id, expect=1).stderr
    assert "pending" in cluster.cli("show", job.id).stdout
    if killed:
        worker.signal(signal.SIGKILL)
        cluster.start_worker()
    cluster.set("go")
    assert job.get(60) == add_up([*accepted, 4, 9, 16])
    assert (len(cluster.records(job, "action")), requests_of(cluster, job)) == (1, [])


def test_a_pause_is_not_lost_when_the_unit_then_parks(shared):
    job = shared.start(3, {2: fault(poison, after_flag="go")})
    shared.wait_for_unit(2)
    shared.lz.jobs.pause(job.id)
    assert requests_of(shared, job) == [("pause", "pending")]
    shared.set("go")
    shared.parked(job)
    [refusal] = wait_for(lambda: shared.records(job, "refused"))
    assert (refusal["action"], requests_of(shared, job)) == ("pause", [("pause", "refused")])
    assert refusal["detail"][:30] in shared.cli("show", job.id).stdout
    shared.set("fixed")
    shared.lz.quarantine.retry(job.id)
    assert job.get(60) == expected(3)


def test_a_request_that_comes_too_late_is_refused_in_the_log(shared):
    job = shared.start(1, {1: fault(give_up, after_flag="go")})
    shared.wait_for_unit(1)
    shared.lz.jobs.pause(job.id)
    shared.set("go")
    wait_for(lambda: requests_of(shared, job) == [("pause", "refused")])
    assert (shared.state(job), len(shared.records(job, "refused"))) == ("failed", 1)


def test_retry_of_all_entries_leaves_one_whose_outcome_is_unknown(shared):
    faults = {1: fault(poison), 2: fault(poison), 3: fault(sigkill)}
    job = shared.start(3, faults, on_poison="defer", idempotent=False)
    shared.wait_for_state(job, "quarantined")
    shared.set("fixed")
    assert "Not retried" in shared.cli("quarantine", "retry", job.id).stderr
    wait_for(lambda: [e.cause for e in shared.lz.quarantine.list()] == ["outcome_unknown"])
    shared.wait_for_state(job, "quarantined")
    shared.cli("quarantine", "supply", job.id, "--output", 9)
    assert (job.get(60), sorted(shared.units())) == (expected(3), [1, 1, 2, 2, 3])


def test_only_a_pause_a_resume_or_a_cancel_can_be_given_to_many_jobs(cluster):
    job = cluster.start(1)
    with pytest.raises(LazarettoError, match="must be one of pause, resume, cancel"):
        cluster.lz.jobs.select("retry")
    with pytest.raises(LazarettoError, match="must be one of pause, resume, cancel"):
        cluster.lz.jobs.steer("retry", [job.id])
