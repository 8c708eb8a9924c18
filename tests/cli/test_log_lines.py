"""A log in words names the units that its checkpoints hold, and no others."""

import random
import re
import threading

import pytest
from inline import mapping, poisoned

from lazaretto.formatting.records import UnitRanges, lines


def numbers_in(text):
    ranges = re.findall(r"(\d+)(?: to (\d+))?", text)
    return {n for first, last in ranges for n in range(int(first), int(last or first) + 1)}


@pytest.mark.parametrize("seed", range(50))
def test_ranges_hold_what_a_set_would(seed):
    dice, ranges, plain = random.Random(seed), UnitRanges(), set()
    for _ in range(dice.randint(1, 12)):
        first = dice.randint(1, 40)
        last = first + dice.choice([0, 0, 1, 6])
        ranges.add(first, last)
        plain |= {*range(first, last + 1)}
    assert len(ranges) == len(plain)
    if " of " in str(ranges):
        assert str(ranges) == f"some of units {min(plain)} to {max(plain)}"
    else:
        assert numbers_in(str(ranges)) == plain


@pytest.mark.parametrize("bad", [(), (1,), (9, 10, 24), (40,)])
@pytest.mark.parametrize("options", [{}, {"batch_size": 3}])
def test_a_skimmed_log_reads_like_the_whole_one(lz, options, bad):
    def unit(n):
        return poisoned() if n in bad else n

    bench = mapping(lz, unit, range(1, 41), on_poison="skip", **options)
    bench.result()
    whole, skimmed = bench.records(), [*bench.jobs.log("job", skim=True)]
    assert bad or len(skimmed) < len(whole)
    assert [*lines(skimmed, fold=True)] == [*lines(whole, fold=True)]


@pytest.mark.parametrize(("fold", "skim"), [(False, False), (True, False), (True, True)])
def test_a_unit_that_ends_after_the_others_is_shown_after_its_failure(lz, fold, skim):
    last_has_run, failed = threading.Event(), []

    def unit(n):
        if n == 8:
            last_has_run.set()
        if n == 3 and not failed:
            failed.append(last_has_run.wait(30))
            raise ValueError("not yet")

    bench = mapping(lz, unit, range(1, 9), concurrency=3)
    bench.result()
    named = [set()]
    for line in lines(bench.jobs.log("job", skim=skim), fold=fold):
        if line.kind == "failure":
            named.append(set())
        elif found := line.kind == "checkpoint" and re.search(r"units? [\d, to]+", line.text):
            named[-1] |= numbers_in(found[0])
    before, after = named
    assert (3 in before, 3 in after, before | after) == (False, True, {*range(1, 9)})
