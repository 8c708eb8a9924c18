"""`sources.files` gives what a sorted glob gives, from any cursor."""

import os

import pytest
from inline import as_job, entries

from lazaretto import UnitFailed, sources


@pytest.mark.parametrize("pattern", ["*", "**/*"])
def test_a_link_that_leads_nowhere_costs_no_other_file(tmp_path, pattern):
    for name in "az":
        (tmp_path / name).write_text(name)
    for name, target in {"latest": "latest", "p": "q", "q": "p", "lost": "gone"}.items():
        (tmp_path / name).symlink_to(target)
    assert [each.item.name for each in entries(sources.files(tmp_path, pattern))] == ["a", "z"]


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
