"""A job that traces its calls, for comparing a simulated crash with a real one.

In a worker it kills its own process at the moment at which `lazaretto.testing` crashes it.
"""

import time
from functools import partial

from celery import current_app
from faults import folder, hold, is_set, sigkill, trace

from lazaretto import Cost, current_unit

ITEMS = [1, 2, 3, 4, 5]
CRASHES_AT = 2


def called(where, name, item):
    unit = current_unit()
    trace("call", where=where, call=[name, item, unit.number, unit.attempt])


def crash_once(where):
    if not is_set(f"crashed-{where}"):
        (folder() / f"flag-crashed-{where}").touch()
        if where == "worker":
            sigkill()


def plain(where, item):
    called(where, "unit", item)
    if CRASHES_AT in (unit.number for unit in current_unit().batch):
        crash_once(where)
    return item


def overlapping(where, item):
    """The first unit is still running when the second crashes."""
    is_first_run = not is_set(f"crashed-{where}")
    if is_first_run and current_unit().number == CRASHES_AT:
        hold(f"started-{where}")
        return plain(where, item)
    called(where, "unit", item)
    (folder() / f"flag-started-{where}").touch()
    while is_first_run and not current_unit().stopping:
        time.sleep(0.01)
    return item


def with_steps(where, item, **options):
    def step(name):
        called(where, name, item)
        if name == "second" and item == CRASHES_AT:
            crash_once(where)

    called(where, "unit", item)
    current_unit().step("first", step, "first")
    current_unit().step("second", step, "second", **options)
    return item


def with_saves(where, item):
    called(where, "unit", [item, current_unit().saved])
    current_unit().save("half")
    if item == CRASHES_AT:
        crash_once(where)
    return item


UNITS = {
    "map": plain,
    "overlapping": overlapping,
    "inner steps": with_steps,
    "inner step, once": partial(with_steps, idempotent=False),
    "inner step, one attempt": partial(with_steps, max_attempts=1),
    "saves": with_saves,
}


def crashing(job, where, shape, options):
    """`where` is "worker" or "helper"."""
    if options.get("checkpoint") == "auto":  # Never save for the time that has passed.
        options = options | {"checkpoint_after": Cost(ms=10**7)}

    def step(item):
        called(where, "step", item)
        if item == CRASHES_AT:
            crash_once(where)
        return item

    if shape == "steps":
        return [job.step(f"step:{item}", step, item, **options) for item in ITEMS]
    if shape == "children":
        child = current_app.tasks["crashing_jobs.crashing_child"]
        return [*job.delegate_map("children", child, [[where, options]])]
    return [*job.map("map", partial(UNITS[shape], where), ITEMS, **options)]


def crashing_child(job, given):
    where, options = given
    return crashing(job, where, "map", options)


JOBS = (crashing, crashing_child)
