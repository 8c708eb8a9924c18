"""A plain iterable resumes after its cursor, and a change behind that is noticed."""

import itertools
import os
import subprocess
import sys

import pytest
from inline import Bench, as_job

from lazaretto import UnitFailed, sources


def test_an_iterator_that_two_stages_share_resumes_rightly(lz):
    def body(job):
        rows = iter(range(6))
        job.map("first", int, itertools.islice(rows, 3))
        return job.map("rest", int, rows)

    assert Bench(lz, body, restless=True).result() == [3, 4, 5]


class Row:
    def __init__(self, name):
        self.name, self._connection = name, object()


def run_with_a_change(lz, before, after, **options):
    """Stumbles at the third unit, and meets `after` when it starts afresh for its last attempt."""
    inputs, started = iter([before, after]), []

    def unit(item):
        started.append(item)
        assert len(started) != 3

    as_job(lz, lambda job: job.map("m", unit, next(inputs), **options), max_attempts=2)()
    return started


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([1, 2, 3], [0, 1, 2, 3]),
        ([1, 2, 3], [2, 1, 3]),
        ([1, 2, 3], [1]),
        ([1, 2, 3], ["1", 2, 3]),
        ([{"a": [1]}, 2, 3], [{"a": [2]}, 2, 3]),
        ([Row("a"), 2, 3], [Row("b"), 2, 3]),
        (iter([1, 2, 3]), iter([3])),
    ],
)
def test_an_iterable_that_changed_behind_the_cursor_is_never_passed_over(lz, before, after):
    with pytest.raises(UnitFailed, match=r"source of stage.*2 items were finished"):
        run_with_a_change(lz, before, after)


def test_changes_that_leave_the_finished_items_alone_are_no_change(lz):
    before = [Row("a"), {"x": 1, "y": 2}, 3]
    assert run_with_a_change(lz, before, [Row("a"), {"y": 2, "x": 1}, 4, 5])[3:] == [4, 5]


def test_with_a_key_only_the_keys_have_to_match(lz):
    before, after = ([(n, when) for n in range(3)] for when in ("then", "now"))
    assert run_with_a_change(lz, before, after, key=lambda row: row[0])[3:] == [(2, "now")]


def test_a_cursor_is_never_handed_to_another_source(lz, tmp_path):
    (tmp_path / "a").mkdir()
    for name in "wxyz":
        (tmp_path / "a" / name).touch()
    with pytest.raises(UnitFailed, match=r"The source was files .* and is now"):
        run_with_a_change(lz, sources.files(tmp_path), sources.files(tmp_path / "a"))


def test_an_items_identity_is_the_same_in_every_process():
    code = (
        "from lazaretto.values.digest import identity\n"
        "print(identity([set('abcdef'), dict.fromkeys(set('abcdef')), object(), len]))"
    )
    seeds = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert len({subprocess.check_output([sys.executable, "-c", code], env=e) for e in seeds}) == 1
