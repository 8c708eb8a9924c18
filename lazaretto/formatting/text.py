"""Values as text for people. Whatever came from a job stays text."""

import json
import unicodedata
from datetime import datetime
from typing import Any

from pydantic import BaseModel

_OBEYED = ("Cc", "Cf", "Cs", "Zl", "Zp")


def plain(text: str, *, lines: bool = False) -> str:
    """`text` with every character that a terminal or a browser would obey written out."""
    if text.isprintable():
        return text
    kept = "\n" if lines else ""
    return "".join(
        c.encode("unicode_escape").decode()
        if unicodedata.category(c) in _OBEYED and c != kept
        else c
        for c in text
    )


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
