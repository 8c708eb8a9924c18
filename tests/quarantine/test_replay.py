"""A replay runs just the parked unit, and writes nothing."""

import os
import subprocess
import sys
from multiprocessing.connection import Connection
from types import SimpleNamespace

import psutil
import pytest
from faults import fault, hold, segfault, value_error
from inline import Bench, poisoned
from servers import wait_for

from lazaretto import sources
from lazaretto.evidence.processes import ProcessTree
from lazaretto.quarantine import dry_run


def test_a_parked_unit_that_has_left_its_source_is_no_traceback(lz, tmp_path):
    (tmp_path / "bad").touch()
    bench = Bench(lz, lambda job: job.map("m", poisoned, sources.files(tmp_path)))
    bench.parked()
    (tmp_path / "bad").unlink()
    assert "does not reach" in bench.queue.replay("job").detail
    bench.queue.retry("job")
    assert (bench.result(), bench.queue.list()) == ([], [])


def test_a_replay_of_a_failing_set_up_fails(lz):
    bench = Bench(lz, lambda job: job.map("m", max, [1], setup=poisoned))
    assert bench.parked().part == "setup"
    assert not bench.queue.replay("job").passed


@pytest.mark.parametrize(("owner", "question"), [(ProcessTree, "alive"), (Connection, "poll")])
def test_a_result_counts_though_it_came_while_its_watcher_was_held_up(
    lz, monkeypatch, tmp_path, owner, question
):
    begun, go = tmp_path / "begun", tmp_path / "go"
    clock, ask = SimpleNamespace(monotonic=lambda: 0), getattr(owner, question)

    def unit(item):
        begun.symlink_to(str(os.getpid()))
        wait_for(go.exists)
        return item

    def ask_slowly(*args):
        """Meanwhile the unit passes, its process ends, and its time runs out."""
        is_due = begun.is_symlink() and not go.exists()
        if is_due and (found := ask(*args)) == (question == "alive"):
            go.touch()
            os.waitid(os.P_PID, int(os.readlink(begun)), os.WEXITED | os.WNOWAIT)
            clock.monotonic = lambda: 601
            return found and ask(*args)
        return ask(*args)

    work = poisoned
    bench = Bench(lz, lambda job: job.map("m", lambda n: work(n), [7], unit_timeout=600))
    bench.parked()
    work = unit
    monkeypatch.setattr(dry_run, "time", clock)
    monkeypatch.setattr(owner, question, ask_slowly)
    assert bench.queue.replay("job").detail == "It passes now. The output: 7"


def test_replay_runs_just_the_unit_reports_a_segfault_and_writes_nothing(shared):
    job = shared.start(5, {3: fault(segfault)}, max_attempts=1)
    shared.parked(job)
    log = shared.records(job)
    report = shared.cli_process("quarantine", "replay", job.id, expect=1).stdout
    assert "killed by SIGSEGV" in report
    assert "ctypes.string_at(0)" in report

    shared.set("fixed")
    debugged = shared.cli_process(
        "quarantine", "replay", job.id, "--pdb", typed="p number * 111\nc\n"
    )
    assert "square()" in debugged.stdout
    assert "(Pdb) 333" in debugged.stdout
    assert shared.json("quarantine", "replay", job.id, own_process=True)["output"] == 9
    assert (shared.units(), shared.records(job)) == ([1, 2, 3, 3, 3, 3], log)


def test_replay_keeps_to_the_units_timeout_and_works_outside_units(shared):
    stuck = shared.start(1, {1: fault(hold)}, max_attempts=1, unit_timeout=1)
    broken = shared.shop.outside_units.delay("code", fault(value_error))
    for job, cause, frame in ((stuck, "timeout", "in hold"), (broken, "exception", "in outside_")):
        shared.parked(job)
        outcome = shared.json("quarantine", "replay", job.id, expect=1, own_process=True)
        assert (outcome["cause"], frame in outcome["stack"]) == (cause, True)
    shared.set("fixed")
    assert shared.json("quarantine", "replay", broken.id, own_process=True)["passed"]


def test_a_replay_weighs_a_units_subprocesses_as_a_worker_does(lz):
    def unit(item):
        hog = "import time; data = b'x' * 400_000_000; time.sleep(60)"
        subprocess.run([sys.executable, "-c", hog])

    work = poisoned
    most = psutil.Process().memory_info().rss + 200_000_000
    bench = Bench(lz, lambda job: job.map("m", lambda n: work(n), [7], unit_memory=most))
    bench.parked()
    work = unit
    assert bench.queue.replay("job").cause == "out_of_memory"
