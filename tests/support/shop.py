"""The app that test workers run. Units add each start to the trace, and misbehave as told.

A job's `faults` has one `fault()` for each unit that is to go wrong, by the unit's number.
"""

import asyncio
import logging
import os
import threading
import time
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import console_jobs
import crashing_jobs
import inner_jobs
import reusing_jobs
from celery import Celery, current_app
from faults import (
    fault,
    folder,
    hold,
    is_set,
    misbehave,
    poison,
    segfault,
    sigkill,
    trace,
    value_error,
)
from pydantic import BaseModel

from lazaretto import (
    Cost,
    Lazaretto,
    Limit,
    RetryLater,
    current_unit,
    job_quarantined,
    sources,
)


def square(faults, pace, number: int) -> int:
    unit = current_unit()
    # JSON has made text of the keys.
    misbehave(
        faults.get(str(number)),
        "unit",
        job=unit.job_id,
        n=unit.number,
        attempt=unit.attempt,
        key=unit.idempotency_key,
    )
    time.sleep(pace)
    return number * number


async def square_later(faults, pace, number: int) -> int:
    await asyncio.sleep(pace)
    return square(faults, 0, number)


def steps(job, count, faults):
    def step(number):
        misbehave(faults.get(str(number)), "unit", job=job.id, n=number)
        return number

    auto = {"checkpoint": "auto", "checkpoint_after": Cost(ms=60_000)}
    return sum(job.step(f"step:{n}", step, n, **auto) for n in range(1, count + 1))


def add_up(outputs) -> int:
    # Weighted, so that a wrong order gives a wrong result.
    return sum(place * value for place, value in enumerate(outputs, 1))


def expected(units, without=()):
    return add_up(n * n for n in range(1, units + 1) if n not in without)


def squares(job, units, faults=None, pace=0, **options):
    if options.pop("verify", None):
        options["verify"] = lambda output: output >= 0
    if options.pop("transient", None):
        options["transient"] = ConnectionError
    if "limit" in options:
        options["limit"] = Limit(**options["limit"])
    if "checkpoint_after" in options:
        options["checkpoint_after"] = Cost(ms=options["checkpoint_after"])
    fn = square_later if options.pop("awaited", None) else square
    outputs = job.map("square", partial(fn, faults or {}, pace), range(1, units + 1), **options)
    return job.step("add", add_up, outputs)


def quick_squares(job, units, bad, planned, **options):
    """Its units do so little that they stay on the fast path."""

    def unit(number: int) -> int:
        if number == bad:
            misbehave(planned)
        return number * number

    return add_up(job.map("square", unit, range(1, units + 1), checkpoint="auto", **options))


async def wait_for_ever(number):
    trace("unit", job=current_unit().job_id, n=number)
    while number == 2 and not is_set("fixed"):
        await asyncio.sleep(0.02)
    return number


def awaiting(job, **options):
    return [*job.map("wait", wait_for_ever, [1, 2, 3], **options)]


def one_step(job, number):
    return job.step("only", lambda given: given, number)


def one_unit(job):
    return [*job.map("square", abs, [1])]


class Invoice(BaseModel):
    total: Decimal
    at: datetime
    lines: tuple[int, ...]


@dataclass
class Scan:
    data: bytes


def invoice() -> Invoice:
    return Invoice(total=Decimal("1.10"), at=datetime.now(UTC), lines=(1, 2))


def values(job):
    found = [
        job.step("typed", invoice),
        job.step("bytes", lambda: Scan(b"\xff\x00"), returns=Scan),
        job.step("untyped", lambda: {1: (2, 3), "at": datetime.now(UTC)}),
        job.created_at,
    ]
    trace("values", seen=repr(found))
    job.map("square", partial(square, {"1": fault(segfault, times=1)}, 0), [1])


def unstorable(job):
    job.map("lock", lambda n: threading.Lock() if n == 2 else n, [1, 2, 3])


