"""A source that is the user's own."""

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
