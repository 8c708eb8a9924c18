"""See what broke, reproduce it, and release all that it held up."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from cases import long
from cluster import LAZARETTO
from faults import fault, key_error, poison, segfault
from servers import wait_for
from shop import add_up, expected

from lazaretto.errors import Refused


@pytest.mark.parametrize("redis", ["with its index", long("from the store alone")])
def test_one_bug_is_one_row_and_the_queue_is_oldest_first(cluster, redis):
    worker = cluster.start_worker()
    jobs = [*cluster.park(4), *cluster.park(2, key_error), *cluster.park(1, segfault)]
    if redis == "from the store alone":
        worker.kill()
        cluster.redis.client.flushall()
    queue = cluster.lz.quarantine
    groups = cluster.json("quarantine", "list", "--group")
    assert [(g["count"], g["cause"]) for g in groups] == [
        (4, "exception"),
        (2, "exception"),
        (1, "signal"),
    ]
    assert [entry.job_id for entry in queue.list()] == [job.id for job in jobs]
    assert [entry.job_id for entry in queue.list(offset=3, limit=2)] == [
        job.id for job in jobs[3:5]
    ]
    assert len(queue.list(fingerprint=groups[1]["fingerprint"][:6])) == 2
    assert (len(queue.list(cause="signal")), queue.list(task="other")) == (1, [])
    assert len(cluster.cli("quarantine", "list").stdout.splitlines()) == 8


def test_a_group_is_released_in_turn_after_a_dry_run(shared):
    jobs, [other] = shared.park(4), shared.park(1, key_error)
    fingerprint = shared.lz.quarantine.groups()[0].fingerprint
    release = ("quarantine", "retry", "--fingerprint", fingerprint, "--spread", 3)
    assert len(shared.json(*release, "--dry-run")) == 4
    assert "--yes" in shared.cli(*release, expect=2).stderr
    assert not any(shared.records(job, "action") for job in jobs)

    shared.set("fixed")
    shared.cli(*release, "--yes")
    assert [job.get(60) for job in jobs] == [expected(n) for n in (1, 2, 3, 4)]
    claims = [shared.records(job, "claimed")[-1]["at"] for job in jobs]
    assert (claims[-1] - shared.records(jobs[0], "action")[0]["at"]).total_seconds() > 2
    assert shared.state(other) == "quarantined"
    shared.cli("cancel", "--all", "--yes")
    assert shared.state(other) == "cancelled"


def test_retry_can_move_a_job_to_another_queue_even_after_a_slip(cluster):
    cluster.start_worker()
    [job] = cluster.park(1, times=1)
    big = cluster.start_worker("-Q", "big")
    wait_for(lambda: cluster.lz._client.channel.fleet().may_serve("big"))
    told = cluster.cli("quarantine", "retry", job.id, "--queue", "bgi").stderr
    assert "No worker takes from the queue bgi" in told
    assert not cluster.cli("quarantine", "retry", job.id, "--queue", "big").stderr
    assert job.get(60) == 1
    assert cluster.records(job, "claimed")[-1]["owner"]["worker"] == big.name


def test_patch_runs_the_unit_on_a_new_input_under_a_new_idempotency_key(shared):
    shared.parked(job := shared.start(3, {2: fault(poison)}))
    refused = shared.cli("quarantine", "patch", job.id, "--input", '"many"', expect=1)
    assert "does not fit its type int" in refused.stderr
    assert shared.json("quarantine", "patch", job.id, "--input", 10)["checked"]
    assert job.get(60) == add_up([1, 100, 9])
    before, after = shared.traced("unit")[1:3]
    assert (before["n"], after["n"], before["key"] != after["key"]) == (2, 2, True)


def test_supply_is_checked_against_the_type_and_verify_here_and_by_the_worker(shared):
    shared.parked(job := shared.start(3, {2: fault(poison)}, verify=True))
    for output, message in {'"x"': "does not fit int", "-1": "verify= rejected"}.items():
        refused = shared.cli("quarantine", "supply", job.id, "--output", output, expect=1)
        assert message in refused.stderr
    assert not shared.records(job, "action")

    without_code = os.environ | shared.environment | {"LAZARETTO_STORE": shared.given["store"]}
    command = [*LAZARETTO, "quarantine", "supply", job.id, "--output", "-1"]
    assert "its worker will" in subprocess.check_output(command, env=without_code, text=True)
    wait_for(lambda: len(shared.records(job, "failure")) == 2)
    assert shared.parked(job).cause == "rejected"

    shared.cli("quarantine", "supply", job.id, "--output", 7)
    assert (job.get(60), shared.units()) == (add_up([1, 7, 9]), [1, 2, 3])


def test_of_operators_acting_at_once_one_wins_and_the_others_are_told(cluster):
    worker = cluster.start_worker()
    [job] = cluster.park(1)
    worker.kill()
    queue = cluster.lz.quarantine

    def attempt(act):
        try:
            return act(job.id).action
        except Refused as error:
            return str(error)

    with ThreadPoolExecutor(4) as threads:
        outcomes = list(threads.map(attempt, [queue.retry, queue.skip] * 2))
    [record] = cluster.records(job, "action")
    outcomes.remove(record["action"])
    assert all(f"{record['action']}, by {record['who']}" in told for told in outcomes)


def test_a_note_is_shown_the_next_time_that_failure_appears(shared):
    [first] = shared.park(1)
    shared.lz.quarantine.skip(first.id)
    first.get(60)
    shared.cli("quarantine", "note", first.id, "Ask the supplier for a new file.")
    [_, same], [other] = shared.park(2), shared.park(1, key_error)
    assert "Ask the supplier" in shared.cli("quarantine", "show", same.id).stdout
    assert shared.lz.quarantine.show(other.id).notes == []
    for options, flags in ((), [True, True, False]), (["--group"], [True, False]):
        rows = shared.cli("quarantine", "list", *options).stdout.splitlines()[1:]
        assert [row.endswith("\tnote") for row in rows] == flags
