"""Lines into CSV rows, going on after one that is malformed."""

import csv
import re
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from lazaretto.sources.text.scanner import LONGEST_LINE, Line

LONGEST_ROW = LONGEST_LINE
MOST_CELLS = 100_000
TOO_WIDE = f"has more cells than the limit of {MOST_CELLS:,}."
_DATA = re.compile(r"[-+$€£(]?\d[\d\s.,:/%)TZ+-]*|\S+@\S+")
# Files with a tab or a bar often have no quoting, and their text seldom holds one.
_MOSTLY_QUOTED = ",;"
_NO_QUOTING = "If quotes are ordinary characters in this file, give quoting=False."


class Cells(NamedTuple):
    """One CSV row: its lines, and its cells or what is wrong with it."""

    lines: list[Line]
    cells: list[str]
    fault: str | None = None

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip().strip("\x1a")]


class _TooWide(Exception):
    """A line has more than `MOST_CELLS` cells."""


def header_key(name: str) -> str:
    return " ".join(name.replace("\u200b", "").split()).lower()


def rows(
    source: Iterator[Line],
    delimiter: str,
    *,
    spaced: bool,
    quoting: bool | None = True,
    widths: Container[int] = (),
) -> Iterator[Cells]:
    """With `spaced`, a space after a delimiter is layout and not part of the cell.

    With `quoting=None` quotes quote, but not across lines that look like rows of these `widths`.
    """
    taken: list[Line] = []
    again: deque[Line] = deque()

    def take() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            if taken[1:] and (size := size + len(line.text)) > LONGEST_ROW:
                raise csv.Error(f"no closing quote within the limit of {LONGEST_ROW // 2**20} MiB")
            # A row goes on in another line only inside quotes.
            if len(line.text) > MOST_CELLS and is_too_wide(
                '"' * (len(taken) > 1) + line.text, delimiter, quoting
            ):
                raise _TooWide
            yield line.text

    while True:
        taken = []
        try:
            cells = next(_reader(take(), delimiter, spaced, quoting))
        except StopIteration:
            return
        except _TooWide:
            yield Cells(taken, [taken[0].text[:400]], TOO_WIDE)
            continue
        except csv.Error as error:
            fault = f"has a stray or unclosed quote ({error}). {_NO_QUOTING}"
        else:
            texts = [line.text for line in taken]
            if quoting is not None or not _look_like_rows(texts, cells, delimiter, spaced, widths):
                yield Cells(taken, cells)
                continue
            fault = (
                f"has a quote that is closed only on line {taken[-1].end.line}, which looks like "
                f"a row of its own. {_NO_QUOTING} If these lines are one row, give quoting=True."
            )
            if delimiter in _MOSTLY_QUOTED:  # then the later lines are as much in doubt
                yield Cells(taken, ["".join(texts).rstrip("\r\n")], fault)
                continue
        # An open quote has swallowed the rows after it. They get their turn.
        again.extendleft(reversed(taken[1:]))
        yield Cells(taken[:1], [taken[0].text.rstrip("\r\n")], fault)


def sound_rows(
    texts: list[str], delimiter: str, *, spaced: bool, quoting: bool | None, widths: Container[int]
) -> tuple[list[list[str]], list[int]]:
    """Return what `rows` gives up to its first fault, and how many lines each row ends after."""
    reader = _reader(texts, delimiter, spaced, quoting)
    found: list[list[str]] = []
    ends: list[int] = []
    end = 0
    with suppress(csv.Error):
        for cells in reader:
            start, end = end, reader.line_num
            is_in_doubt = end > start + 1 and quoting is None
            if is_in_doubt and _look_like_rows(texts[start:end], cells, delimiter, spaced, widths):
                break
            found.append(cells)
            ends.append(end)
    return found, ends


def _reader(texts: Iterable[str], delimiter: str, spaced: bool, quoting: bool | None) -> Any:
    mode: Any = csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL
    # The module has one limit for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    return csv.reader(
        texts, delimiter=delimiter, strict=True, skipinitialspace=spaced, quoting=mode
    )


def is_too_wide(text: str, delimiter: str, quoting: bool | None) -> bool:
    """It stops counting at the limit, so that the refusal takes no longer than a row within it."""
    mark = re.escape(delimiter)
    quoted = "" if quoting is False else '(?: *"(?:[^"]++|"")*+)?+'
    return re.match(rf"(?:{quoted}[^{mark}]*+{mark}){{{MOST_CELLS}}}+", text) is not None


def _look_like_rows(
    texts: list[str], cells: list[str], delimiter: str, spaced: bool, widths: Container[int]
) -> bool:
    """Whether the lines of one quoted row would as well be rows of a file with no quoting."""
    if len(texts) == 1:
        return False
    first, last = (text.rstrip("\r\n").split(delimiter) for text in (texts[0], texts[-1]))
    if len(first) not in widths or len(last) not in widths:
        return False
    if len(cells) not in widths:
        return True
    if len(cells) != len(last):  # the quote closes in another column than it opens in
        return False
    if delimiter not in _MOSTLY_QUOTED:
        return True

    def is_prose(parts: list[str]) -> bool:
        return not spaced and any(part.startswith(" ") for part in parts[1:])

    if len(first) == 1:
        return False
    between = (text.rstrip("\r\n").split(delimiter) for text in texts[1:-1])
    if texts[2:] and all(len(each) in widths and not is_prose(each) for each in between):
        return True
    # An address or a sentence over two lines may well have a comma in each. But it has a space
    # after that, or its lines do not have their numbers in the same columns.
    pairs = ((a, b) for a, b in zip(first, last, strict=False) if a and b and a[0] != '"')
    numbers = {(looks_like_data(a), looks_like_data(b)) for a, b in pairs} - {(False, False)}
    return numbers == {(True, True)} and not is_prose(last)


def looks_like_data(cell: str) -> bool:
    """A number, a date or an e-mail address, and so no name of a column."""
    return _DATA.fullmatch(cell.strip()) is not None
