"""Jobs for test workers that are redone, or reuse outputs. `shop` registers them."""

from functools import partial

from faults import misbehave, trace

from lazaretto import Cost, current_unit


def paid_call(faults, number: int) -> int:
    unit = current_unit()
    trace("call", job=unit.job_id, stage=unit.stage, n=number, key=unit.idempotency_key)
    misbehave(faults.get(str(number)))
    return number * 10


def enrichment(job, rows, faults=None, later_faults=None, **options):
    options = {"on_poison": "skip", "cost": Cost(usd=0.5), **options}
    outputs = job.map("enrich", partial(paid_call, faults or {}), rows, **options)
    return [*job.map("publish", partial(paid_call, later_faults or {}), outputs)]


JOBS = (enrichment,)
