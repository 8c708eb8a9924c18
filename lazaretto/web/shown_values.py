"""Outputs and results as the text that a page shows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lazaretto.formatting.text import as_text, plain
from lazaretto.model.tagged import untagged
from lazaretto.storage.backends.base import overlapped
from lazaretto.storage.log.seeking import Located

# In characters: what a row shows at first, what it opens to, and what a browser can still lay out.
_AT_A_GLANCE = 240
_IN_A_ROW = 20_000
_ON_A_PAGE = 2_000_000
# An output of more bytes is not read for a page of rows.
_LARGEST_READ = 2**20


class Shown(NamedTuple):
    """A value's text, of which the last `left_out` characters are missing."""

    text: str
    left_out: int


class ShownRow(NamedTuple):
    """One unit in the table of outputs."""

    unit: int
    key: str
    # None for an output that is too large to read, whose bytes are `size`.
    glance: Shown | None
    # For one that is longer than a glance.
    opened: Shown | None
    size: int


def shown(value: Any, limit: int = _ON_A_PAGE, *, indent: int | None = 2) -> Shown:
    """Text is shown as it is, with its line breaks, and all else as JSON."""
    text = value if isinstance(value, str) and value.strip() else as_text(value, indent)
    return Shown(plain(text[:limit], lines=True), max(0, len(text) - limit))


def shown_rows(units: Sequence[Located]) -> list[ShownRow]:
    # The others are in hand, or share an object that is fetched once if they are read in turn.
    apart = [place for place, unit in enumerate(units) if unit.size]
    rows = overlapped(units[0].log.reader.store, _row, [units[n] for n in apart]) if apart else ()
    fetched = dict(zip(apart, rows, strict=True))
    return [fetched.get(place) or _row(unit) for place, unit in enumerate(units)]


def _row(unit: Located) -> ShownRow:
    if unit.size > _LARGEST_READ:
        return ShownRow(unit.unit, unit.key, None, None, unit.size)
    value = untagged(unit.read())
    glance = shown(value, _AT_A_GLANCE, indent=None)
    opened = shown(value, _IN_A_ROW) if glance.left_out else None
    return ShownRow(unit.unit, unit.key, glance, opened, unit.size)
