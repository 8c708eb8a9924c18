"""A drill kills a worker, and judges the resume by what really ran."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import BUCKET
from shop import expected

from lazaretto.local.drill import observe
from lazaretto.local.drill_worker import Seen, Stopwatch


def move(part, **seconds):
    return [{"what": "move", "part": part, **seconds}]


def call(number, *, log="a", killed=False):
    facts = {"log": log, "numbers": [number], "units": [str(number)]}
    events = ["kill"] if killed else ["start", "end"]
    return move("unit") + [{"what": what, **facts} for what in events]


KILLED_AT_3 = call(1) + call(2) + call(3, killed=True)


@pytest.mark.parametrize(
    ("events", "problem"),
    [
        (KILLED_AT_3 + call(3) + call(4), None),
        (KILLED_AT_3 + call(9, log="b") + call(3) + call(4), None),
        (move("code"), "No unit ran"),
        (KILLED_AT_3 + call(1) + call(2) + call(3), "2 units ran again"),
        (KILLED_AT_3 + call(4), "not where the job was"),
        (KILLED_AT_3 + move("code") + move("source") + call(3), None),
        (KILLED_AT_3 + move("code") + move("source", outside=0.9) + call(3), "outside any stage"),
        (KILLED_AT_3 + move("source") + move("unit", source=0.9) + call(3), "in the source"),
        (KILLED_AT_3 + call(3) + move("unit", source=0.9) + call(4), None),
    ],
)
def test_a_drill_judges_by_what_ran(events, problem):
    seen = [Seen(at=second, **facts) for second, facts in enumerate(events + move("idle"))]
    problems = observe(seen, {"1", "2"})["problems"]
    assert [problem in each for each in problems] == [True] * bool(problem)


def folders_in_the_store(cluster, minio):
    left = minio.client.list_objects_v2(Bucket=BUCKET, Prefix=cluster.prefix)["Contents"]
    return [each["Key"].split("/")[1] for each in left]


@pytest.mark.long
def test_a_drill_passes_a_sound_job_and_leaves_other_workers_and_the_store_alone(cluster, minio):
    bystander = cluster.start_worker().ready()
    report = cluster.json("drill", "squares", 20, "--compare", own_process=True)
    assert [report[n] for n in ("passed", "killed_at", "resumed_at", "redone")] == [True, 13, 13, 0]
    assert (report["result"], report["equals_clean_run"]) == (expected(20), True)
    assert cluster.units() == [*range(1, 21)] * 2
    assert bystander.alive and "shop.squares[" not in bystander.output
    assert folders_in_the_store(cluster, minio) == ["drilled"]
    assert cluster.redis.client.keys("*drill*") == []


@pytest.mark.long
def test_a_drill_leaves_no_turn_of_an_exclusive_job_behind(cluster, minio):
    assert cluster.json("drill", "nightly", 5, own_process=True)["passed"]
    assert folders_in_the_store(cluster, minio) == ["drilled"]


@pytest.mark.long
def test_a_drill_fails_a_job_that_works_outside_its_stages(cluster):
    report = cluster.json("drill", "unprotected", 1, expect=1, own_process=True)
    assert (report["passed"], report["killed_at"]) == (False, 4)
    assert "outside any stage" in report["problems"][0]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["generator", "dataset", "source"])
def test_a_drill_fails_a_job_whose_items_are_slow_to_pass_over(cluster, kind):
    report = cluster.json("drill", "slow_items", kind, "--at", "80%", expect=1, own_process=True)
    assert ["in the source" in each for each in report["problems"]] == [True]


@pytest.mark.long
def test_a_drill_does_not_blame_a_job_for_imports_or_for_a_slow_store(cluster, proxy):
    proxy.fault = lambda method, path: time.sleep(0.15)
    report = cluster.json("drill", "slow_to_start", "--stage", "square", own_process=True)
    assert (report["problems"], report["result"]) == ([], 25)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the wait for a core")
def test_the_stopwatch_leaves_out_the_wait_for_a_core():
    """Beside four busy processes on one core, a thread waits for longer than it runs."""
    core = {min(os.sched_getaffinity(0))}
    hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(4)]

    def measure():
        os.sched_setaffinity(0, core)
        (stopwatch := Stopwatch()).start()
        until = time.thread_time() + 0.1
        stopwatch.calls("outside", lambda: any(iter(lambda: time.thread_time() > until, True)))()
        return stopwatch.lap()

    try:
        for hog in hogs:
            os.sched_setaffinity(hog.pid, core)
        with ThreadPoolExecutor() as thread:
            seconds = thread.submit(measure).result()
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert 0 < seconds["outside"] < seconds["starved"]
