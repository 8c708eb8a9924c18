"""Jobs that fail in many ways. `fingerprints.json` has what release 0.1.0 made of each.

Notes are stored under fingerprints, which take in the names of this file and of its functions.
"""

import ctypes
import json
import os
import resource
import sys
import threading
import time
from types import SimpleNamespace

from celery import Celery

from lazaretto import Lazaretto, Poison, RetryLater, sources


def parse(item):
    raise ValueError("bad input")


def convert(item):
    return parse(item)


def check(item):
    return convert(item)


def handle(item):
    return check(item)


async def handle_later(item):
    return parse(item)


def refuse(item):
    raise Poison("hopeless")


def put_off(item):
    raise RetryLater(after=1)


def broken_rows():
    yield 1
    parse(2)


def connect():
    parse(None)


def segfault(item):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hang(item):
    time.sleep(300)


def crashing_rows():
    yield segfault(1)


RAISING = {
    "unit": lambda job: job.map("m", handle, [1]),
    "step": lambda job: job.step("s", convert, 1),
    "loop": lambda job: job.loop("l", convert, 0, bool),
    "async": lambda job: job.map("m", handle_later, [1]),
    "threads": lambda job: job.map("m", convert, [1], concurrency=2, max_attempts=1),
    "async at once": lambda job: job.map("m", handle_later, [1], concurrency=2, max_attempts=1),
    "auto": lambda job: job.map("m", convert, [1], checkpoint="auto", max_attempts=1),
    "batch": lambda job: job.map("m", convert, [1, 2], batch_size=2),
    "shard": lambda job: job.map("m", convert, [1], shards=2),
    "builtin": lambda job: job.map("m", int, ["x"]),
    "library": lambda job: job.map("m", json.loads, ["{"]),
    "poison": lambda job: job.map("m", refuse, [1]),
    "put off": lambda job: job.map("m", put_off, [1], retry_for=2),
    "exit": lambda job: job.map("m", sys.exit, [7]),
    "unstorable": lambda job: job.step("s", threading.Lock),
    "unverified": lambda job: job.step("s", int, verify=bool),
    "verify raises": lambda job: job.step("s", int, verify=parse),
    "wrong type": lambda job: job.step("s", dict, returns=int),
    "setup": lambda job: job.map("m", max, [1], setup=connect),
    "generator": lambda job: job.map("m", int, broken_rows()),
    "generator in bulk": lambda job: job.map("m", int, broken_rows(), checkpoint="auto"),
    "key": lambda job: job.map("m", int, [1], key=parse),
    "missing file": lambda job: job.map("m", dict, sources.csv("no-such-file.csv")),
    "missing folder": lambda job: job.map("m", str, sources.files("no-such-folder")),
    "page": lambda job: job.map("m", int, sources.pages(convert)),
    "code": lambda job: convert(job.step("s", int)),
    "name twice": lambda job: [job.step("s", int), job.step("s", int)],
    "wrong option": lambda job: job.step("s", int, colour=1),
    "result": lambda job: threading.Lock(),
    "inline child": lambda job: job.delegate("d", app.tasks["raising"], "unit", steps=1),
}
DYING = {
    "segfault": lambda job: job.map("m", segfault, [1]),
    "segfault on a thread": lambda job: job.map("m", segfault, [1], concurrency=2),
    "segfault in a source": lambda job: job.map("m", int, crashing_rows()),
    "segfault in the code": lambda job: segfault(job.step("s", int)),
    "timeout": lambda job: job.map("m", hang, [1], unit_timeout=0.2),
    "hard exit": lambda job: job.map("m", os._exit, [9]),
}


def raising(job, case):
    return RAISING[case](job)


def dying(job, case):
    return DYING[case](job)


def measure(found: sources.S3Object) -> int:
    raise ValueError(f"cannot measure {type(found).__name__} {found.key} of {found.size} bytes")


def measuring(job):
    return job.map("measure", measure, [sources.S3Object("scans", "a/1.png", 3)])


def build(broker, redis_url, conf=(), **settings):
    app = Celery("failing", broker=broker, backend=redis_url, set_as_current=False)
    lz = Lazaretto(app, **settings)
    return SimpleNamespace(
        app=app,
        lz=lz,
        raising=lz.job(name="raising")(raising),
        dying=lz.job(name="dying", max_attempts=1)(dying),
        measuring=lz.job(name="measuring")(measuring),
    )


app = build(None, None).app