def load_model(planned):
    trace("setup")
    time.sleep(1.5)
    misbehave(planned)
    return 10


def with_setup(job, planned=None):
    def unit(number, model):
        return square({"2": fault(value_error, times=1)}, 0, number) * model

    setup = partial(load_model, planned)
    return list(job.map("square", unit, [1, 2, 3], setup=setup, unit_timeout=1))


class Touchy(BaseModel):
    def model_post_init(self, context):
        if is_set("touchy") and not is_set("fixed"):
            segfault()


def outside_units(job, where, planned):
    def items():
        yield 1
        misbehave(planned if where == "source" else None)
        yield 2

    outputs = job.map("square", partial(square, {}, 0), items())
    misbehave(planned if where == "code" else None)
    if where == "output":
        job.step("model", Touchy)
        if not is_set("touchy"):
            (folder() / "flag-touchy").touch()
            raise RetryLater(after=0)
    return list(outputs)


def plain_task(job, planned):
    misbehave(planned, "effect", job=job.id)


def priced(job, path, password):
    return [*job.map("price", lambda row: str(Decimal(row["price"])), sources.csv(path))]


def read_row(row):
    logging.getLogger("shop").warning("trying %s for %s", row["password"], row["ssn"])
    raise ValueError(f"cannot log in with {row['password']} as {row['ssn']}")


def secrets(job):
    row = {"name": "Ann", "password": "hunter22", "ssn": "078-05-1120", "big": "x" * 10**6}
    job.map("read", read_row, [row | {"url": "postgres://ann:swordfish@db/shop"}], max_attempts=1)


def count_words(path: Path) -> int:
    misbehave(
        fault(hold) if path.name == "hold.txt" else None,
        "unit",
        job=current_unit().job_id,
        n=current_unit().number,
    )
    return len(path.read_text().split())


def words(job, where):
    return dict(job.map("count", count_words, sources.files(where, "**/*.txt")).items())


def echo(text):
    print(text)
    raise ValueError(text)


def hostile(job, text):
    job.map(text, echo, [text], key=str, max_attempts=1)


@job_quarantined.connect
def on_quarantined(sender, entry, **_):
    trace("signal", job=entry.job_id, task=sender, unit=entry.unit)


def from_source(job, kind, args, options=None):
    """Every unit's process is killed the first time that it meets its item."""

    def unit(item):
        misbehave(fault(sigkill, times=1), "unit", job=job.id, n=current_unit().number)
        return item

    return list(job.map("read", unit, getattr(sources, kind)(*args, **options or {})))


def from_sql(job, url, order_by, killed_at):
    def unit(row):
        misbehave(fault(sigkill, times=1) if current_unit().number in killed_at else None)
        return row["id"]

    rows = sources.sql(url, "SELECT * FROM t", order_by=order_by)
    return list(job.map("read", unit, rows, checkpoint="auto", checkpoint_after=Cost(ms=1)))


def batched(job, units, bad, planned, **options):
    def unit(numbers) -> list[int]:
        misbehave(
            planned if bad in numbers else None,
            "batch",
            job=job.id,
            first=numbers[0],
            size=len(numbers),
        )
        return [n * n for n in numbers]

    return add_up(job.map("square", unit, range(1, units + 1), **options))


def large(job, megabytes):
    def make() -> bytes:
        trace("unit", job=job.id, n=1)
        return os.urandom(megabytes * 2**20)

    data = job.step("make", make)
    job.map("square", partial(square, {"1": fault(sigkill, times=1)}, 0), [1])
    return len(data)


def delegating(job, child, sizes, faults=None):
    def pay():
        misbehave((faults or {}).get("pay"), "pay", job=job.id)
        return "paid"

    task = current_app.tasks[child]
    results = [*job.delegate_map("many", task, sizes), job.delegate("one", task, 3, faults)]
    answer = job.review("sign", {"results": results}, returns=bool)
    late = job.review("late", None, timeout=0.2, default="nobody")
    return [results, answer, late, job.step("pay", pay, idempotent=False)]


