"""What the benchmarks' workers run, beside the tests' app. Each job times its own stage."""

import asyncio
import itertools
import os
import resource
import signal
import time
from functools import partial

from faults import folder, is_set, trace
from shop_app import app

import lazaretto

lz = app.lazaretto


def nothing(number: int) -> int:
    return number


def row(number: int) -> dict[str, int | str]:
    return {"id": number, "name": f"customer {number * 7919 % 100_003}", "score": number * 31 % 997}


def wait(seconds, number: int) -> int:
    time.sleep(seconds)
    return number


def compute(number: int) -> int:
    return sum(n * n % 7 for n in range(2_000_000))


def die_once(at, name, number: int) -> int:
    if number == at:
        trace("unit", job=name, n=number)
        if not (flag := folder() / f"died-{name}").exists():
            flag.touch()
            while not (folder() / f"flag-{name}").exists():
                time.sleep(0.01)
            trace("death", job=name)
            os.kill(os.getpid(), signal.SIGKILL)
    return number


@lz.job(name="timed")
def timed(job, unit, units, seconds=0, **options):
    fn = partial(wait, seconds) if unit == "wait" else globals()[unit]
    began = time.perf_counter()
    job.map("work", fn, range(1, units + 1), **options)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": seconds, "peak": peak}


@lz.job(name="dying")
def dying(job, done, **options):
    job.map("work", partial(die_once, done + 1, job.id), range(1, done + 2), **options)


async def fail_one_in_twenty(number: int) -> int:
    await asyncio.sleep(0.2)
    if number % 20 == 0 and lazaretto.current_unit().attempt == 1:
        raise ConnectionError("try again")
    return number


@lz.job(name="flaky")
def flaky(job, calls):
    trace("run", job=job.id)
    job.map("work", fail_one_in_twenty, range(1, calls + 1), concurrency=32)


@lz.job(name="bad_rows")
def bad_rows(job, count, every, poison=True, **options):
    is_mended = is_set(job.id)

    def rows():
        trace("read", job=job.id)
        yield from map(row, range(1, count + 1))

    def check(item):
        if every and item["id"] % every == 0 and not is_mended:
            raise (lazaretto.Poison if poison else ValueError)(f"row {item['id']} is bad")
        return item

    job.map("work", check, rows(), max_poisoned=count, **options)


@lz.job(name="bad_batch")
def bad_batch(job, size, bad):
    def check(numbers):
        trace("batch", job=job.id)
        if bad in numbers:
            raise ValueError("a bad row")

    job.map("work", check, range(1, size + 1), batch_size=size, on_poison="skip")


@lz.job(name="limited")
def limited(job, calls, concurrency):
    def call(number):
        trace("unit", job=job.id, n=number)
        time.sleep(0.05)

    limit = lazaretto.Limit("bench", rate="40/s")
    job.map("work", call, range(calls), concurrency=concurrency, limit=limit)


@lz.job(name="nightly_rows")
def nightly_rows(job, kind, rows, night, **options):
    """Every hundredth row is another on each night."""
    items = {
        "csv": lambda: lazaretto.sources.csv(folder() / "rows.csv"),
        "dicts": lambda: (row(n) | {"version": night * (n % 100 == 0)} for n in range(rows)),
        "numbers": lambda: (n + rows * night * (n % 100 == 0) for n in range(rows)),
    }
    calls = itertools.count()

    def enrich(item):
        return {"score": next(calls) % 997, "label": "fine"}

    began = time.perf_counter()
    job.map("work", enrich, items[kind](), **options)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": seconds, "peak": peak, "calls": next(calls)}


@app.task(name="one_unit")
def one_unit(number):
    return number


def fail_once_in_twenty(number: int) -> int:
    if number % 20 == 0 and lazaretto.current_unit().attempt == 1:
        raise ConnectionError("try again")
    return number


@lz.job(name="flaky_steps")
def flaky_steps(job, steps):
    for number in range(1, steps + 1):
        trace("step", job=job.id)
        job.step(f"step:{number}", fail_once_in_twenty, number)


@lz.job(name="lost_in_a_batch")
def lost_in_a_batch(job, batches, size):
    def work(numbers):
        trace("batch", job=job.id)
        if numbers[0] > batches * size // 2 and not (flag := folder() / f"died-{job.id}").exists():
            flag.touch()
            os.killpg(0, signal.SIGKILL)

    job.map("work", work, range(1, batches * size + 1), batch_size=size)


@app.task(name="bare_requests")
def bare_requests(home):
    """What a worker asks of the store for a job of one step, and nothing else."""
    store = lz._wiring.dispatcher.catalog.store
    for name in ("1", "deleted"):
        store.get(f"bare/{home}/{name}")
    for name in ("2", "3", "4", "5", "finished"):
        store.create(f"bare/{home}/{name}", b"x" * 300)
    store.delete(f"bare/{home}/marker")
