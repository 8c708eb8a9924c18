"""Generated jobs whose costs are skewed, and how often a forecast's range holds their sum."""

from random import Random

from lazaretto.model.events import Pilot
from lazaretto.model.forecast import Sample, forecast

UNITS = 1000


def one_in(count, factor):
    return lambda random: random.uniform(1, 3) * (factor if random.random() < 1 / count else 1)


COSTS = {
    "lognormal, sigma 0.5": lambda random: random.lognormvariate(0, 0.5),
    "lognormal, sigma 1": lambda random: random.lognormvariate(0, 1),
    "lognormal, sigma 2": lambda random: random.lognormvariate(0, 2),
    "exponential": lambda random: random.expovariate(1),
    "Pareto, shape 2.5": lambda random: random.paretovariate(2.5),
    "Pareto, shape 1.5": lambda random: random.paretovariate(1.5),
    "one in 10 costs 10 times as much": one_in(10, 10),
    "one in 20 costs 20 times as much": one_in(20, 20),
}
# Much of their sum lies in units that a pilot may well have none of.
EXTREME_COSTS = {
    "Pareto, shape 1.2": lambda random: random.paretovariate(1.2),
    "one in 50 costs 50 times as much": one_in(50, 50),
    "one in 100 costs 100 times as much": one_in(100, 100),
}


def forecast_of(costs, size, poisoned=0, usd_left=None, **facts):
    pilot = Pilot(**{"stage": "s", "units": size, "total": len(costs)} | facts)
    samples = [Sample(1, cost, cost) for cost in costs[:size]]
    return forecast(pilot, samples, Sample(), poisoned, usd_left)


def trials(cost, size, jobs, seed):
    """Yield for each job whether its ranges of money and time have held, and the first's width."""
    random = Random(seed)
    for _ in range(jobs):
        costs = [cost(random) for _ in range(UNITS)]
        found = forecast_of(costs, size)
        has_held = all(each.low <= sum(costs) <= each.high for each in (found.usd, found.seconds))
        yield has_held, found.usd.high / found.usd.low
