"""The jobs. Each takes a plan from plans.py, and traces all that it really does."""

import argparse
import os
import signal
import time
import uuid
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

from celery import current_app, current_task
from faults import segfault

import lazaretto
from chaos.trace import folder, trace
from chaos.writes import current_claim
from lazaretto import Poison, RetryLater, current_unit

CHUNKS = 4
# Redis is told to take no more than 1 MiB.
TOO_LARGE = 1_200_000
PATIENT_REVIEW_SECONDS = 1800


@dataclass
class Square:
    """`call` differs each time, so an output can be followed back to the call that made it."""

    value: int
    price: Decimal
    call: str


def trace_run(job, plan):
    tenant = current_task.request.get("tenant")
    trace("run", job=job.id, claim=current_claim(), tag=plan["tag"], tenant=tenant)


def trace_unit(what, **facts):
    unit = current_unit()
    trace(what, claim=current_claim(), stage=unit.stage, key=unit.key, **facts)


def trace_start(**facts):
    trace_unit("unit", idempotency_key=current_unit().idempotency_key, **facts)


def mended_flag(tag):
    return folder() / "flags" / f"mended-{tag}"


def misbehave(plan, item):
    """The plan's bad item goes wrong so many times, or else until an operator has mended it."""
    bad = plan.get("bad")
    if not bad or bad["item"] != item or mended_flag(plan["tag"]).exists():
        return
    with open(folder() / "flags" / f"count-{plan['tag']}", "ab") as counter:
        if bad["times"] and counter.tell() >= bad["times"]:
            return
        counter.write(b".")
    trace_unit("misbehaved", how=bad["how"], worker=os.environ["CHAOS_WORKER"])
    match bad["how"]:
        case "raise":
            raise ValueError("planned")
        case "poison":
            raise Poison("planned")
        case "put_off":
            raise RetryLater(after=0.2)
        case "segfault":
            segfault()
        case "kill_worker":
            os.killpg(0, signal.SIGKILL)


def square(plan, item) -> Square:
    call = uuid.uuid4().hex[:12]
    trace_start(call=call)
    misbehave(plan, item)
    time.sleep(plan["pace"])
    return Square(item * item, Decimal(f"{item}.10"), call)


def shared_square(hidden, item) -> Square:
    return square(hidden.plan, item)


def double(given: Square) -> int:
    trace_start(given=repr(given))
    return 2 * given.value


def add_up(outputs) -> int:
    trace_start()
    return sum(place * value for place, value in enumerate(outputs, 1))


def squares(job, plan):
    def source():
        trace("source_read", claim=current_claim())
        yield from plan["items"]

    trace_run(job, plan)
    options = dict(plan["options"])
    if "limit" in options:
        options["limit"] = lazaretto.Limit(**options["limit"])
    unit = partial(square, plan)
    if "reuse" in options:
        # As bound data, the plan would keep each job's outputs apart. A library's object hides it.
        unit = partial(shared_square, argparse.Namespace(plan=plan))
        options["reuse_for"] = "1d"
    found = job.map("square", unit, source(), key=str, **options)
    return job.step("add", add_up, job.map("double", double, found, checkpoint="auto"))


def family(job, plan):
    trace_run(job, plan)
    return job.delegate_map("children", current_app.tasks["squares"], plan["children"])


def go_flag():
    return folder() / "flags" / "go"


def work_long(seconds) -> str:
    """With no `seconds`, until a scenario lets it go."""
    trace_start()
    time.sleep(seconds or 0)
    while seconds is None and not go_flag().exists():
        time.sleep(0.1)
    return "done"


def long_unit(job, plan):
    trace_run(job, plan)
    return job.step("long", work_long, plan["seconds"])


def asking(job, plan):
    trace_run(job, plan)
    patient = job.review("patient", plan["tag"], timeout=PATIENT_REVIEW_SECONDS, default="nobody")
    hasty = job.review("hasty", plan["tag"], timeout=1.5, default="nobody")
    job.sleep("nap", 0.5)
    return [patient, hasty, job.wait_for("parcel")]


def inner_step(name, item):
    trace_unit("inner_step", step=name)
    return item + len(name)


def in_chunks(plan, item) -> int:
    unit = current_unit()
    trace_start()
    total = unit.step("fetch", inner_step, "fetch", item)
    first, total = unit.saved or (0, total)
    for chunk in range(first, CHUNKS):
        trace_unit("chunk", chunk=chunk)
        time.sleep(plan["pace"])
        if chunk == CHUNKS // 2:
            misbehave(plan, item)
        total += chunk
        unit.save([chunk + 1, total])
    return unit.step("publish", inner_step, "publish", total)


def saving(job, plan):
    trace_run(job, plan)
    fn = partial(in_chunks, plan)
    return [*job.map("chunks", fn, plan["items"], key=str, **plan["options"])]


def too_large(job, plan):
    trace_run(job, plan)
    return "x" * TOO_LARGE
