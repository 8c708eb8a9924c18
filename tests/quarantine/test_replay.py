"""A replay runs just the parked unit, and writes nothing."""

from faults import fault, hold, segfault, value_error
from inline import Bench, poisoned

from lazaretto import sources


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
