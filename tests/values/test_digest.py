"""Digests of data and of functions."""

import os
import re
import subprocess
import sys
import textwrap
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from pydantic import BaseModel, SecretStr

from lazaretto.model.fitting import fit
from lazaretto.sources import S3Object
from lazaretto.values.digest import digest, digests_if_flat, identity
from lazaretto.values.functions import identify


class Login(BaseModel):
    secret: SecretStr
    tries: int = 0


@dataclass
class Point:
    x: object


def different_values():
    long = [*range(5000)]
    deep = [[[[[[[[[[[[1]]]]]]]]]]]]
    twice = datetime(2024, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    return [
        *(1, 1.0, True, "1", b"1", bytearray(b"1"), Decimal(1), Decimal("1.0"), 0.0, -0.0),
        *([1], (1,), {1}, frozenset([1]), deque([1]), deque([1], 2), namedtuple("T", "x")(1)),
        *(Point(1), SimpleNamespace(x=1), {"x": 1}, {"x": "1"}, {"x": (1,)}, {"x": [1]}),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)),
        *(Counter(a=1, b=2), defaultdict(int, a=1, b=2), defaultdict(list, a=1, b=2)),
        *(None, "None", "", [], {}, (), {1: 1}, {"1": 1}, ["a", "b"], ["a,b"], 10**5000),
        *(long, [*long[:-1], 0], deep, [deep], "x" * 10**5, "x" * 10**5 + "y", "\udc80", "é"),
        *(date(2024, 1, 1), datetime(2024, 1, 1), datetime(2024, 1, 1, tzinfo=UTC)),
        *(twice, twice.replace(fold=1), twice.replace(tzinfo=ZoneInfo("Europe/Paris"))),
        *(Login(secret="a"), Login(secret="b"), Login(secret="a", tries=0), {"a", "b", "c", 1}),
        *(np.zeros(4), np.zeros((2, 2)), np.zeros(4, np.int64), np.float32(1), np.float64(1)),
        *(np.datetime64("2024-01-01"), np.datetime64("2024-01-02"), np.array(["2024"], "M8[D]")),
        *(S3Object("b", "k", 1, "one"), S3Object("b", "k", 1, "two"), re.compile("a")),
        *("a", Path("a"), PurePosixPath("a"), ("builtins.tuple", [1])),
    ]


def test_values_that_differ_have_different_digests_and_the_same_in_every_process():
    digests = [*map(digest, different_values())]
    assert max(Counter(digests).values()) == 1
    assert [
        value for value in different_values() if fit(digest(value), digest(value)) != "same"
    ] == []
    code = f"import {__name__} as this; print(*map(this.digest, this.different_values()))"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    found = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert found.split() == digests


def test_how_a_value_was_put_together_does_not_count():
    text = "".join(["a", "b"])
    row = [text]
    assert digest([row, row, "ab"]) == digest([["ab"], [sys.intern(text)], text])


def test_what_cannot_be_seen_whole_is_never_known_to_be_the_same():
    circle = []
    circle.append(circle)
    for value in (object(), iter([]), threading.Lock(), circle, [[n] for n in range(20_000)]):
        assert fit(digest([1, value]), digest([1, value])) == "unknown"
        assert fit(digest([1, value]), digest([2, value])) == "other"


@pytest.mark.parametrize(
    ("was", "now", "may_vary", "expected"),
    [
        ("a", "a", False, "same"),
        ("a", "b", False, "other"),
        ("a", "b", True, "same"),
        ("", "b", False, "unknown"),
        ("?a", "?a", False, "unknown"),
        ("?a", "?b", False, "other"),
    ],
)
def test_the_rule(was, now, may_vary, expected):
    assert fit(was, now, may_vary=may_vary) == expected


