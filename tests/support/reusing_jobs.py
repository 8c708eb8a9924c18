"""Jobs for test workers that are redone, or reuse outputs. `shop` registers them."""

from argparse import Namespace
from functools import partial

from faults import misbehave

from lazaretto import Cost, current_unit


def paid_call(outside, number: int) -> int:
    unit = current_unit()
    misbehave(
        outside.faults.get(str(number)),
        "call",
        job=unit.job_id,
        stage=unit.stage,
        n=number,
        key=unit.idempotency_key,
    )
    return number * 10


def with_faults(faults):
    """Inside a library's object, they are not among the data that `reuse=` looks outputs up by."""
    return partial(paid_call, Namespace(faults=faults or {}))


def enrichment(job, rows, faults=None, later_faults=None, **options):
    options = {"on_poison": "skip", "cost": Cost(usd=0.5), **options}
    outputs = job.map("enrich", with_faults(faults), rows, **options)
    return [*job.map("publish", with_faults(later_faults), outputs)]


JOBS = (enrichment,)
