"""Pools other than a forking one, and the monitor beside them."""

import re
import signal
import threading
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import celery
import pytest
from cases import long
from faults import (
    fault,
    hold,
    hold_the_gil,
    overflow_the_stack,
    segfault,
    sleep_long,
    value_error,
)
from servers import is_gone, wait_for
from shop import expected
from warm import FRESH

from lazaretto.worker.ipc.dumps import WorkerDumps


def monitor_of(worker):
    """On these pools the worker has no other child."""
    return wait_for(lambda: [each for each in worker.children() if not is_gone(each.pid)])[0]


@pytest.mark.parametrize(
    ("pool", "crash"),
    [
        ("threads", overflow_the_stack),
        long("gevent", segfault, id="gevent"),
        long("solo", segfault, id="solo"),
    ],
)
def test_a_crash_is_charged_to_its_unit_and_not_to_the_job_beside_it(cluster, pool, crash):
    worker = cluster.start_worker("--pool", pool, slots=2)
    if pool != "solo":
        cluster.wait_for_unit(2, beside := cluster.start(3, {2: fault(hold)}, max_attempts=1))
    job = cluster.start(4, {2: fault(value_error, times=1), 3: fault(crash)}, max_attempts=2)
    assert worker.process.wait(60) == -signal.SIGSEGV
    assert f"The {pool} pool runs jobs inside the worker" in worker.output
    assert cluster.start_worker("--pool", pool, slots=2).process.wait(60) == -signal.SIGSEGV

    entry = cluster.parked(job)
    assert (entry.cause, entry.unit, entry.input, entry.attempts) == ("signal", 3, 3, 2)
    assert all("in segfault" in each.stack and each.signal == "SIGSEGV" for each in entry.failures)
    cluster.set("go")
    cluster.set("fixed")
    cluster.lz.quarantine.retry(job.id)
    cluster.start_worker("--pool", pool, slots=2)
    assert job.get(60) == expected(4)
    assert cluster.units(job) == [1, 2, 2, 3, 3, 3, 4]
    if pool != "solo":
        assert beside.get(60) == expected(3)
        assert not [each for each in cluster.records(beside, "released") if each.get("suspect")]


@pytest.mark.long
@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_an_async_unit_that_crashes_beside_others_is_found_with_its_stack(cluster, pool):
    job = cluster.start(5, {3: fault(segfault)}, concurrency=3, awaited=True, max_attempts=1)
    for _ in range(2):
        assert cluster.start_worker("--pool", pool).process.wait(60) == -signal.SIGSEGV
    entry = cluster.parked(job)
    assert (entry.cause, entry.unit) == ("signal", 3)
    assert "in segfault" in entry.failures[-1].stack


@pytest.mark.long
def test_the_crash_of_a_plain_task_is_charged_to_no_job(cluster):
    worker = cluster.start_worker("--pool", "threads", slots=2)
    cluster.wait_for_unit(2, job := cluster.start(3, {2: fault(hold)}, max_attempts=1))
    cluster.shop.crash.delay()
    wait_for(lambda: "killed by SIGSEGV, outside any job" in worker.output)
    cluster.set("go")
    cluster.start_worker("--pool", "threads")
    assert job.get(60) == expected(3)


@pytest.mark.parametrize("pool", ["threads", long("gevent")])
def test_unit_timeout_stops_an_async_unit(cluster, pool):
    cluster.start_worker("--pool", pool, slots=3)
    limit = {"unit_timeout": 1, "max_attempts": 2}
    jobs = [cluster.shop.awaiting.delay(**limit, concurrency=each) for each in (1, 1, 3)]
    for entry in map(cluster.parked, jobs):
        assert (entry.cause, entry.unit, entry.attempts) == ("timeout", 2, 2)
        assert "unit_timeout of 1 s" in entry.detail
        assert "in wait_for_ever" in entry.failures[-1].stack
    cluster.set("fixed")
    cluster.lz.quarantine.release("retry", cluster.lz.quarantine.list(), spread=0)
    assert [job.get(60) for job in jobs] == [[1, 2, 3]] * 3


@pytest.mark.long
def test_under_gevent_it_stops_any_unit_that_waits(cluster):
    cluster.start_worker("--pool", "gevent", slots=5)
    healthy = [cluster.start(20, pace=0.05, concurrency=4, awaited=each) for each in (True, False)]
    entry = cluster.parked(cluster.start(3, {2: fault(sleep_long)}, unit_timeout=1, max_attempts=1))
    assert (entry.cause, entry.unit) == ("timeout", 2)
    assert "in sleep_long" in entry.failures[-1].stack
    assert [job.get(60) for job in healthy] == [expected(20)] * 2