APP = '''
import functools, json, logging, string
import prompts
from pydantic import BaseModel, Field

LIMIT = 10
STYLES = {"short": "Be brief."}
FOOTER = string.Template("Yours, $name")
UNUSED = 1
CACHE, CALLS, client = {}, [], None
logger = logging.getLogger("app")

class Answer(BaseModel):
    text: str = Field(description="One word")

class Cleaner:
    MARK = "*"
    def __init__(self, width):
        self.width = width
        self.count = 0
    def clean(self, text):
        self.count += 1
        return text.strip(self.MARK)[: self.width]

cleaner = Cleaner(80)

@functools.cache
def shorten(text):
    return text[:LIMIT]

def fn(text):
    """Ask."""
    global client
    from late import SUFFIX
    client = client or object()
    CALLS.append(text)
    logger.debug("asking")
    if text not in CACHE:
        CACHE[text] = json.dumps([STYLES["short"], prompts.SYSTEM, shorten(text)], indent=1)
    return Answer(text=cleaner.clean(CACHE[text]) + SUFFIX + FOOTER.substitute(name="x"))
'''
FILES = {"app": APP, "prompts": "SYSTEM = 'You help.'\nOTHER = 1", "late": "SUFFIX = '!'"}
IDENTIFY = """
    import app
    from lazaretto.values.functions import identify
    cold = identify("", fn=app.fn)
    app.fn("warm")
    assert cold == identify("", fn=app.fn)
    print(cold)
"""


def identity_in(folder, old="", new=""):
    assert old in "".join(FILES.values())
    folder.mkdir()
    for name, text in FILES.items():
        (folder / f"{name}.py").write_text(text.replace(old, new) if old else text)
    command = [sys.executable, "-c", textwrap.dedent(IDENTIFY)]
    return subprocess.check_output(command, cwd=folder, text=True)


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    return identity_in(tmp_path_factory.mktemp("app") / "before")


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ('"""Ask."""', '"""Ask it.\n\n    At length."""\n    # Why.\n    pass', False),
        ("json.dumps([", "json.dumps(\n\n[", False),
        ("UNUSED = 1", "UNUSED = 2", False),
        ("OTHER = 1", "OTHER = 2", False),
        ("LIMIT = 10", "LIMIT = 11", True),
        ("Be brief.", "Be kind.", True),
        ("Yours", "Best", True),
        ("You help.", "You hinder.", True),
        ("'!'", "'?'", True),
        ("indent=1", "sort_keys=1", True),
        ("text[:LIMIT]", "text[LIMIT:]", True),
        ("One word", "Two words", True),
        ('"*"', '"#"', True),
        ("Cleaner(80)", "Cleaner(40)", True),
        ("text.strip(", "text.lstrip(", True),
    ],
)
def test_which_edits_make_it_another_function(tmp_path, unchanged, old, new, counts):
    assert (identity_in(tmp_path / "after", old, new) != unchanged) == counts


def test_a_function_that_holds_itself_has_an_identity():
    def count(n):
        return n and count(n - 1)

    assert identify("", fn=count) == identify("", fn=count)


FLAT = [None, True, 1, 1.0, -0.0, 2**70, "", "1", "Tromsø", "\ud800", b"1", "x" * 100_000]


def test_a_block_of_values_has_the_digests_that_each_has_alone():
    for block in (FLAT, [{"a": value, "b": other} for value in FLAT for other in FLAT]):
        found = digests_if_flat(block)
        assert found == [*map(digest, block)]
        assert len({*found}) == len(block)
    assert digests_if_flat([{"a": 1}, {"a": [1]}]) is None


def test_equal_text_has_one_digest_however_it_was_made():
    literal, built = "name", "".join(["na", "me"])
    rows = [{literal: literal}, {built: literal}, {built: "".join(built)}]
    assert len({*digests_if_flat(rows)}) == 1


def test_the_shortcut_for_a_flat_row_gives_the_mark_that_releases_have_stored(monkeypatch):
    rows = [{"b": value, name: 2} for value in FLAT for name in ("a", "é", 3)]
    quick = [*map(identity, rows)]
    monkeypatch.setattr("lazaretto.values.digest._pieces_of_row", lambda row: None)
    assert quick == [*map(identity, rows)]
