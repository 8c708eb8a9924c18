"""Works out from a pilot what its whole stage will take: time, money and failures, with ranges.

Costs are skewed: a few units often cost as much as all the others, and a small sample tends to lack
them. So a range reaches much further up than down.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lazaretto.model.events import Pilot
from lazaretto.model.summary import Derived

# Where the number of units is unknown, a forecast is for so many.
PER_UNITS = 1000
_Z = 1.96
# A pilot may just have missed one dear unit. That is taken to cost so many times the dearest seen,
# or the average if that is more. tests/support/skewed.py has the costs that these rest on.
_DEAREST_UNSEEN = 4
_ORDINARY_UNSEEN = 55
_UNSEEN_IF_ALL_EQUAL = 20
# By this factor a machine may be faster or slower later, and a number of rows be misjudged.
_DRIFT = 1.25
_MISCOUNT = 1.1
# A pilot's own bookkeeping, which the rest does without.
_PILOT_SECONDS = 0.0001
_RESUME_SECONDS = 1.0


class Estimate(Derived):
    """A forecast amount.

    Attributes:
        expected: the amount if all units are like those of the pilot.
        low: the lower end of a range that holds the true amount 95 times in 100.
        high: its upper end.
    """

    expected: float
    low: float
    high: float


class Forecast(Derived):
    """What a whole stage will take, its pilot included, if its first units are typical.

    Attributes:
        stage: the stage's name.
        pilot: how many of its units the forecast rests on.
        units: how many units it has. If that is None, the amounts are for each 1,000.
        is_estimate: whether that number is itself an estimate, as from a file's size.
        seconds: its running time.
        usd: what it spends, in US dollars.
        failures: how many of its units become poison units.
        note: why the expected amounts may be too high, if there is a reason.
        warning: says so if the job's budget may not be enough.
    """

    stage: str
    pilot: int
    units: int | None
    is_estimate: bool
    seconds: Estimate
    usd: Estimate
    failures: Estimate
    note: str = ""
    warning: str = ""


class Sample(NamedTuple):
    """What some units of a pilot have taken together, with their failed attempts."""

    units: int = 0
    usd: float = 0
    seconds: float = 0
    # The time that the rate of a `Limit` takes to allow them.
    limit_seconds: float = 0


class _Rate(NamedTuple):
    expected: float
    low: float
    high: float


def forecast(
    pilot: Pilot, ran: Sequence[Sample], reused: Sample, poisoned: int, usd_left: float | None
) -> Forecast:
    """Return the forecast of a stage, of whose pilot so many units were `poisoned`.

    `reused` is what the units that did not run had taken in other jobs.
    """
    samples = ran or [reused]
    count = sum(each.units for each in ran)
    seen = max(1, count + reused.units)
    # Later units may be reused too, and a call may cost the same however large its batch is.
    filled = max(each.units for each in samples) / pilot.batch_size
    least = count / seen * min(1, filled)
    total = None if pilot.total is None else max(pilot.total, pilot.units + 1)
    rest = PER_UNITS if total is None else total - pilot.units
    usd = _rate([(each.units, each.usd) for each in samples], rest)
    usd = usd._replace(low=usd.low * least)
    if pilot.price and all(math.isclose(e.usd, e.units * pilot.price) for e in ran):
        usd = _Rate(pilot.price, pilot.price * count / seen, pilot.price)
    pace = _pace(pilot, samples, rest)
    pace = pace._replace(low=pace.low * least)
    slack = _MISCOUNT if pilot.is_estimate else 1

    def whole(so_far: float, rate: _Rate) -> Estimate:
        so_far = 0 if total is None else so_far
        return Estimate(
            expected=round(so_far + rest * rate.expected, 8),
            low=round(so_far + rest * rate.low / slack, 8),
            high=round(so_far + rest * rate.high * slack, 8),
        )

    return Forecast(
        stage=pilot.stage,
        pilot=pilot.units,
        units=total,
        is_estimate=pilot.is_estimate,
        seconds=whole(count * pace.expected, pace),
        usd=whole(sum(each.usd for each in ran), usd),
        failures=whole(poisoned, _share(poisoned, seen, rest)),
        note=_note(reused.units, filled),
        warning=_warning(usd_left, rest * usd.expected if total else 0, rest * usd.high * slack),
    )


def _pace(pilot: Pilot, samples: Sequence[Sample], rest: int) -> _Rate:
    """Return the seconds that pass for each unit: those of its work, or of its limit if more."""
    work = _rate([(each.units, each.seconds) for each in samples], rest)
    limit = _rate([(each.units, each.limit_seconds) for each in samples], rest)
    most = min(pilot.most_at_once, rest)
    quickest = max(work.low - _PILOT_SECONDS, work.low / 20)
    # Shards may find only one free slot between them.
    slowest = work.high / min(pilot.at_once, rest)
    return _Rate(
        max(work.expected / most, limit.expected),
        max(quickest / most, limit.low) / _DRIFT,
        max(slowest, limit.high) * _DRIFT + _RESUME_SECONDS / rest,
    )


def _rate(samples: Sequence[tuple[int, float]], rest: int) -> _Rate:
    """Return the average for one of the next `rest` units, from counts and their amounts."""
    units = max(1, sum(count for count, _ in samples))
    if not (mean := sum(amount for _, amount in samples) / units):
        return _Rate(0, 0, 0)
    gaps = [amount - mean * count for count, amount in samples]
    calls = len(samples)
    # The rest is a sample too, and a short one may be far from the average.
    scale = math.sqrt(1 + units / rest)
    if calls == 1:
        return _Rate(mean, mean / 4, mean * 10)
    error = math.sqrt(sum(gap**2 for gap in gaps) * calls / (calls - 1)) / units * scale
    # Close to Student's t, which matters where there are few calls.
    spread = min(_Z * (1 + 2 / (calls - 1)) * error / mean, 3)
    ordinary = _ORDINARY_UNSEEN if error > 1e-9 * mean else _UNSEEN_IF_ALL_EQUAL
    unseen = max(_DEAREST_UNSEEN * max(gaps), ordinary * mean) / units * scale
    return _Rate(mean, mean / math.exp(spread), mean * math.exp(spread) + unseen)


def _share(count: int, units: int, rest: int) -> _Rate:
    """Return the share of the next `rest` units that fail, by Wilson's interval."""
    share = min(1, count / units)
    size = 1 / (1 / units + 1 / rest)
    middle = share + _Z**2 / (2 * size)
    half = _Z * math.sqrt(share * (1 - share) / size + _Z**2 / (4 * size**2))
    low, high = ((middle + side * half) / (1 + _Z**2 / size) for side in (-1, 1))
    # Failures are whole.
    return _Rate(
        share, math.floor(max(0, low) * rest) / rest, min(1, math.ceil(high * rest) / rest)
    )


def _note(reused: int, filled: float) -> str:
    if reused:
        return f"Of the pilot's units, {reused:,} were reused. The forecast expects no more."
    if filled < 1:
        return "The pilot did not fill a batch. Full ones may take far less for each unit."
    return ""


def _warning(left: float | None, expected: float, high: float) -> str:
    if left is None or high <= left:
        return ""
    how = "is above" if expected > left else "may go above"
    return (
        f"The forecast {how} the job's budget, of which ${max(0, left):,.2f} is left. The job "
        "pauses again when that is spent, unless it is resumed with a larger budget."
    )
