"""A failure says where, why and on what."""

import time

import pytest
from cases import long
from faults import (
    fault,
    hard_exit,
    hog_memory,
    hold,
    hold_the_gil,
    log_and_segfault,
    memory_error,
    poison,
    segfault,
    sigkill,
    sigterm,
    sys_exit,
    value_error,
)
from servers import is_gone, wait_for
from shop import expected

from lazaretto.evidence.processes import oom_kills
from lazaretto.worker.monitor import watchdog


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("0::/app", "app/memory.events"),
        ("0::/outside/the/container", "memory.events"),
        ("5:cpu:/\n4:memory:/app", "memory/app/memory.oom_control"),
    ],
)
def test_the_count_of_memory_kills_is_found_in_either_kind_of_cgroup(tmp_path, line, path):
    for name, text in {
        "proc/self/cgroup": line,
        f"sys/fs/cgroup/{path}": "a 1\noom_kill 4",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (oom_kills(tmp_path), oom_kills(tmp_path / "none")) == (4, 0)


def test_each_kind_of_death_is_named_and_leaves_the_worker_up(shared):
    [worker] = shared.workers
    kinds = {
        segfault: ("signal", "SIGSEGV", None),
        sigkill: ("signal", "SIGKILL", None),
        sigterm: ("signal", "SIGTERM", None),
        hard_exit: ("exit", None, 9),
        sys_exit: ("exit", None, 7),
        memory_error: ("out_of_memory", None, None),
        value_error: ("exception", None, None),
    }
    jobs = {action: shared.start(3, {2: fault(action)}, max_attempts=2) for action in kinds}
    for action, job in jobs.items():
        entry = shared.parked(job)
        assert (entry.unit, entry.input, entry.attempts) == (2, 2, 2), action
        for failure in entry.failures:
            assert (failure.cause, failure.signal, failure.exit_code) == kinds[action]
            assert failure.worker == worker.name
            assert failure.version.startswith("file-")
            assert failure.seconds is not None
            assert failure.peak_memory > 2**20, action
    assert worker.alive
    assert shared.parked(shared.start(3, {2: fault(poison)})).attempts == 1


def test_a_segfault_has_its_stack_and_the_last_log_lines(shared):
    job = shared.start(1, {1: fault(log_and_segfault)}, max_attempts=1)
    shared.parked(job)
    [failure] = shared.json("quarantine", "show", job.id)["failures"]
    assert "in segfault\n    ctypes.string_at(0)" in failure["stack"]
    assert "celery" not in failure["stack"]
    assert len(failure["logs"]) == 20
    assert failure["logs"][-1] == "WARNING line 99, via https://ann:***@example.org"


def test_a_timeout_stops_c_code_that_holds_the_gil_and_its_subprocess(shared):
    entry = shared.parked(
        shared.start(
            3,
            {2: fault(hold_the_gil, seconds=300, with_subprocess=True)},
            unit_timeout=1,
            max_attempts=2,
        )
    )
    assert (entry.cause, entry.unit, entry.attempts) == ("timeout", 2, 2)
    assert "PyDLL(None).sleep(seconds)" in entry.failures[0].stack
    started = shared.traced("subprocess")
    assert len(started) == 2
    wait_for(lambda: all(is_gone(each["child"]) for each in started))


def test_the_subprocess_of_a_crashed_unit_is_ended(shared):
    shared.parked(shared.start(1, {1: fault(segfault, with_subprocess=True)}, max_attempts=1))
    [started] = shared.traced("subprocess")
    wait_for(lambda: is_gone(started["child"]))


def test_a_unit_past_its_memory_is_stopped_and_moved_to_the_bigger_queue(cluster):
    cluster.start_worker()
    big = cluster.start_worker("-Q", "big")
    job = cluster.start(3, {2: fault(hog_memory, times=1)}, unit_memory="300MiB", escalate_to="big")
    assert job.get(60) == expected(3)
    [failure] = cluster.records(job, "failure")
    assert failure["cause"] == "out_of_memory"
    assert failure["evidence"]["peak_memory"] > 300 * 2**20
    assert "in hog" in failure["evidence"]["stack"]
    assert cluster.records(job, "claimed")[-1]["owner"]["worker"] == big.name


@pytest.mark.parametrize("limit", ["--time-limit", long("--soft-time-limit")])
def test_celerys_time_limit_hands_a_moving_job_over_and_charges_a_stuck_one(cluster, limit):
    cluster.start_worker(limit, 1, slots=2)
    moving, stuck = cluster.start(30, pace=0.1), cluster.start(3, {2: fault(hold)})
    assert moving.get(60) == expected(30)
    assert cluster.units(moving) == list(range(1, 31))
    assert cluster.records(moving, "released")
    assert not cluster.records(moving, "failure")
    entry = cluster.parked(stuck)
    assert (entry.cause, entry.unit, entry.attempts) == ("timeout", 2, 3)


def test_a_crash_outside_any_unit_is_charged_to_that_place(shared):
    send = shared.shop.outside_units.delay
    cases = [(where, action) for where in ("source", "code") for action in (segfault, value_error)]
    jobs = {(where, action): send(where, fault(action)) for where, action in cases}
    jobs["output", segfault] = send("output", None)
    for (where, action), job in jobs.items():
        entry = shared.parked(job)
        cause = "exception" if action is value_error else "signal"
        assert (entry.part, entry.cause, entry.attempts) == (where, cause, 3)
    refused = shared.cli("quarantine", "skip", job.id, expect=1)
    assert "not a unit" in refused.stderr

    shared.set("fixed")
    for job in jobs.values():
        shared.lz.quarantine.retry(job.id)
        assert job.get(60) == [1, 4]
        assert shared.units(job) == [1, 2]


@pytest.mark.long
def test_a_unit_that_is_watched_less_often_for_being_long_is_still_blamed_and_cancelled(cluster):
    cluster.start_worker(slots=2).ready()
    killed, cancelled = (cluster.start(2, {2: fault(hold)}) for _ in range(2))
    cluster.wait_for_unit(2, times=2)
    began = cluster.traced("unit")[-1]["at"]
    wait_for(lambda: time.time() > began + watchdog._A_WHILE + 1)
    cluster.lz.jobs.cancel(cancelled.id)
    cluster.wait_for_state(cancelled, "cancelled")
    cluster.kill_process_of_unit(killed)
    cluster.wait_for_unit(2, killed, times=2)
    cluster.set("go")
    assert killed.get(60) == expected(2)
    [failure] = cluster.records(killed, "failure")
    assert (failure["place"]["unit"], failure["evidence"]["signal"]) == (2, "SIGKILL")
