"""Real workers that are killed or frozen, in a unit and in the middle of a commit."""

import os
import signal
from itertools import count

import bank as app
import pytest
from bank_chaos import BankChaos
from cutter import LOSE_ANSWER
from faults import fault, hold, segfault, sigkill
from servers import wait_for

ALL = [*range(1, 61)]
MODES = [{}, {"checkpoint": "auto"}, {"batch_size": 7}, {"concurrency": 4}, {"shards": 2}]


@pytest.fixture
def cluster(cluster):
    cluster.module = app
    return cluster


def test_a_killed_unit_leaves_no_change_and_nothing_before_it_runs_again(cluster, pg):
    cluster.start_worker()
    faults = {"20": fault(sigkill, times=1), "45": fault(segfault)}
    job = cluster.shop.credit.delay(pg.url, 60, faults, on_poison="skip")
    assert job.get(60) == [number for number in ALL if number != 45]
    assert pg.balances() == [int(number != 45) for number in ALL]
    assert cluster.starts(job) == dict.fromkeys(ALL, 1) | {20: 2, 45: 3}
    assert pg.our_rows() == 0


@pytest.mark.long
@pytest.mark.parametrize("via", ["engine", "django"])
def test_kills_change_each_row_once_under_any_options(cluster, bank, via):
    cluster.start_worker()
    for number, mode in enumerate(MODES):
        bank.open_accounts(60, table := f"accounts{number}")
        faults = {"20": fault(sigkill, times=1), "41": fault(sigkill, times=2)}
        job = cluster.shop.credit.delay(bank.url, 60, faults, via, table, **mode)
        assert job.get(120) == ALL
        assert (bank.balances(table), bank.our_rows()) == ([1] * 60, 0)


def test_a_last_attempt_that_is_killed_after_its_commit_is_no_poison(cluster, served, cutter):
    commits = count(1)

    def kill(port):
        if next(commits) == 30:
            cluster.kill_process_of_unit(job)
            return LOSE_ANSWER
        return None

    cutter.at_commit = kill
    job = cluster.shop.credit.delay(served.at_port(cutter.port), 60, {}, max_attempts=1)
    cluster.start_worker()
    assert job.get(60) == ALL
    assert [each["verdict"] for each in cluster.records(job, "failure")] == ["park"]
    assert (served.balances(), cluster.units()) == ([1] * 60, ALL)
    assert not cluster.lz.quarantine.list()


def test_a_job_is_parked_with_all_its_commits_in_its_log(cluster, pg):
    cluster.start_worker()
    job = cluster.shop.credit.delay(pg.url, 60, {"30": fault(sigkill)}, max_attempts=1)
    assert cluster.parked(job).unit == 30
    assert (cluster.lz.jobs.show(job.id).units_done, pg.our_rows()) == (29, 0)
    cluster.lz.quarantine.skip(job.id)
    job.get(60)
    assert pg.balances() == [int(number != 30) for number in ALL]


def test_a_cancel_that_kills_a_unit_leaves_the_log_whole(cluster, pg):
    cluster.start_worker()
    job = cluster.shop.credit.delay(pg.url, 60, {"30": fault(hold)})
    cluster.wait_for_unit(30)
    cluster.lz.jobs.cancel(job.id)
    cluster.wait_for_state(job, "cancelled")
    cluster.set("go")
    redo = cluster.shop.app.AsyncResult(cluster.lz.jobs.redo(job.id))
    assert redo.get(60) == ALL
    assert cluster.lz.jobs.show(job.id).units_done == 29
    assert (pg.balances(), pg.our_rows()) == ([1] * 60, 0)


@pytest.mark.parametrize("moment", ["in a unit", "in a commit"])
def test_a_frozen_worker_commits_nothing_and_holds_nobody_up(cluster, served, cutter, moment):
    frozen = cluster.start_worker()
    commits = count(1)

    def freeze(port):
        if moment == "in a commit" and next(commits) == 30:
            frozen.signal(signal.SIGSTOP)
            cluster.set("frozen")
            wait_for((cluster.folder / "flag-go").exists, 120)

    cutter.at_commit = freeze
    faults = {"30": fault(hold, times=1)} if moment == "in a unit" else {}
    job = cluster.shop.credit.delay(served.at_port(cutter.port), 60, faults)
    cluster.wait_for_unit(30)
    if moment == "in a commit":
        wait_for((cluster.folder / "flag-frozen").exists)
    frozen.signal(signal.SIGSTOP)
    pid = cluster.traced("unit")[-1]["pid"]
    cluster.start_worker()
    assert job.get(90) == ALL

    cluster.set("go")
    os.kill(pid, signal.SIGCONT)  # without its monitor, which would stop it at once
    wait_for(lambda: " ignored" in frozen.output)  # as Celery says of a run that has ended
    assert (served.balances(), served.our_rows()) == ([1] * 60, 0)
    assert cluster.starts(job) == dict.fromkeys(ALL, 1) | {30: 2}


@pytest.mark.long
def test_random_faults(cluster, pg):
    chaos = BankChaos(cluster, pg, seed=1)
    assert chaos.run(40) == []
    assert chaos.faults.total() >= 40
