"""Values as text for people. Whatever came from a job stays text."""

import json
import re
import unicodedata
from datetime import datetime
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
        return json.dumps(value, default=_jsonable, allow_nan=False, **style)
    except ValueError:
        lenient = json.dumps(value, default=_jsonable)
        strict = json.loads(lenient, parse_constant=lambda word: None if word == "NaN" else word)
        return json.dumps(strict, **style)


def as_text(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, default=_jsonable, indent=indent)


def _jsonable(value: Any) -> Any:
    return dict(value) if isinstance(value, BaseModel) else value.isoformat()


def when(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}" if moment else ""


def duration(seconds: float) -> str:
    """In the two largest units that it has, such as "3 min 20 s"."""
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


def size(count: int) -> str:
    if count < 2**20:
        return f"{count / 2**10:.0f} KiB" if count >= 2**10 else f"{count} bytes"
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
