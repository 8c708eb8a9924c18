"""A `setup=` value is made when it is needed, and its failure is no unit's fault."""

import pytest
from faults import fault, value_error
from inline import Bench, as_job, throw

from lazaretto import current_unit


def test_a_set_up_that_closes_over_a_loop_variable_is_made_for_each_value(lz):
    def body(job):
        found = []
        for language in ("en", "de"):
            found += job.map(language, lambda _, model: model, [1], setup=lambda: language)  # noqa: B023
        return found

    assert as_job(lz, body)() == ["en", "de"]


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


def test_a_slow_set_up_runs_once_and_off_the_units_clock(shared):
    assert shared.shop.with_setup.delay().get(60) == [10, 40, 90]
    assert shared.units() == [1, 2, 2, 3]
    assert len(shared.traced("setup")) == 1


def test_a_failing_set_up_is_no_units_fault(shared):
    entry = shared.parked(shared.shop.with_setup.delay(fault(value_error)))
    assert (entry.part, entry.unit, shared.units()) == ("setup", None, [])
