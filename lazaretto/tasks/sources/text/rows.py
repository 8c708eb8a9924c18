"""Lines into CSV rows, going on after one that is malformed."""

import csv
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from lazaretto.tasks.sources.text.scanner import LONGEST_LINE, Line

LONGEST_ROW = LONGEST_LINE


class Cells(NamedTuple):
    lines: list[Line]
    cells: list[str]
    fault: str | None = None

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip().strip("\x1a")]


def rows(source: Iterator[Line], delimiter: str, *, spaced: bool) -> Iterator[Cells]:
    """With `spaced`, a space after a delimiter is layout and not part of the cell."""
    # The module has one limit for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    taken: list[Line] = []
    again: deque[Line] = deque()

    def take() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            if taken[1:] and (size := size + len(line.text)) > LONGEST_ROW:
                raise csv.Error(f"no closing quote within the limit of {LONGEST_ROW // 2**20} MiB")
            yield line.text

    while True:
        taken = []
        try:
            cells = next(
                csv.reader(take(), delimiter=delimiter, strict=True, skipinitialspace=spaced)
            )
        except StopIteration:
            return
        except csv.Error as error:
            # An open quote has swallowed the rows after it. They get their turn.
            again.extendleft(reversed(taken[1:]))
            text = taken[0].text.rstrip("\r\n")
            yield Cells(taken[:1], [text], f"has a stray or unclosed quote ({error}).")
        else:
            yield Cells(taken, cells)