def asking(job, text):
    return [job.review("words", text), job.review("sign", {text: text}, returns=bool)]


def two_steps(job):
    return [job.step(name, misbehave, fault(poison)) for name in ("enrich", "pay")]


def two_maps(job):
    for name in ("first", "second"):
        job.map(name, misbehave, [fault(poison)], on_poison="skip")


def fragile_check(job):
    return job.step("s", misbehave, fault(poison), verify=lambda output: output or segfault())


def stamping(job, planned):
    job.step(f"stamp:{uuid.uuid4()}", int)
    job.step("fixed", int)
    misbehave(planned)


def unprotected(job, seconds):
    time.sleep(seconds)
    return len(job.map("square", partial(square, {}, 0), range(1, 6)))


class SlowDataset:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        time.sleep(0.25)
        return range(1, 6)[index]


class SourceThatCannotSeek(sources.Source):
    def total(self):
        return 5

    def read(self, cursor):
        return (sources.Entry(str(n), n, n) for n in SlowDataset() if n > (cursor or 0))


def slow_items(job, kind):
    kinds = {"dataset": SlowDataset(), "source": SourceThatCannotSeek()}
    items = kinds.get(kind, (n for n in SlowDataset()))
    return len(job.map("square", partial(square, {}, 0), items))


def slow_to_start(job):
    import slow_import  # noqa: F401

    first = job.step("first", int, "5")
    numbers = job.map("numbers", abs, range(1, first + 1))
    return max(job.map("square", lambda n: n * n, [*numbers]))


def callback(*args, name):
    trace("callback", name=name, args=args)
    return args[0] if args else None


def errback(request, error, traceback):
    trace("errback", job=request.id, error=repr(error))


def build(broker, redis_url, conf=(), **settings):
    app = Celery("shop", broker=broker, backend=redis_url, set_as_current=False)
    app.conf.update(dict(conf))
    lz = Lazaretto(app, **settings)
    shop = SimpleNamespace(app=app, lz=lz)
    for fn in (
        squares,
        quick_squares,
        steps,
        one_step,
        one_unit,
        awaiting,
        delegating,
        two_steps,
        two_maps,
        fragile_check,
        stamping,
        unprotected,
        slow_items,
        slow_to_start,
        asking,
        values,
        unstorable,
        with_setup,
        outside_units,
        words,
        hostile,
        from_source,
        from_sql,
        priced,
        batched,
        large,
        *console_jobs.JOBS,
        *crashing_jobs.JOBS,
        *inner_jobs.JOBS,
        *reusing_jobs.JOBS,
    ):
        setattr(shop, fn.__name__, lz.job(fn))
    shop.long_name = lz.job(name=console_jobs.LONG_NAME, redact=["ssn"])(console_jobs.invoices)
    shop.once_task = lz.job(name="once_task", idempotent=False)(plain_task)
    limits = {"unit_timeout": 4, "unit_memory": "300MiB", "max_attempts": 1}
    shop.bounded_task = lz.job(name="bounded_task", **limits)(plain_task)
    shop.secrets = lz.job(redact=["ssn"], version="v7")(secrets)
    if "memory_guard" in settings:  # or `doctor` would miss a worker for its queue
        shop.escalating = lz.job(name="escalating", escalate_to="large")(squares)
    shop.on_a_budget = lz.job(name="on_a_budget", max_cost_usd=1)(reusing_jobs.enrichment)
    shop.nightly = lz.job(name="nightly", exclusive=True)(squares)
    shop.per_size = lz.job(name="per_size", exclusive=lambda units, *_: units, on_conflict="skip")(
        squares
    )
    shop.callback = app.task(shared=False)(callback)
    shop.errback = app.task(shared=False)(errback)
    shop.crash = app.task(shared=False)(segfault)
    return shop
