"""`sources.pages` resumes in the middle of a page."""

import itertools

import pytest
from inline import Bench

from lazaretto import sources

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
