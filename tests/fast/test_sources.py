"""Every source resumes at the item after its cursor."""

import itertools
import os
import subprocess
import sys
from typing import Annotated

import numpy as np
import pytest
from inline import Bench, as_job
from pydantic import PlainSerializer, PlainValidator

from lazaretto import UnitFailed, sources

NAMES = ["a.txt", "a/b.txt", "a/c/d.txt", "a/c/e.md", "a b.txt", "é%20.txt", "z/.hidden.txt"]


@pytest.fixture
def tree(tmp_path):
    for name in [*NAMES, os.fsdecode(b"odd\xff.txt")]:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).touch()
    (tmp_path / "folder.txt").mkdir()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    return tmp_path


@pytest.mark.parametrize("pattern", ["**/*", "*.txt", "**/*.txt", "a/*.txt", "**/c/*", "a/**/*.md"])
def test_files_are_those_of_a_sorted_glob_from_any_cursor(tree, pattern):
    entries = list(sources.files(tree, pattern).read(None))
    assert [each.item for each in entries] == sorted(p for p in tree.glob(pattern) if p.is_file())
    for done, entry in enumerate(entries, 1):
        assert list(sources.files(tree, pattern).read(entry.cursor)) == entries[done:]


def test_a_file_name_that_is_not_text_is_still_a_unit(lz, tree):
    job = as_job(
        lz, lambda job: dict(job.map("m", os.path.getsize, sources.files(tree, "odd*")).items())
    )
    assert job() == {"odd\\udcff.txt": 0}


def test_a_missing_folder_is_a_failure_and_not_an_empty_stage(lz, tmp_path):
    with pytest.raises(UnitFailed, match=r"source of stage.*FileNotFoundError"):
        as_job(lz, lambda job: job.map("m", str, sources.files(tmp_path / "nope")))()


class Row:
    def __init__(self, name):
        self.name, self._connection = name, object()


def run_with_a_change(lz, before, after, **options):
    """Stumbles at the third unit, and meets `after` when it runs again."""
    inputs, started = iter([before, after]), []

    def unit(item):
        started.append(item)
        assert len(started) != 3

    as_job(lz, lambda job: job.map("m", unit, next(inputs), **options))()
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


def test_a_cursor_is_never_handed_to_another_source(lz, tree):
    with pytest.raises(UnitFailed, match=r"The source was files .* and is now"):
        run_with_a_change(lz, sources.files(tree), sources.files(tree / "a"))


def test_an_items_identity_is_the_same_in_every_process():
    code = (
        "from lazaretto.sources.identity import identity\n"
        "print(identity([set('abcdef'), dict.fromkeys(set('abcdef')), object(), len]))"
    )
    seeds = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert len({subprocess.check_output([sys.executable, "-c", code], env=e) for e in seeds}) == 1


PAGES = {None: (["a", "b"], 1), 1: ([], "x"), "x": (["c", "d", "e"], 0), 0: ([], None)}


def test_pages_resume_in_mid_page_and_go_through_empty_ones(lz):
    asked = []
    source = sources.pages(lambda token: asked.append(token) or PAGES[token])
    bench = Bench(lz, lambda job: dict(job.map("m", str, source).items()), restless=True)
    assert bench.result() == dict(zip("12345", "abcde", strict=True))
    assert asked.count(None) == 2, "once for each of its items, and not after that"


def test_a_page_that_changed_behind_the_cursor_is_noticed_unless_its_keys_are_the_same():
    def fetch(token):
        return [(name, next(fetches)) for name in "abc"], None

    fetches = itertools.count()
    with pytest.raises(sources.SourceChanged, match="page with the token None"):
        list(sources.pages(fetch).read(next(sources.pages(fetch).read(None)).cursor))
    keyed = sources.pages(fetch).keyed_by(lambda item: item[0])
    assert [entry.key for entry in keyed.read(next(keyed.read(None)).cursor)] == ["b", "c"]


def test_pages_that_never_end_are_refused(lz):
    source = sources.pages(lambda token: ([], "same"))
    assert "never end" in Bench(lz, lambda job: job.map("m", str, source)).parked().detail


class Countdown(sources.Source):
    def read(self, cursor):
        for number in range((cursor or 4) - 1, 0, -1):
            yield sources.Entry(str(number), number, number)


def test_a_source_of_ones_own(lz):
    assert Bench(lz, lambda job: job.map("m", int, Countdown()), restless=True).result() == [
        3,
        2,
        1,
    ]


def test_an_array_can_be_an_output_and_an_item(lz):
    array = Annotated[
        np.ndarray,
        PlainValidator(np.asarray),
        PlainSerializer(np.ndarray.tolist),
    ]

    def body(job):
        doubled = job.map("m", lambda row: row * 2, np.eye(2), returns=array)
        return float(np.stack(list(doubled)).sum())

    assert Bench(lz, body, restless=True).result() == 4
