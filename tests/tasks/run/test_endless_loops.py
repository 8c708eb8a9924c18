"""A job that gets nowhere is parked, and one that is merely slow is not."""

import itertools
import uuid

import pytest
from faults import (
    fault,
    sigkill,
    value_error,
)
from inline import Bench, throw

from lazaretto import Fail, RetryLater, current_unit


def test_stage_names_that_change_with_every_run_do_not_loop_for_ever(lz):
    runs = itertools.count()
    entry = Bench(lz, lambda job: job.step(f"fetch:{next(runs)}", int) / 0).parked()
    assert (next(runs), "do stage names change" in entry.detail) == (3, True)


def test_one_failure_each_after_many_stages_parks_nothing(lz):
    failed = set()

    def body(job):
        for turn in range(8):
            job.step(f"turn:{turn}", int)
            if turn not in failed:
                failed.add(turn)
                raise ValueError

    assert Bench(lz, body).result() is None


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


@pytest.mark.parametrize("action", [value_error, sigkill])
def test_a_job_that_makes_a_new_stage_in_each_run_is_parked(shared, action):
    shared.parked(job := shared.shop.stamping.delay(fault(action)))
    assert len(shared.records(job, "claimed")) <= 6
