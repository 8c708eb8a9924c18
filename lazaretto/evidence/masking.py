"""Evidence that is safe to keep: bounded in size, with secrets masked."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
# What masking and shortening leave behind, and the commonest stand-ins for what is not JSON.
_SHORTENED = re.compile(r"\.\.\. \(\d+ (?:characters|items)\)")
_SIGNS = (re.compile(re.escape(MASK)), _SHORTENED)
_BYTES = re.compile(r"^b['\"].* \((\d+) bytes\)$")
_NOT_JSON = re.compile(r"^\.\.\.$|^b['\"].* \(\d+ bytes\)$|^(?:Decimal|UUID|datetime\.\w+)\(.*\)$")
_NODES = 200
_WIDTH = 40
_DEPTH = 6
_TEXT = 500
_ALL_TEXT = 4000
_BYTES_SHOWN = 100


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
        self._nodes = 0
        self._characters = 0
        # The texts in the last preview that are not what the value really holds there.
        self.stand_ins: set[str] = set()

    def text(self, text: str, limit: int = _TEXT) -> str:
        # Cut well past the limit first, so that a secret is not split before it is recognised.
        length = len(text)
        text = storable(text[: limit + 2000])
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
        self._seen = set()
        self._nodes = _NODES
        self._characters = _ALL_TEXT
        self.stand_ins = set()
        try:
            return self._walk(value, _DEPTH)
        except Exception:
            return self._stand_in(f"<{type(value).__name__}>")

    def hide(self, name: str, value: object) -> object:
        """`value`, unless `name` is that of a secret."""
        is_secret = self._field.search(name) and not (value is None or isinstance(value, bool))
        return MASK if is_secret else value

    def _stand_in(self, text: str) -> str:
        self.stand_ins.add(text)
        return text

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
            return self._stand_in(
                self._spend(f"{bytes(value[:_BYTES_SHOWN])!r} ({len(value)} bytes)")
            )
        if depth == 0 or self._nodes <= 0:
            return self._stand_in("...")
        if (fields := fields_of(value)) is not None:
            shown = {
                self._spend(str(name), 100): self._member(str(name), each, depth)
                for name, each in islice(fields.items(), _WIDTH)
                if self._nodes > 0
            }
            if len(shown) < len(fields):
                shown[self._stand_in("...")] = len(fields) - len(shown)
            return shown
        if isinstance(value, list | tuple | set | frozenset):
            items = [self._walk(v, depth - 1) for v in islice(value, _WIDTH) if self._nodes > 0]
            if len(items) < len(value):
                items.append(self._stand_in(f"... ({len(value)} items)"))
            return items
        return self._stand_in(self._spend(repr(value)))

    def _member(self, name: str, value: object, depth: int) -> Any:
        if not self._field.search(name) or value is None or isinstance(value, bool):
            return self._walk(value, depth - 1)
        # A short one would mask every stray digit of a stack.
        with suppress(ValueError):
            if isinstance(value, str | int) and len(secret := str(value)) >= 4:
                self._seen.add(secret)
        return MASK if isinstance(value, str) and value == MASK else self._stand_in(MASK)

    def _spend(self, text: str, limit: int = _TEXT) -> str:
        shown = self.text(text, max(20, min(limit, self._characters)))
        self._characters -= len(shown)
        return shown if shown == text else self._stand_in(shown)


def pasted(stand_ins: Collection[str], data: Any) -> str | None:
    """What is wrong with JSON data that holds one of a preview's `stand_ins`, edited or not."""
    signs = [sign for sign in _SIGNS if any(map(sign.search, stand_ins))]
    for text in _texts(data):
        if text in stand_ins or any(sign.search(text) for sign in signs):
            short = text if len(text) <= 60 else f"{text[:20]} [...] {text[-30:]}"
            return (
                f"{short!r} is a masked or shortened preview, and not the real value. "
                "Give the real one, or patch only the fields that change, with --set FIELD=VALUE."
            )
    return None


def pasted_from(preview: Any, data: Any) -> str | None:
    """As `pasted`, where the real value is out of reach and only its looks can tell."""
    looks = (*_SIGNS, _NOT_JSON)
    return pasted({t for t in _texts(preview) if any(each.search(t) for each in looks)}, data)


def is_shortened(preview: Any) -> bool:
    """Whether a preview has the signs of something left out for its size."""
    return any(
        text == "..."
        or _SHORTENED.search(text)
        or ((found := _BYTES.match(text)) and int(found[1]) > _BYTES_SHOWN)
        for text in _texts(preview)
    )


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for each in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from _texts(each)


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
