"""Makes evidence that is safe to keep: bounded in size, with secrets masked.

A secret is recognised by the name that it goes under, or by its looks in a text.
"""

import dataclasses
import fnmatch
import glob
import inspect
import json
import math
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from functools import lru_cache, partial
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus
from uuid import UUID

from pydantic import BaseModel

MASK = "***"

# Names are matched as lower-case words with spaces between them.
_SECRET_NAME = re.compile(
    r"pass ?(?:word(?!less)|wd|phrase|code)|pwd|secret(?!ar|ion)|credential|authori[sz]ation"
    r"|(?<!per )(?<!first )token(?!s|i[sz]| ids?$)|(?:access|api|auth|bearer|refresh) ?tokens"
    r"|(?:api|access|auth|encryption|private|signing|apim subscription) ?key(?!word)"
    r"|cookie|signature|sess(?:ion)? ?id|card ?number|(?:db|smtp|user|admin) ?pass\b"
    r"|\b(?:pw|cvv|cvc|jwt)\b|\bauth$"
)
# A name that ends like this says something about a secret, and does not hold it.
_ABOUT = re.compile(
    r"(?:count|length|\blen|size|type|limit|budget|usage|used|cost|price|rate|total|index|offset"
    r"|expir\w+(?: in)?|\bat|date|time|ttl|\bage|name|policy|required|enabled|status|method"
    r"|version|algorithm|format|file|path)s?$"
)
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")

# What each of these matches after its first group is a secret, wherever it stands.
_BY_LOOKS = [
    (sign, re.compile(pattern))
    for sign, pattern in (
        ("-----", r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----).*?(?=-----END|\Z)"),
        # After a web server's name, digits and a slash are a port and a path.
        ("@", r"""(?<!\w)(https?://[^/\s:@]{0,200}:(?!\d+[/?#]))[^\s"']{1,400}(?=@)"""),
        ("@", r"""(?<!http)(?<!https)(://[^/\s:@\[]{0,200}:)[^\s"']{1,400}(?=@)"""),
        ("@", r"(://[^/\s:@]{1,200}@[^/\s:@]{1,200}:(?!\d+\b))[^/\s]{1,400}(?=@)"),
        ("@", r"(://)[^/\s:?#]{1,400}(?=@)"),
        ("=", r"""(?i)([?&](?:key|sig|pass|appid|code(?==[^&\s]{16}))=)[^&\s"'<>]+"""),
        ("AccountKey=", r"(AccountKey=)[\w+/=]+"),
        ("provided: ", r"(?i)(\b(?:key|token) provided: )\S+"),
        ("%3D", r"(?i)((?:token|password|secret|key)%3D)[\w.~-]+"),
        ("@", r"(\bjdbc:oracle:\w+:\w+/|\b\w{1,80}:(?=\S{1,400}@(?:tcp|unix)\())[^\s@]+"),
        ("-a", r"""(\bredis-cli\b.{0,200}?[ "']-a(?: |["'], ["']))[^\s"']+"""),
        ("/", r"(hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/)[\w/-]+"),
        (":", r"(/bot\d{6,}:)[\w-]{30,}"),
        ("-u", r"""((?<![\w-])(?:-u|--user)(?:[ =]|["'], ["'])["']?[^\s:"']+:)[^\s"']+"""),
        ("-p", r"""(\b(?:mysql\w*|sshpass|login)\b.{0,200}?[ "']-p(?: |["'], ["'])?)[^\s"']+"""),
        (" ", r"(?i)(\bbearer +)(?!token\b|auth|scheme|header|credential)[\w.~+/=-]{6,}"),
        # These are also plain words, so what follows must not be one.
        (
            " ",
            r"\b((?i:basic|token|api-?key|negotiate|ntlm) +)"
            r"(?=[a-z]*[A-Z\d]\w*?[A-Z\d])(?=\S*[a-z])[\w.~+/=-]{12,}",
        ),
        (
            "",
            r"\b()(?:(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]+"
            r"|(?:sk|xox[a-z]|xapp|gh[oprsu]|github_pat|glpat|whsec|shp(?:at|ss)|dop_v1)[-_]"
            r"(?![a-z]{1,12}-[a-z]{1,12}-[a-z-]+\b)[\w-]{16,}"
            r"|(?:rk_(?:live|test)|hf|npm|gsk|r8)_[A-Za-z0-9]{16,}|pypi-Ag[\w-]{16,}"
            r"|(?:ya29|hvs|SG)\.[\w.-]{20,})",
        ),
    )
]
_QUOTED_NAME = r"""\\?["'](?P<quoted>[\w .-]{1,80})\\?["']"""
# Each finds a name, and ends where its value begins.
_NAMED = re.compile(
    rf"""(?:{_QUOTED_NAME}\]?|(?<![\w.-])(?P<bare>[\w.-]{{1,80}}+))"""
    r"\s{0,3}(?:=>|[:=])(?!=)[ \t]{0,3}"
    r"""|(?<![\w-])(?P<flag>--?[\w-]{1,80}+)(?:["'], ?| (?!-))"""
    r"""|\(b?["'](?P<pair>[\w-]{1,80})["'], (?=b?["'][^\n]{0,2000}?["']\))"""
    r"|<(?P<tag>[\w:]{1,80})>(?=[^<]*</(?P=tag)>)"
)
_IN_QUOTES = r"""b?(?:\\"(?:(?!\\").)*(?:\\")?|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?)"""
_VALUE = re.compile(rf"{_IN_QUOTES}|\([^)\n]*\)|\[[^]\n]*\]|\{{[^}}\n]*\}}|[^\s,;&)}}\]]+")
# A header's value has spaces in it: a scheme and its credentials, or several cookies.
_HEADER = re.compile("authori[sz]ation|cookie", re.IGNORECASE)
_HEADER_VALUE = re.compile(rf"""{_IN_QUOTES}|(?:(?!\\[rn])(?:="[^"\n]*"|[^"'\r\n]))+""")
_TAG_VALUE = re.compile("[^<]+")
_NO_VALUE = re.compile(r"""[Tt]rue|[Ff]alse|null|None|(["'])\W?\1""")
_WORD_BEFORE = re.compile(r"[A-Za-z]+ $")


