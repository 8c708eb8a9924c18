"""No option is ignored in silence."""

import warnings

import pytest
from inline import Bench

from lazaretto import Cost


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
