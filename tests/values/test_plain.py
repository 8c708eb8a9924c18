"""Small dicts and lists skip pydantic. The oracle is the same codec when it does not."""

import json
import random
from collections import OrderedDict
from datetime import date
from enum import IntEnum
from typing import Any

import pytest
from generated_values import portrait
from inline import Bench

from lazaretto.errors import Rejected
from lazaretto.values.codec import Codec


class Level(IntEnum):
    LOW = 1


class Text(str):
    __slots__ = ()


USUAL = [0, -7, 1.5, 2.0, True, None, "", "12", "café"]
AWKWARD = [
    *(2**63, -(2**64) + 1, 10**40, -0.0, float("inf"), float("nan"), Level.LOW, Text("t")),
    *("\ud800", "é\n", "\x00", "x" * 70_000, b"x", date.min, (1,), OrderedDict(a=1)),
]
KEYS = ["a", "b", "c", "a", "b", "c", "é", "\ud800", "$lazaretto", 1, Text("k")]


def any_value(chance, depth=4):
    size = chance.choice([0, 1, 1, 2, 3])
    if depth == 4 or (depth and chance.random() < 0.3):
        members = [any_value(chance, depth - 1) for _ in range(size)]
        return members if chance.random() < 0.5 else {chance.choice(KEYS): m for m in members}
    return chance.choice(USUAL if chance.random() < 0.8 else AWKWARD)


def read_back(codec, value):
    try:
        stored = json.dumps(codec.encode(value))
    except Rejected as error:
        return str(error)
    return stored, portrait(codec.decode(json.loads(stored)))


@pytest.mark.parametrize(
    "annotation",
    [
        *(Any, dict, list, list[int], list[float], list[str | None], list[int | float]),
        *(dict[str, Any], dict[str, int], dict[str, bool | str], dict[Any, float]),
        *(list[list[int]], list[dict[str, Any]], dict[str, list[str]], dict[str, None]),
    ],
    ids=str,
)
def test_the_quick_way_stores_and_refuses_what_pydantic_does(annotation):
    quick, slow = Codec(annotation), Codec(annotation)
    slow._copy_plain = None
    slow._is_json = annotation is Any
    chance = random.Random(0)
    values = [any_value(chance) for _ in range(1500)]
    assert any(value and quick._copy_plain(value) for value in values)
    for value in values:
        assert read_back(quick, value) == read_back(slow, value), ascii(value)[:300]


def test_an_output_that_is_changed_after_it_was_returned_is_saved_as_it_was(lz):
    row = {"seen": []}

    def note(n) -> dict[str, Any]:
        row["seen"].append(n)
        row["last"] = n
        return row

    outputs = Bench(lz, lambda job: [*job.map("note", note, range(3), checkpoint="auto")]).result()
    assert outputs == [{"seen": [*range(n + 1)], "last": n} for n in range(3)]