def _words(name: str) -> str:
    return _WORD_BREAK.sub(" ", name).strip().lower()


@lru_cache(64)
def secret_names(more: tuple[str, ...]) -> Callable[[str], bool]:
    """Return the test of whether a field's name is that of a secret, or has one of `more` in it."""
    spellings = "|".join(
        " ?".join(map(re.escape, _words(name).split())) for name in more if _words(name)
    )
    # "ssn" is in "customer_ssn" and "ssn2", and not in "classname".
    given = re.compile(rf"\b(?:{spellings})|(?:{spellings})s?(?![a-z])") if spellings else None

    @lru_cache(4096)
    def is_secret(name: str) -> bool:
        words = _words(name[:200])
        if given and given.search(words):
            return True
        return any(not _ABOUT.search(words[each.end() :]) for each in _SECRET_NAME.finditer(words))

    return is_secret


def without_secrets(text: str, is_secret: Callable[[str], bool]) -> str:
    """Return `text` with a mask in place of each secret that its looks or its name give away."""
    if text.isalnum() and len(text) < 20:
        return text
    for sign, pattern in _BY_LOOKS:
        if sign in text:
            text = pattern.sub(rf"\1{MASK}", text)
    kept: list[str] = []
    done = 0
    for found in _NAMED.finditer(text):
        if found.start() >= done and (value := _secret_after(found, is_secret)):
            kept += text[done : value.start()], MASK
            done = value.end()
    return "".join([*kept, text[done:]])


def _secret_after(found: re.Match[str], is_secret: Callable[[str], bool]) -> re.Match[str] | None:
    text = found.string
    name = found[found.lastgroup or 0]
    if not is_secret(name):
        # Only together are the two words of "API key: ..." the name of a secret.
        before = _WORD_BEFORE.search(text, max(0, found.start() - 20), found.start())
        if not (before and is_secret(before[0] + name) and not is_secret(before[0])):
            return None
    value = _TAG_VALUE if found["tag"] else _HEADER_VALUE if _HEADER.search(name) else _VALUE
    secret = value.match(text, found.end())
    return None if secret and _NO_VALUE.fullmatch(secret[0]) else secret


