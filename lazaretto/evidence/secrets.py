"""Recognising a secret: by the name that it goes under, or by its looks in a text."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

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
