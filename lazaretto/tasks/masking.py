"""Evidence that is safe to keep: bounded in size, with secrets masked."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel

MASK = "***"

_SECRET_WORDS = (
    r"pass(?:word|wd|phrase)|pwd|secret|token(?!s|iz)|(?:api|access|private|signing)[_-]?key"
    r"|credential|authorization|cookie|signature|session[_-]?id|card[_-]?number"
)
_URL_USER = re.compile(r"(?<=://)([^/\s:@]{0,200}:)?[^/\s]{1,400}@")
_BEARER = re.compile(r"\b(Bearer|Basic) [\w.~+/=-]{8,}")
_KNOWN_TOKENS = re.compile(
    r"\b(?:(?:AKIA|ASIA)[A-Z0-9]{16}|(?:sk|xox[abp]|gh[opsu])[-_][\w-]{16,}|eyJ[\w-]{8,}\.[\w.-]+)"
)
_VALUE = r"""(\\?["']?\s{0,3}[:=]\s{0,3})(?!=)("[^"\n]*"|'[^'\n]*'|[^\s,;&)}\]]+)"""
_NODES, _WIDTH, _DEPTH, _TEXT, _ALL_TEXT = 200, 40, 6, 500, 4000


def storable(text: str) -> str:
    """`text` without the lone surrogates that odd file names bring, which JSON cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


class Masker:
    """`redact` gives more field names to mask, or a function to pass all text through."""

    def __init__(self, redact: Callable[[str], str] | Sequence[str] = ()) -> None:
        self._custom = redact if callable(redact) else None
        names = [] if callable(redact) else [re.escape(name) for name in redact]
        words = "|".join([_SECRET_WORDS, *names])
        self._field = re.compile(words, re.IGNORECASE)
        self._pair = re.compile(rf"((?:{words})[\w-]{{0,40}}){_VALUE}", re.IGNORECASE)
        self._seen: set[str] = set()
        self._nodes = self._characters = 0

    def text(self, text: str, limit: int = _TEXT) -> str:
        # Cut well past the limit first, so that a secret is not split before it is recognised.
        length, text = len(text), storable(text[: limit + 2000])
        for secret in sorted(self._seen, key=len, reverse=True):
            text = text.replace(secret, MASK)
        text = _URL_USER.sub(lambda found: f"{found[1] or ''}{MASK}@", text)
        text = _BEARER.sub(rf"\1 {MASK}", _KNOWN_TOKENS.sub(MASK, text))
        text = self._pair.sub(rf"\1\2{MASK}", text)
        if self._custom:
            try:
                text = storable(self._custom(text))
            except Exception as error:
                return f"(withheld: redact= raised {type(error).__name__})"
        return text if len(text) <= limit else f"{text[:limit]}... ({length} characters)"

    def preview(self, value: object) -> Any:
        """JSON data that shows `value`. Its secrets are also masked in all text that follows."""
        self._seen, self._nodes, self._characters = set(), _NODES, _ALL_TEXT
        try:
            return self._walk(value, _DEPTH)
        except Exception:
            return f"<{type(value).__name__}>"

    def _walk(self, value: object, depth: int) -> Any:
        self._nodes -= 1
        if value is None or type(value) is bool:
            return value
        if type(value) is int and abs(value) < 10**30:
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if isinstance(value, str | PurePath):
            return self._spend(str(value))
        if isinstance(value, bytes | bytearray):
            return self._spend(f"{bytes(value[:100])!r} ({len(value)} bytes)")
        if depth == 0 or self._nodes <= 0:
            return "..."
        if (fields := fields_of(value)) is not None:
            shown = {
                self._spend(str(name), 100): self._member(str(name), each, depth)
                for name, each in islice(fields.items(), _WIDTH)
                if self._nodes > 0
            }
            return shown | ({"...": len(fields) - len(shown)} if len(shown) < len(fields) else {})
        if isinstance(value, list | tuple | set | frozenset):
            items = [self._walk(v, depth - 1) for v in islice(value, _WIDTH) if self._nodes > 0]
            return items + ([f"... ({len(value)} items)"] if len(items) < len(value) else [])
        return self._spend(repr(value))

    def _member(self, name: str, value: object, depth: int) -> Any:
        if not self._field.search(name) or value is None or isinstance(value, bool):
            return self._walk(value, depth - 1)
        # A short one would mask every stray digit of a stack.
        with suppress(ValueError):
            if isinstance(value, str | int) and len(secret := str(value)) >= 4:
                self._seen.add(secret)
        return MASK

    def _spend(self, text: str, limit: int = _TEXT) -> str:
        text = self.text(text, max(20, min(limit, self._characters)))
        self._characters -= len(text)
        return text


def fields_of(value: object) -> Mapping[Any, object] | None:
    """The named parts of a mapping, model, dataclass or named tuple."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=False))
    return None
