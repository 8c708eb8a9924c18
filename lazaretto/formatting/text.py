"""Writes values as text for a terminal, a page or a spreadsheet.

Whatever came from a job stays text: a terminal obeys none of it, and no CSV cell is a formula.
"""

import csv
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import chain
from typing import Any

from pydantic import BaseModel

# The categories of controls, invisible formatting, halves of surrogate pairs and line separators.
_OBEYED = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"
# Each acts as one letter of its direction would. An override, by contrast, turns other text round.
_DIRECTION_MARKS = "\u200e\u200f\u061c"
# Unicode counts these Arabic and Syriac signs as formatting, but they are drawn.
_VISIBLE_SIGNS = "\u0600\u0601\u0602\u0603\u0604\u0605\u06dd\u070f\u0890\u0891\u08e2"
# The flag of a region, such as Scotland's: a black flag, and the region's code in invisible tags.
_FLAG = "\U0001f3f4[\U000e0030-\U000e0039\U000e0061-\U000e007a]{3,6}\U000e007f"
_FLAG_OR_NOT_ASCII = re.compile(f"{_FLAG}|[^ -~]")


def plain(text: str, *, lines: bool = False) -> str:
    """Return `text` with each character that a terminal or a browser would obey as an escape.

    Invisible characters that belong to the spelling of a word or an emoji are kept, such as the
    non-joiner in Persian. With `lines`, line breaks are kept too.
    """
    if text.isprintable():
        return text
    kept = _VISIBLE_SIGNS + ("\n" if lines else "")
    if any(unicodedata.bidirectional(c) in ("R", "AL") and c.isalpha() for c in set(text)):
        kept += _DIRECTION_MARKS

    def shown(match: re.Match[str]) -> str:
        found = match[0]
        if len(found) > 1 or found in kept or unicodedata.category(found) not in _OBEYED:
            return found
        if found in _JOINERS and _has_something_to_join(text, match.start()):
            return found
        return found.encode("unicode_escape").decode()

    return _FLAG_OR_NOT_ASCII.sub(shown, text)


def _has_something_to_join(text: str, index: int) -> bool:
    """Return whether the joiner at `index` is beside a visible character that is not ASCII.

    Within ASCII a joiner changes nothing, and would only make two different names look alike.
    """
    neighbours = text[max(0, index - 1) : index + 2]
    return any(not c.isascii() and unicodedata.category(c) not in _OBEYED for c in neighbours)


def as_json(value: Any, **style: Any) -> str:
    """Return strict JSON, which has no word for NaN or infinity: one is null, the other text."""
    try:
        return _strict_encoder(**style).encode(value)
    except ValueError:
        lenient = json.dumps(value, default=_jsonable)
        strict = json.loads(lenient, parse_constant=lambda word: None if word == "NaN" else word)
        return json.dumps(strict, **style)


@cache
def _strict_encoder(**style: Any) -> json.JSONEncoder:
    return json.JSONEncoder(default=_jsonable, allow_nan=False, **style)


def as_text(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, default=_jsonable, indent=indent)


def _jsonable(value: Any) -> Any:
    return dict(value) if isinstance(value, BaseModel) else value.isoformat()


def when(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}" if moment else ""


def duration(seconds: float) -> str:
    """Return a duration in the two largest units that it has, such as "3 min 20 s"."""
    if seconds < 1:
        return (
            f"{float(f'{seconds * 1000:.2g}'):g} ms" if 0 < seconds < 0.995 else f"{seconds:.0f} s"
        )
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    parts: list[str] = []
    rest = round(seconds)
    for name, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        count, rest = divmod(rest, length)
        if count or parts:
            parts.append(f"{count} {name}" if count else "")
    return " ".join(parts[:2]).strip()


def counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def size(count: int) -> str:
    if count < 2**20:
        return f"{count / 2**10:.0f} KiB" if count >= 2**10 else f"{count} bytes"
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def in_words(value: Any) -> str:
    """Return JSON data in words, on one line unless a text in it has several."""
    if isinstance(value, dict) and value:
        return "; ".join(f"{name}: {_nested(each)}" for name, each in value.items())
    if isinstance(value, list) and value:
        return ", ".join(map(_nested, value))
    if isinstance(value, bool):
        return "Yes" if value else "No"
    return "(empty)" if value in ("", [], {}) else str(value)


def _nested(value: Any) -> str:
    return f"({in_words(value)})" if value and isinstance(value, dict | list) else in_words(value)


# A spreadsheet would run such text, and quoting does not stop that. A number is no formula. Text
# that has a guard of its own gets a second, so that taking one off always gives the text back.
_FORMULA = re.compile(r"'*+(?!-[\d.,]*\d(?:[eE][-+]?\d+)?\Z)(?:\s*[-=+@]|[\t\r])")


class _Echo:
    """A file that makes `writerow` return its line."""

    def write(self, line: str) -> str:
        return line


def csv_lines(
    columns: Sequence[str], rows: Iterable[dict[str, Any]], *, terminal: bool = False
) -> Iterator[str]:
    """Yield the headings, and then each row.

    For a `terminal`, what that would obey is written out.
    """
    if not terminal:
        # Without a byte order mark, Excel reads UTF-8 as the machine's old code page.
        yield "\ufeff"
    yield from csv_rows(chain([columns], (map(row.get, columns) for row in rows)), ",", terminal)


def csv_rows(
    rows: Iterable[Iterable[Any]], delimiter: str, terminal: bool = False
) -> Iterator[str]:
    writer = csv.writer(_Echo(), delimiter=delimiter)
    return (writer.writerow([_cell(value, terminal) for value in row]) for row in rows)


def _cell(value: Any, terminal: bool) -> str:
    if isinstance(value, str):
        text = plain(value, lines=True) if terminal else value
        if text[:1].isalnum():
            return text
    elif type(value) is int:
        return str(value)
    elif isinstance(value, float):
        text = repr(value) if math.isfinite(value) else json.dumps(value)
    else:
        return "" if value is None else as_json(value, ensure_ascii=terminal)
    return f"'{text}" if _FORMULA.match(text) else text


def without_guard(cell: str) -> str:
    """Return the text that a cell of such a file was written from."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell, 1) else cell