@pytest.mark.parametrize(
    ("pool", "planned", "options"),
    [
        ("threads", fault(hold), {"concurrency": 3}),
        long("threads", fault(hold_the_gil, seconds=15), {}, id="threads, holding the GIL"),
        long("gevent", fault(hold_the_gil, seconds=15), {}, id="gevent, holding the GIL"),
    ],
)
def test_a_unit_that_cannot_be_stopped_is_reported_with_its_stack(cluster, pool, planned, options):
    worker = cluster.start_worker("--pool", pool, slots=2)
    job = cluster.start(3, {2: planned}, unit_timeout=1, max_attempts=1, **options)
    said = f'ERROR.*Job {job.id} is still running at stage "square", unit 2 '
    wait_for(lambda: re.search(said, worker.output))
    assert "past its unit_timeout of 1 s" in cluster.lz.jobs.show(job.id).why
    assert cluster.doctor()["stuck_jobs"]["jobs"] == [job.id]
    wait_for(lambda: f"in {planned['action']}\n" in worker.output)
    cluster.set("go")
    wait_for(lambda: cluster.state(job) != "running")
    if planned["action"] == "hold_the_gil":  # Taking its stack has not cut it short.
        began, *later = [each["at"] for each in cluster.traced("unit")][1:]
        assert all(at - began >= 15 for at in later)
    if pool == "threads":  # gevent may yet stop it, at the next line that waits
        assert job.get(60) == expected(3)
    assert len(re.findall(said, worker.output)) == 1


def test_the_stacks_of_a_worker_that_is_slow_to_get_a_core_are_waited_for(tmp_path):
    def write_late(number):
        threading.Timer(1, (tmp_path / "dump").write_text, ["stacks"]).start()

    dumps = WorkerDumps(SimpleNamespace(path=tmp_path))
    assert dumps.ask(SimpleNamespace(signal=write_late)) == "stacks"


@pytest.mark.long
@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_a_monitor_that_is_started_again_beside_running_jobs_is_no_fork(cluster, pool):
    cluster.given["lease_seconds"] = 30
    # As with the `celery` command, only Celery's own imports look in the working folder.
    (cluster.folder / "local_tasks.py").write_text("from shop_app import app")
    with chdir(cluster.folder):
        worker = cluster.start_worker("--pool", pool, "-I", "local_tasks", PYTHONSAFEPATH="1")
    job = cluster.start(4, {2: fault(hold), 3: fault(segfault)}, max_attempts=1)
    cluster.wait_for_unit(2)
    (first := monitor_of(worker)).kill()
    wait_for(lambda: is_gone(first.pid))
    assert "celery" not in monitor_of(worker).cmdline()
    cluster.set("go")
    assert cluster.parked(job).cause == "signal"
    assert cluster.units() == [1, 2, 3]


@pytest.mark.long
@pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery could not spawn its pool")
def test_a_spawning_pool_forks_nothing_and_lacks_nothing(cluster):
    cluster.given["conf"] = {"worker_pool_start_method": "spawn", "worker_proc_alive_timeout": 60}
    lacking = cluster.start_worker(**FRESH)  # Celery's pool imports only the modules of tasks.
    job = cluster.start(4, {2: fault(segfault, times=1), 3: fault(sleep_long)}, unit_timeout=2)
    wait_for(lambda: "cannot be started in this worker's pool" in lacking.output)
    lacking.kill()
    worker = cluster.start_worker("--include", "shop_app", **FRESH)
    wait_for(lambda: len(cluster.records(job, "failure")) >= 2, 120)
    assert [each["cause"] for each in cluster.records(job, "failure")][:2] == ["signal", "timeout"]
    cluster.set("fixed")
    assert job.get(90) == expected(4)
    assert not [each for each in worker.children() if "shop_app" in each.cmdline()]
    worker.process.terminate()
    assert worker.process.wait(60) == 0


@pytest.mark.long
def test_a_monitor_that_keeps_dying_is_started_again_ever_more_slowly(cluster):
    worker = cluster.start_worker().ready()

    def monitors():
        living = (each for each in worker.children() if not is_gone(each.pid))
        return [each for each in living if len(list(Path(f"/proc/{each.pid}/task").iterdir())) > 9]

    for _ in range(6):
        [monitor] = wait_for(monitors)
        monitor.kill()
        wait_for(lambda monitor=monitor: is_gone(monitor.pid))
    assert cluster.start(2).get(60) == expected(2)
    wait_for(lambda: worker.output.count("monitor process died") == 6)
    waits = re.findall(r"monitor process died, and will be restarted in (\S+) s", worker.output)
    assert waits == ["0", "0.1", "0.2", "0.4", "0.8", "1.6"]
