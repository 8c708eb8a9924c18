"""A source that is the user's own."""

import uuid

import pytest
from inline import Bench

from lazaretto import sources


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


@pytest.mark.parametrize("options", [{}, {"key": str}])
def test_a_source_decides_which_references_it_resumes_from(lz, options):
    class Renamed(Countdown):
        reference = property(lambda self: f"countdown {uuid.uuid4()}")

        def resumes(self, reference):
            return reference.startswith("countdown")

    bench = Bench(lz, lambda job: job.map("m", int, Renamed(), **options), restless=True)
    assert bench.result() == [3, 2, 1]