def names_next_item(items: Sequence[object], place: int) -> str:
    """Return the name that the item before gives to this one: a command's flag, or a pair's key."""
    before = items[place - 1] if place else None
    if isinstance(before, str) and (
        before[:2] == "--" or (type(items) is tuple and len(items) == 2)
    ):
        return before if re.fullmatch(r"[\w-]{1,80}", before) else ""
    return ""


# What masking and shortening leave behind, and the stand-ins for what is not JSON.
_SHORTENED = re.compile(r"\.\.\. \(\d+ (?:characters|items)\)")
_SIGNS = (re.compile(re.escape(MASK)), _SHORTENED)
_NOT_JSON = re.compile(r"^\.\.\.$|^b['\"].* \(\d+ bytes\)$|^(?:Decimal|UUID|datetime\.\w+)\(.*\)$")
_A_REPR = re.compile(r"^(?:<.*>|[\w.]+\(.*\))$", re.DOTALL)
_NODES = 200
_WIDTH = 40
_DEPTH = 6
_TEXT = 500
_ALL_TEXT = 4000
_BYTES_SHOWN = 100
# How many parts of a value are searched for secrets, and how many of recent calls are remembered.
_MOST_SEARCHED = 2000
_MOST_REMEMBERED = 64


class Arguments(NamedTuple):
    """Positional arguments with their parameters' names, by which they are masked."""

    names: Sequence[str]
    values: Sequence[Any]

    @classmethod
    def of(cls, fn: Callable[..., Any], values: Sequence[Any], *, after: int = 0) -> "Arguments":
        """Name `values` by the parameters of `fn`, leaving out the first `after` of those."""
        parameters: list[inspect.Parameter] = []
        with suppress(TypeError, ValueError):  # A builtin may have no signature.
            parameters = [*inspect.signature(fn).parameters.values()][after:]
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
        rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "")
        return cls([*names, *[rest] * len(values)][: len(values)], values)


class Unaligned:
    """The base of a malformed row. Its cells have no names, but some may be secrets.

    Attributes:
        columns: the names of the columns that the row should have had.
    """

    columns: Sequence[str] = ()


class RawLine(Unaligned, str):
    """The text of a row that cannot be cut into cells."""


class RawCells(Unaligned, list[str]):
    """The cells of a row that has too many or too few."""

    def names(self, is_secret: Callable[[str], bool]) -> list[str]:
        """Give a secret column's name to each cell that it may have moved to."""
        widths = len(self.columns), len([*filter(None, self.columns)])
        left, right = min(0, len(self) - widths[0]), max(0, len(self) - widths[1])
        names = [""] * len(self)
        for place, name in enumerate(self.columns):
            for cell in range(max(0, place + left), place + right + 1) if is_secret(name) else ():
                names[cell : cell + 1] = [name]
        return names[: len(self)]


