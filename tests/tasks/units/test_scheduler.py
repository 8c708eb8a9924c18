"""Every way of running units gives what a plain loop gives."""

import asyncio
import sys
import threading
from collections import Counter
from functools import wraps

import pytest
from inline import AUTO, Bench, as_job, mapping

from lazaretto import current_unit
from lazaretto.tasks.units import buffer

WAYS = [
    AUTO,
    {"concurrency": 4},
    {"shards": 3},
    {"concurrency": 3, "shards": 2, **AUTO},
    {"batch_size": 12, "concurrency": 2},
    {"batch_size": 5, "shards": 2, **AUTO},
]


@pytest.mark.parametrize("restless", [False, True])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_outputs_come_in_order_and_each_unit_runs_once(lz, way, restless):
    ran = []
    bench = mapping(
        lz, lambda n: ran.append(n) or {"n": [n]}, range(60), restless=restless, key=hex, **way
    )
    assert bench.result() == [[hex(n), {"n": [n]}] for n in range(60)]
    assert (sorted(ran), bench.run().units_done) == ([*range(60)], 60)


@pytest.mark.parametrize("policy", ["park", "defer", "skip"])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_bad_units_are_blamed_alone_and_take_their_places_when_mended(lz, way, policy):
    ran, bad = Counter(), {7, 8, 31}

    def unit(n):
        ran[n] += 1
        return 1 // (n not in bad) * n

    bench = mapping(lz, unit, range(1, 41), on_poison=policy, **way)
    seen = set()
    while bench.run().state == "quarantined":
        for entry in bench.queue.list():
            assert (entry.job_id, entry.attempts) == ("job", 3)
            seen.add(entry.unit)
            bench.queue.supply("job", entry.unit, unit=entry.unit)
    kept = [n for n in range(1, 41) if policy != "skip" or n not in bad]
    assert bench.result() == [[str(n), n] for n in kept]
    assert seen | {entry.unit for entry in bench.run().quarantine} == bad
    if "batch_size" not in way:
        assert ran == {n: 3 if n in bad else 1 for n in range(1, 41)}


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_later_stage_resumes_in_the_middle_of_shared_outputs(lz, way):
    def body(job):
        fn = list if "batch_size" in way else int
        return [*job.map("b", int, job.map("a", fn, range(40), returns=int, **way))]

    assert Bench(lz, body, restless=True).result() == [*range(40)]


def test_calls_overlap_on_threads_and_on_one_event_loop(lz):
    barrier, loops = threading.Barrier(8), set()

    async def connect():
        loops.add(asyncio.get_running_loop())
        return asyncio.Barrier(8)

    async def meet(n: int, together) -> int:
        loops.add(asyncio.get_running_loop())
        await together.wait()
        return current_unit().number

    async def alone() -> bytes:
        loops.add(asyncio.get_running_loop())
        return current_unit().stage.encode()

    def body(job):
        threads = job.map(
            "t", lambda n: barrier.wait(30) * 0 + current_unit().number, range(16), concurrency=8
        )
        tasks = job.map("a", meet, range(16), concurrency=8, setup=connect)
        wrapped = job.map("w", lambda n: alone(), range(2), concurrency=2, returns=bytes)
        return [*threads], [*tasks], [*wrapped, job.step("one", alone)] == [b"w", b"w", b"one"]

    assert Bench(lz, body).result() == [[*range(1, 17)], [*range(1, 17)], True]
    assert len(loops) == 1


def test_a_job_with_async_units_can_be_called_from_async_code(lz):
    task = as_job(lz, lambda job: [*job.map("s", lambda n: asyncio.sleep(0, n), range(3))])

    async def caller():
        return task()

    assert asyncio.run(caller()) == [0, 1, 2]


def test_the_others_get_only_so_far_past_a_slow_unit(lz, monkeypatch):
    monkeypatch.setattr(buffer, "MOST_AHEAD", 50)
    started, reached = [], threading.Event()

    def unit(n):
        started.append(n)
        if n == 53:
            reached.set()
        return (reached.wait(30) and max(started)) if n == 0 else n

    assert mapping(lz, unit, range(200), concurrency=4).result()[0] == ["1", 53]


def test_an_item_that_moved_under_a_unit_done_ahead_is_not_passed_over(lz):
    items, last = [*"!abc"], threading.Event()

    def unit(item):
        if item == "c":
            last.set()
        if item == "!":
            raise ValueError(last.wait(30))
        return item

    bench = mapping(lz, unit, items, concurrency=4)
    bench.parked()
    items.insert(1, "new")
    bench.queue.skip("job")
    assert (bench.parked().cause, bench.parked().unit) == ("source_changed", 2)
    bench.queue.retry("job")
    assert [output for _, output in bench.result()] == ["new", "a", "b", "c"]


def test_units_that_must_not_run_twice_do_not_share_a_call(lz):
    assert "Use shards=" in mapping(lz, int, [1], idempotent=False, batch_size=2).parked().detail


def test_an_exit_in_a_units_own_task_is_charged_to_that_unit(lz):
    async def leave(n):
        sys.exit(3) if n == 2 else None

    async def unit(n):
        await asyncio.gather(leave(n))

    entry = mapping(lz, unit, [1, 2, 3], concurrency=3).parked()
    assert (entry.unit, entry.cause) == (2, "exit")


def test_a_plain_wrapper_of_an_async_function_runs_on_a_thread(lz):
    unit = wraps(asyncio.sleep)(lambda n: asyncio.run(asyncio.sleep(0, n)))
    assert mapping(lz, unit, [5], concurrency=2, max_attempts=1).result() == [["1", 5]]


def test_large_batches_at_once_keep_records_small(lz):
    bench = mapping(lz, lambda n: f"{n}" * 2000, range(120), batch_size=40, concurrency=2)
    assert bench.result() == [[str(n + 1), f"{n}" * 2000] for n in range(120)]
    assert max(len(str(record)) for record in bench.records("checkpoint")) < 40_000
