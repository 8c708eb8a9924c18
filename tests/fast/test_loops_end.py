"""No loop is endless, no dead `setup=` value parks a job, and no option is ignored in silence."""

import asyncio
import itertools
import uuid
import warnings

import pytest
from inline import Bench

from lazaretto import Cost, Fail, Poison, RetryLater, current_unit


def throw(error):
    raise error


ENDINGS = {
    "exception in the code": lambda job: throw(ValueError()),
    "exception in a step": lambda job: job.step("bad", throw, ValueError()),
    "exception in a batch": lambda job: job.map("bad", throw, [1, 2, 3], batch_size=3),
    "put off in the code": lambda job: throw(RetryLater(after=60)),
    "put off in a step": lambda job: job.step("bad", throw, RetryLater(after=60)),
    "another new name": lambda job: job.step(f"bad:{uuid.uuid4()}", throw, ValueError()),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("stages", ["n", "nf", "fn", "nfnf", "fnf"])
def test_a_job_whose_stage_names_change_is_parked(lz, stages, ending):
    runs = itertools.count()

    def body(job):
        if next(runs) > 30:
            raise Fail("It goes on for ever.")
        for at, kind in enumerate(stages):
            job.step(f"stamp:{uuid.uuid4()}" if kind == "n" else f"fixed:{at}", int)
        ENDINGS[ending](job)

    assert Bench(lz, body, retry_for=300).run().state == "quarantined"


def test_a_job_that_gains_a_stage_in_every_run_is_not_taken_for_one(lz):
    def flaky(number):
        return number if current_unit().attempt > 2 else throw(ValueError())

    bench = Bench(lz, lambda job: [job.step(f"step:{n}", flaky, n) for n in range(20)])
    assert bench.result() == [*range(20)]


class Connection:
    def __init__(self, made):
        self.alive = True
        made.append(self)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_attempts": 1},
        {"on_poison": "skip"},
        {"on_poison": "defer", "max_attempts": 1},
        {"transient": ConnectionError},
        {"concurrency": 3},
        {"concurrency": 3, "max_attempts": 1},
    ],
    ids=str,
)
def test_a_setup_value_that_has_died_is_made_anew(lz, options):
    made = []

    def unit(number, connection):
        if number == 3 and len(made) == 1:
            connection.alive = False
        return number if connection.alive else throw(ConnectionError("dropped"))

    def body(job):
        return job.map("m", unit, range(1, 8), setup=lambda: Connection(made), **options)

    bench = Bench(lz, body)
    assert (bench.result(), len(made), bench.queue.list()) == ([*range(1, 8)], 2, [])


def test_a_setup_value_is_kept_through_failures_that_are_the_units_own(lz):
    made = []

    def unit(number, connection):
        if number % 10 == 0 or current_unit().attempt == 1:
            raise ValueError(f"row {number} is bad")

    def body(job):
        job.map("m", unit, range(1, 60), setup=lambda: Connection(made), on_poison="skip")

    assert (len(Bench(lz, body).run().quarantine), len(made)) == (5, 2)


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


@pytest.mark.parametrize(
    ("stage", "options", "idle"),
    [
        ("delegate_map", {"on_poison": "skip"}, ["on_poison"]),
        ("delegate_map", {"max_attempts": 5, "unit_timeout": 9}, ["max_attempts", "unit_timeout"]),
        ("delegate_map", {}, []),
        ("map", {"max_poisoned": 3}, ["max_poisoned"]),
        ("map", {"max_poisoned": 3, "on_poison": "skip"}, []),
        ("map", {"checkpoint_after": Cost(ms=5)}, ["checkpoint_after"]),
        ("map", {"checkpoint_after": Cost(ms=5), "checkpoint": "auto"}, []),
    ],
)
def test_an_option_that_does_nothing_in_its_stage_warns(lz, stage, options, idle):
    @lz.job
    def child(job, number):
        return number

    fn = child if stage == "delegate_map" else int
    bench = Bench(lz, lambda job: getattr(job, stage)("s", fn, [1], **options))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert bench.result() == [1]
    told = {(str(each.message).split()[2], each.filename) for each in caught}
    assert told == {(f"{name}=", __file__) for name in idle}
