"""The numbers of many units, in a few words."""

from bisect import bisect_left, bisect_right
from operator import itemgetter

_MOST_NAMED = 4


class UnitRanges:
    """Unit numbers that may come in any order, and with gaps between them."""

    def __init__(self) -> None:
        # The first and last of each range, in order. No two touch.
        self._ranges: list[tuple[int, int]] = []

    def add(self, first: int, last: int) -> None:
        start = bisect_left(self._ranges, first - 1, key=itemgetter(1))
        end = bisect_right(self._ranges, last + 1, key=itemgetter(0))
        if touched := self._ranges[start:end]:
            first = min(first, touched[0][0])
            last = max(last, touched[-1][1])
        self._ranges[start:end] = [(first, last)]

    def __len__(self) -> int:
        return sum(last - first + 1 for first, last in self._ranges)

    def __str__(self) -> str:
        ranges = self._ranges
        if len(ranges) > _MOST_NAMED:
            return f"some of units {ranges[0][0]} to {ranges[-1][1]}"
        named = (f"{first} to {last}" if last > first else str(first) for first, last in ranges)
        return f"{'units' if len(self) > 1 else 'unit'} {', '.join(named)}"
