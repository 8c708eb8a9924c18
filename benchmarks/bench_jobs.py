"""What the benchmarks' workers run, beside the tests' app. Each job times its own stage."""

import os
import resource
import signal
import time
from functools import partial

from faults import folder, trace
from shop_app import app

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
    return {"seconds": seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


@lz.job(name="dying")
def dying(job, done, **options):
    job.map("work", partial(die_once, done + 1, job.id), range(1, done + 2), **options)


@app.task(name="one_unit")
def one_unit(number):
    return number
