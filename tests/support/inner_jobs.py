"""Jobs for test workers that save, have inner steps, or wait. `shop` registers them."""

import asyncio
import time
from functools import partial

from faults import is_set, misbehave, trace

from lazaretto import current_unit


def train(epochs, faults, pace):
    unit = current_unit()
    state = unit.saved or {"epoch": 0, "weights": ()}
    for epoch in range(state["epoch"] + 1, epochs + 1):
        trace("epoch", job=unit.job_id, n=epoch)
        unit.progress(epoch - 1, epochs)
        misbehave(faults.get(str(epoch)))
        time.sleep(0 if is_set("hurry") else pace)
        unit.save(state := {"epoch": epoch, "weights": (*state["weights"], epoch)})
    return [*state["weights"]]


def training(job, epochs, faults=None, pace=0, **options):
    return job.step("train", train, epochs, faults or {}, pace, **options)


def until_stopped(job):
    def unit():
        me = current_unit()
        trace("epoch", job=job.id, n=me.saved or 0)
        while not (me.saved or me.stopping):
            time.sleep(0.02)
        me.save(1)
        return "finished"

    return job.step("spin", unit)


def call(name, faults):
    unit = current_unit()
    misbehave(
        faults.get(f"{name}:{unit.key}"),
        "step",
        job=unit.job_id,
        name=f"{name}:{unit.key}",
        key=unit.idempotency_key,
    )
    return f"{name} {unit.key}"


async def call_later(name, faults):
    await asyncio.sleep(0.05)
    output = call(name, faults)
    await asyncio.sleep(0.05)
    return output


NAMES = ("extract", "embed", "index")


def in_order(faults, once, _):
    step = current_unit().step
    return [step(name, call, name, faults, idempotent=name != once) for name in NAMES]


async def side_by_side(faults, once, _):
    step = current_unit().astep
    steps = (step(name, call_later, name, faults, idempotent=name != once) for name in NAMES)
    return await asyncio.gather(*steps)


def documents(job, count, faults=None, once=None, gathered=False, **options):
    fn = partial(side_by_side if gathered else in_order, faults or {}, once)
    return [*job.map("documents", fn, range(count), **options)]


def napping(job, seconds):
    job.step("before", lambda: trace("unit", job=job.id, n=1))
    job.sleep("nap", seconds)
    job.step("after", lambda: trace("unit", job=job.id, n=2))
    return "awake"


def awaiting_payment(job, planned=None, **options):
    job.step("before", misbehave, planned)
    return job.wait_for("paid", **options)


JOBS = (training, until_stopped, documents, napping, awaiting_payment)
