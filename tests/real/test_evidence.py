"""A failure says where, why and on what."""

import json

import pytest
from servers import is_gone, wait_for
from shop import expected


def test_each_kind_of_death_is_named_and_leaves_the_worker_up(cluster):
    worker = cluster.start_worker(slots=2)
    kinds = {
        "segfault": ("signal", "SIGSEGV", None),
        "sigkill": ("signal", "SIGKILL", None),
        "sigterm": ("signal", "SIGTERM", None),
        "hard-exit": ("exit", None, 9),
        "exit": ("exit", None, 7),
        "memory-error": ("out_of_memory", None, None),
        "raise": ("exception", None, None),
    }
    jobs = {plan: cluster.start(3, {"2": plan}, max_attempts=2) for plan in kinds}
    for plan, job in jobs.items():
        entry = cluster.parked(job)
        assert (entry.unit, entry.input, entry.attempts) == (2, 2, 2), plan
        for failure in entry.failures:
            assert (failure.cause, failure.signal, failure.exit_code) == kinds[plan]
            assert failure.worker == worker.name
            assert failure.version.startswith("file-")
            assert failure.seconds is not None
            assert failure.peak_memory > 2**20, plan
    assert worker.alive
    assert cluster.parked(cluster.start(3, {"2": "poison"})).attempts == 1


def test_a_segfault_has_its_stack_and_the_last_log_lines(cluster):
    cluster.start_worker()
    job = cluster.start(1, {"1": "chatter"}, max_attempts=1)
    cluster.parked(job)
    [failure] = cluster.json("quarantine", "show", job.id)["failures"]
    assert "in segfault\n    ctypes.string_at(0)" in failure["stack"]
    assert "celery" not in failure["stack"]
    assert len(failure["logs"]) == 20
    assert failure["logs"][-1] == "WARNING line 99, via https://ann:***@example.org"


def test_secrets_never_reach_the_log_and_evidence_is_small(cluster):
    cluster.start_worker()
    entry = cluster.parked(job := cluster.shop.secrets.delay())
    log = json.dumps(cluster.records(job), default=str)
    assert not [secret for secret in ("hunter22", "078-05-1120", "swordfish") if secret in log]
    assert len(log) < 10_000
    assert (entry.input["name"], entry.failures[0].version) == ("Ann", "v7")


def test_a_timeout_stops_c_code_that_holds_the_gil_and_its_subprocess(cluster):
    cluster.start_worker()
    entry = cluster.parked(cluster.start(3, {"2": "gil-forever"}, unit_timeout=1, max_attempts=2))
    assert (entry.cause, entry.unit, entry.attempts) == ("timeout", 2, 2)
    assert "sleep(300)" in entry.failures[0].stack
    started = cluster.traced("subprocess")
    assert len(started) == 2
    wait_for(lambda: all(is_gone(each["child"]) for each in started))


def test_the_subprocess_of_a_crashed_unit_is_ended(cluster):
    cluster.start_worker()
    cluster.parked(cluster.start(1, {"1": "spawn-segfault"}, max_attempts=1))
    [started] = cluster.traced("subprocess")
    wait_for(lambda: is_gone(started["child"]))


def test_a_unit_past_its_memory_is_stopped_and_moved_to_the_bigger_queue(cluster):
    cluster.start_worker()
    big = cluster.start_worker("-Q", "big")
    job = cluster.start(3, {"2": "hog*1"}, unit_memory="300MiB", escalate_to="big")
    assert job.get(60) == expected(3)
    [failure] = cluster.records(job, "failure")
    assert failure["cause"] == "out_of_memory"
    assert failure["evidence"]["peak_memory"] > 300 * 2**20
    assert "in hog" in failure["evidence"]["stack"]
    assert cluster.records(job, "claimed")[-1]["owner"]["worker"] == big.name


@pytest.mark.parametrize("limit", ["--time-limit", "--soft-time-limit"])
def test_celerys_time_limit_hands_a_moving_job_over_and_charges_a_stuck_one(cluster, limit):
    cluster.start_worker(limit, 1, slots=2)
    moving, stuck = cluster.start(30, pace=0.1), cluster.start(3, {"2": "hold"})
    assert moving.get(60) == expected(30)
    assert cluster.units(moving) == list(range(1, 31))
    assert cluster.records(moving, "released")
    assert not cluster.records(moving, "failure")
    entry = cluster.parked(stuck)
    assert (entry.cause, entry.unit, entry.attempts) == ("timeout", 2, 3)


def test_a_crash_outside_any_unit_is_charged_to_that_place(cluster):
    cluster.start_worker(slots=2)
    cases = [(where, plan) for where in ("source", "code") for plan in ("segfault", "raise")]
    jobs = {case: cluster.shop.outside_units.delay(*case) for case in [*cases, ("output", None)]}
    for (where, plan), job in jobs.items():
        entry = cluster.parked(job)
        cause = "exception" if plan == "raise" else "signal"
        assert (entry.part, entry.cause, entry.attempts) == (where, cause, 3)
    refused = cluster.cli("quarantine", "skip", job.id, expect=1)
    assert "not a unit" in refused.stderr

    cluster.set("fixed")
    for job in jobs.values():
        cluster.lz.quarantine.retry(job.id)
        assert job.get(60) == [1, 4]
        assert cluster.units(job) == [1, 2]


def test_a_slow_set_up_runs_once_and_off_the_units_clock(cluster):
    cluster.start_worker()
    assert cluster.shop.with_setup.delay().get(60) == [10, 40, 90]
    assert cluster.units() == [1, 2, 2, 3]
    assert len(cluster.traced("setup")) == 1


def test_a_failing_set_up_is_no_units_fault(cluster):
    cluster.start_worker()
    entry = cluster.parked(cluster.shop.with_setup.delay("raise"))
    assert (entry.part, entry.unit, cluster.units()) == ("setup", None, [])