def storable(text: str) -> str:
    """Return `text` without the lone surrogates of odd file names, which JSON cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


class Masker:
    """Masks secrets in texts and values.

    `redact` gives more field names to mask, or a function to pass all text through.
    """

    def __init__(self, redact: Callable[[str], str] | Sequence[str] = ()) -> None:
        self._custom = redact if callable(redact) else None
        self.is_secret = secret_names(() if callable(redact) else tuple(redact))
        # The secrets that are known by value: the job's, recent calls', and the last preview's.
        self._of_job: list[str] = []
        self._recent: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        self._seen: list[str] = []
        self._unseen: Callable[[], object] | None = None
        self._nodes = 0
        self._characters = 0
        # The texts in the last preview that are not what the value really holds there.
        self.stand_ins: set[str] = set()

    def text(self, text: str, limit: int = _TEXT) -> str:
        # Cut well past the limit first, so that a secret is not split before it is recognised.
        length = len(text)
        text = storable(text[: limit + 2000])
        if unseen := self._unseen:
            self._seen, self._unseen = self._secrets_in(unseen()), None
        if self._of_job or self._recent or self._seen:
            for secret in sorted({*self._of_job, *self._recent, *self._seen}, key=len)[::-1]:
                text = text.replace(secret, MASK)
        text = without_secrets(text, self.is_secret)
        if self._custom:
            try:
                text = storable(self._custom(text))
            except Exception as error:
                return f"(withheld: redact= raised {type(error).__name__})"
        return text if len(text) <= limit else f"{text[:limit]}... ({length} characters)"

    def learn_job(self, arguments: object) -> None:
        """From now on, mask the secrets among a job's arguments wherever a text repeats them."""
        self._of_job = self._secrets_in(arguments)

    def is_job_secret_in(self, data: Any) -> bool:
        """Return whether JSON data holds a secret that the job was given."""
        return bool(self._of_job) and any(
            secret in text for text in _texts(data) for secret in self._of_job
        )

    def learn_call(self, fn: Callable[..., Any], args: Sequence[Any] = ()) -> None:
        """Mask for a while the secrets among a call's arguments and among those bound to `fn`."""
        given: list[object] = [Arguments.of(fn, args)] if args else []
        if isinstance(fn, partial):
            given += Arguments.of(fn.func, fn.args), fn.keywords
        self._recent.extend({*self._secrets_in(given)}.difference([*self._recent]))

    def learn_when_needed(self, value: Callable[[], object]) -> None:
        """Mask a value's secrets as after its `preview`, but look for them only if text follows."""
        self._unseen = value

    def preview(self, value: object) -> Any:
        """JSON data that shows `value`. Its secrets are also masked in all text that follows."""
        self._seen, self._unseen = self._secrets_in(value), None
        self._nodes = _NODES
        self._characters = _ALL_TEXT
        self.stand_ins = set()
        try:
            return self._walk(value, _DEPTH)
        except Exception:
            return self._stand_in(f"<{type(value).__name__}>")

    def whole(self, data: Any) -> Any:
        """Return JSON data with its secrets masked, and nothing left out for its size."""
        if isinstance(data, str):
            return self.text(data, 2 * len(data) + _TEXT)
        if (parts := self._parts(data)) is None:
            return data
        masked = [MASK if self._hides(name, each) else self.whole(each) for name, each in parts]
        return dict(zip(data, masked, strict=True)) if isinstance(data, dict) else masked

    def _parts(self, value: object) -> Iterator[tuple[str, Any]] | None:
        """Return the members of a container, each with the name that it goes under, if any."""
        if isinstance(value, Arguments):
            return zip(value.names, value.values, strict=True)
        if isinstance(value, RawCells):
            return zip(value.names(self.is_secret), value, strict=True)
        if (fields := fields_of(value)) is not None:
            return ((str(name), each) for name, each in fields.items())
        if isinstance(value, list | tuple):
            return ((names_next_item(value, place), each) for place, each in enumerate(value))
        return (("", each) for each in value) if isinstance(value, set | frozenset) else None

    def _hides(self, name: str, value: object) -> bool:
        if isinstance(value, RawLine) and any(map(self.is_secret, value.columns)):
            return True
        return bool(name) and self.is_secret(name) and not isinstance(value, bool | None)

    def _secrets_in(self, value: object) -> list[str]:
        """Return them as they are, and as a repr, JSON or a URL would write them."""
        found: list[str] = []
        unseen = deque([("", value, False)])
        room = _MOST_SEARCHED
        with suppress(Exception):  # The job's own objects may raise anything.
            while unseen:
                name, each, is_inside = unseen.popleft()
                is_hidden = is_inside or self._hides(name, each)
                if isinstance(each, str | bytes | int | float | None):
                    text = "" if not is_hidden else _as_secret(each)
                    found += _spellings(text) if text else ()
                elif room > 0 and (parts := self._parts(each)):
                    most = min(room, 100) if isinstance(each, list) else room
                    members = [(*part, is_hidden) for part in islice(parts, most)]
                    room -= len(members)
                    unseen += members
        return found

    def _stand_in(self, text: str) -> str:
        self.stand_ins.add(text)
        return text

    def _walk(self, value: object, depth: int, name: str = "") -> Any:
        if self._hides(name, value):
            return MASK if isinstance(value, str) and value == MASK else self._stand_in(MASK)
        if isinstance(value, Arguments) and len(value.values) == 1:
            return self._walk(value.values[0], depth, value.names[0])
        self._nodes -= 1
        if value is None or type(value) is bool:
            return value
        if type(value) is int and abs(value) < 10**30:
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if isinstance(value, str | PurePath | Decimal | UUID):
            return self._spend(str(value))
        if isinstance(value, date | time):
            return self._spend(value.isoformat())
        if isinstance(value, bytes | bytearray):
            return self._stand_in(
                self._spend(f"{bytes(value[:_BYTES_SHOWN])!r} ({len(value)} bytes)")
            )
        if depth == 0 or self._nodes <= 0:
            return self._stand_in("...")
        if (parts := self._parts(value)) is None:
            return self._stand_in(self._spend(repr(value)))
        first = (part for part in islice(parts, _WIDTH) if self._nodes > 0)
        members: Any = value.values if isinstance(value, Arguments) else value
        if (fields := fields_of(members)) is not None and members is value:
            shown = {self._spend(n, 100): self._walk(each, depth - 1, n) for n, each in first}
            if len(shown) < len(fields):
                shown[self._stand_in("...")] = len(fields) - len(shown)
            return shown
        items = [self._walk(each, depth - 1, n) for n, each in first]
        if len(items) < len(members):
            items.append(self._stand_in(f"... ({len(members)} items)"))
        return items

    def _spend(self, text: str, limit: int = _TEXT) -> str:
        shown = self.text(text, max(20, min(limit, self._characters)))
        self._characters -= len(shown)
        return shown if shown == text else self._stand_in(shown)


