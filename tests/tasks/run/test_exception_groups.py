"""An exception group counts as its gravest member."""

import asyncio
import itertools

import pytest
from inline import Bench, throw

from lazaretto import Fail, Poison, RetryLater


def in_a_task_group(*errors):
    async def fail(error):
        raise error

    async def unit():
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(fail(error))

    return unit


def fate(lz, unit, name):
    options = {"transient": ConnectionError, "retry_for": 10, "name": name}
    bench = Bench(lz, lambda job: job.step("s", unit), **options)
    state, kinds = bench.run().state, [record["kind"] for record in bench.jobs.log("job")]
    return state, "waiting" in kinds, [each.attempts for each in bench.queue.list()]


GRAVEST_FIRST = [Fail("a"), Poison("b"), ValueError("c"), RetryLater(4), ConnectionError("d")]


@pytest.mark.parametrize("errors", [*itertools.product(GRAVEST_FIRST, repeat=2)], ids=repr)
def test_an_exception_group_ends_as_its_gravest_member_would_alone(lz, errors):
    gravest = min(errors, key=GRAVEST_FIRST.index)
    group = in_a_task_group(errors[0], ExceptionGroup("inner", [errors[1]]))
    assert fate(lz, group, "group") == fate(lz, lambda: throw(gravest), "alone")


def test_the_entry_of_an_exception_group_shows_its_members(lz):
    unit = in_a_task_group(KeyError("price"), Poison("no such customer"))
    entry = Bench(lz, lambda job: job.step("s", unit)).parked()
    assert entry.detail == "Poison: no such customer (with 1 more in its group: KeyError: 'price')"
    assert all(text in entry.failures[0].stack for text in ("price", "no such customer"))
