"""Every request that is accepted is shown as pending, and ends in the log as done or refused."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import wait_for
from shop import add_up, expected


def requests_of(cluster, job):
    return [(each.action, each.status) for each in cluster.lz.jobs.show(job.id).requests]


@pytest.mark.parametrize("killed", [False, True])
def test_of_actions_on_one_deferred_unit_of_a_running_job_one_is_accepted(cluster, killed):
    worker = cluster.start_worker()
    job = cluster.start(4, {"1": "poison", "3": "hold"}, on_poison="defer")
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


def test_a_pause_is_not_lost_when_the_unit_then_parks(cluster):
    cluster.start_worker()
    job = cluster.start(3, {"2": "hold-poison"})
    cluster.wait_for_unit(2)
    cluster.lz.jobs.pause(job.id)
    assert requests_of(cluster, job) == [("pause", "pending")]
    cluster.set("go")
    cluster.parked(job)
    [refusal] = wait_for(lambda: cluster.records(job, "refused"))
    assert (refusal["action"], requests_of(cluster, job)) == ("pause", [("pause", "refused")])
    assert refusal["detail"][:30] in cluster.cli("show", job.id).stdout
    cluster.set("fixed")
    cluster.lz.quarantine.retry(job.id)
    assert job.get(60) == expected(3)


def test_a_request_that_comes_too_late_is_refused_in_the_log(cluster):
    cluster.start_worker()
    job = cluster.start(1, {"1": "hold-fail"})
    cluster.wait_for_unit(1)
    cluster.lz.jobs.pause(job.id)
    cluster.set("go")
    wait_for(lambda: requests_of(cluster, job) == [("pause", "refused")])
    assert (cluster.state(job), len(cluster.records(job, "refused"))) == ("failed", 1)


def test_retry_of_all_entries_leaves_one_whose_outcome_is_unknown(cluster):
    cluster.start_worker()
    plans = {"1": "poison", "2": "poison", "3": "sigkill"}
    job = cluster.start(3, plans, on_poison="defer", idempotent=False)
    cluster.wait_for_state(job, "quarantined")
    cluster.set("fixed")
    assert "Not retried" in cluster.cli("quarantine", "retry", job.id).stderr
    wait_for(lambda: [e.cause for e in cluster.lz.quarantine.list()] == ["outcome_unknown"])
    cluster.wait_for_state(job, "quarantined")
    cluster.cli("quarantine", "supply", job.id, "--output", 9)
    assert (job.get(60), sorted(cluster.units())) == (expected(3), [1, 1, 2, 2, 3])
