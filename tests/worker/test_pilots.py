"""Pilots on real workers: asked for by a caller, killed, told of, and resumed."""

import pytest
from faults import fault, sigkill
from servers import wait_for
from shop import expected


@pytest.mark.parametrize("mode", [{}, pytest.param({"shards": 2}, marks=pytest.mark.long)])
def test_a_pilot_that_is_killed_runs_its_units_alerts_once_and_goes_on(cluster, hook, mode):
    cluster.start_worker(slots=2)
    job = cluster.shop.squares.apply_async((30, {4: fault(sigkill, times=1)}), mode, pilot=6)
    assert cluster.json("watch", job.id, expect=3)["forecast"]["units"] == 30
    assert cluster.starts(job) == dict.fromkeys(range(1, 7), 1) | {4: 2}
    told = wait_for(lambda: hook.calls)[0][1]
    assert (told["event"], "pilot" in told["text"]) == ("pilot", True)

    shown = " ".join(cluster.cli("show", job.id).stdout.split())
    for words in ("UNIT INPUT OUTPUT 1 1 1 2 2 4 3 3 9", "all 30 units", "not on a random sample"):
        assert words in shown
    cluster.cli("resume", job.id, "--pilot", 4)
    assert cluster.json("watch", job.id, expect=3)["forecast"]["pilot"] == 10
    cluster.cli("resume", job.id)
    assert job.get(60) == expected(30)
    assert cluster.starts(job) == dict.fromkeys(range(1, 31), 1) | {4: 2}


@pytest.mark.long
def test_a_pilot_comes_from_the_command_line_and_from_a_caller_without_the_code(cluster):
    cluster.start_worker()
    sent = cluster.shop.app.send_task("shop.squares", (9,), pilot=2)
    cluster.cli("enqueue", "shop.squares", 9, "--pilot", 3)

    def paused():
        return sorted(job.units_done for job in cluster.lz.jobs.list() if job.state == "paused")

    wait_for(lambda: paused() == [2, 3])
    cluster.lz.jobs.resume(sent.id)
    assert sent.get(60) == expected(9)