def _spellings(text: str) -> set[str]:
    escaped = repr(text)[1:-1], json.dumps(text)[1:-1]
    return {text, *escaped, quote(text), quote(text, ""), quote_plus(text)}


def _as_secret(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    # A short one would mask every stray digit of a stack.
    return storable(text[:2000]) if len(text) >= 4 and not isinstance(value, bool | None) else ""


def could_be_masked(stored: str, text: str) -> bool:
    """Return whether `stored` is `text` as this release, or one with other rules, has masked it."""
    if stored in (text, Masker().text(text)):
        return True
    pattern = glob.escape(stored).replace(glob.escape(MASK), "*")
    return fnmatch.fnmatchcase(text, pattern.replace(f"... ({len(text)} characters)", "*"))


def pasted(stand_ins: Collection[str], data: Any) -> str | None:
    """Return what is wrong with JSON data that holds a preview's `stand_ins`, edited or not."""
    signs = [sign for sign in _SIGNS if any(map(sign.search, stand_ins))]
    for text in _texts(data):
        if text in stand_ins or any(sign.search(text) for sign in signs):
            short = text if len(text) <= 60 else f"{text[:20]} [...] {text[-30:]}"
            return (
                f"{short!r} is a masked or shortened preview, and not the real value. "
                "Give the real one, or patch only the fields that change."
            )
    return None


def pasted_from(preview: Any, data: Any) -> str | None:
    """Return what is wrong with JSON data that seems to be copied from a masked preview.

    The real value is out of reach here, so only its looks can tell.
    """
    looks = (*_SIGNS, _NOT_JSON)
    return pasted({t for t in _texts(preview) if any(each.search(t) for each in looks)}, data)


def is_shortened(preview: Any) -> bool:
    """Return whether a preview shows signs of something masked, left out, or given as a repr."""
    looks = (*_SIGNS, _NOT_JSON, _A_REPR)
    return any(each.search(text) for text in _texts(preview) for each in looks)


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for each in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from _texts(each)


def fields_of(value: object) -> Mapping[Any, object] | None:
    """Return the named parts of a mapping, model, dataclass or named tuple."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=False))
    return None
