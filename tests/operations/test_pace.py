"""The rate of a stage, against curves whose true rate is known."""

from datetime import UTC, datetime, timedelta
from itertools import accumulate, takewhile

import pytest

from lazaretto.operations.reports.pace import Point, recent_rate

START = datetime(2027, 1, 1, tzinfo=UTC)


def rate_at(second, gaps):
    """One unit is saved after each of `gaps`."""
    times = takewhile(lambda at: at <= second, accumulate(gaps))
    points = [Point(START + timedelta(seconds=at), done) for done, at in enumerate(times)]
    return recent_rate(range(len(points)), points.__getitem__, START + timedelta(seconds=second))


@pytest.mark.parametrize("before", [0.01, 0.5, 4, 30])
@pytest.mark.parametrize("after", [0.01, 0.5, 4, 7.5])
def test_the_rate_follows_a_change_within_ten_seconds(before, after):
    gaps = [before] * round(120 / before) + [after] * round(60 / after)
    assert rate_at(119.999, gaps) == pytest.approx(1 / before, rel=0.01)
    for second in (130, 133, 150):
        assert rate_at(second, gaps) == pytest.approx(1 / after, rel=0.01)


def test_a_stage_that_stands_still_loses_its_rate_within_ten_seconds():
    assert rate_at(70, [0.01] * 6000) == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize("gaps", [[29.91] + [0.01] * 9, [20, 40], [2.91] + [0.01] * 9])
def test_bursts_and_uneven_slow_units_have_a_steady_rate(gaps):
    for second in range(300, 360):
        assert rate_at(second, gaps * 200) == pytest.approx(len(gaps) / sum(gaps), rel=0.01)
