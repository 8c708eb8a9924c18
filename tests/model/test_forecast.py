"""A forecast's range against the sum of all of a generated job's costs."""

from random import Random

import pytest
from skewed import COSTS, UNITS, forecast_of, trials


@pytest.mark.parametrize("size", [20, 100])
@pytest.mark.parametrize("name", COSTS)
def test_the_range_holds_the_truth_nine_times_in_ten(name, size):
    assert sum(has_held for has_held, _ in trials(COSTS[name], size, 200, seed=7)) >= 180


@pytest.mark.parametrize("share", [0.005, 0.05, 0.5])
def test_so_does_that_of_the_failures(share):
    random = Random(7)
    held = 0
    for _ in range(200):
        fails = [random.random() < share for _ in range(UNITS)]
        found = forecast_of([1] * UNITS, 50, sum(fails[:50])).failures
        held += found.low <= sum(fails) <= found.high
    assert held >= 180


def test_a_larger_pilot_gives_a_range_that_is_of_use():
    random = Random(7)
    costs = [random.lognormvariate(0, 0.5) for _ in range(100_000)]
    small, large = (forecast_of(costs, size).usd for size in (100, 1000))
    assert large.high / large.low < 1.2 < small.high / small.low < 2


def test_a_fixed_price_has_no_range_and_an_unknown_count_is_for_each_thousand():
    found = forecast_of([0.5] * 10, 10, price=0.5, total=None)
    assert (found.units, found.usd.low, found.usd.high) == (None, 500, 500)


@pytest.mark.parametrize(("left", "words"), [(50, "is above"), (95, "may go above"), (900, None)])
def test_it_warns_of_the_budget(left, words):
    warning = forecast_of([1] * 100, 10, usd_left=left).warning
    assert words in warning if words else not warning
