"""A value needs no annotation to come back as it went in. The oracle is that value."""

import json
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pytest
from generated_values import BERLIN, Box, Colour, Payment, Point, portrait, untyped_value
from inline import Bench, as_job, flaky
from pydantic import SecretStr
from typing_extensions import TypedDict

from lazaretto import UnitFailed, current_unit
from lazaretto.values.codec import Codec

NINE_IN_BERLIN = datetime(2024, 7, 1, 9, tzinfo=BERLIN)
USUAL = [
    *({1: "a"}, Decimal("1.10"), date(2024, 1, 2), (1, 2), {1, 2}, b"\xff", UUID(int=1)),
    *(Path("a/b"), NINE_IN_BERLIN, Counter("aab"), OrderedDict(b=1, a=2), Colour.RED),
    *(defaultdict(list, a=[1]), deque([1], maxlen=2), math.nan, np.float64(0.5), Payment(id=1)),
]


def everywhere(lz, value, **options):
    """Return what a job gets of `value`, by each way of storing it, in two runs and as a result."""
    seen = []
    stumble = flaky(1)

    def make(*_):
        return value

    def unit():
        if current_unit().attempt == 1:
            current_unit().save([value])
        seen.append(("save", current_unit().saved[0]))
        seen.append(("inner step", current_unit().step("inner", make)))
        stumble()

    @lz.job
    def child(job):
        return value

    def body(job):
        seen.append(("step", job.step("step", make)))
        seen.append(("map", *job.map("map", make, [1])))
        seen.append(("batch", *job.map("batch", lambda _: [value], [1], batch_size=2)))
        seen.append(("loop", job.loop("loop", make, ..., lambda state: state is not ...)))
        seen.append(("child", job.delegate("child", child)))
        job.step("unit", unit)
        return value

    bench = Bench(lz, body, **options)
    bench.result()
    log = bench.log()
    return [*seen, ("result", Codec().decode(log.reader.values.read(log.state.ending.result, 0)))]


@pytest.mark.parametrize("value", USUAL, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_wherever_it_is_stored(lz, value):
    seen = everywhere(lz, value)
    assert Counter(way for way, _ in seen)["inner step"] == 2
    for way, each in seen:
        assert portrait(each) == portrait(value), way


@pytest.mark.parametrize("seed", range(10))
def test_generated_values_come_back_wherever_they_are_stored(lz, seed):
    chance = random.Random(seed)
    value = [untyped_value(chance) for _ in range(20)]
    for way, each in everywhere(lz, value):
        assert portrait(each) == portrait(value), way


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        *((kind, lambda value: value) for kind in (Any, object)),
        *((kind, lambda value: {"a": value}) for kind in (dict, dict[str, Any], dict | None)),
        (list, lambda value: [value]),
        (Box, lambda value: Box(content=value)),
        (Box[dict[str, Any]], lambda value: Box[dict[str, Any]](content={"a": value})),
    ],
    ids=lambda each: getattr(each, "__name__", "union"),
)
def test_generated_values_come_back_where_an_annotation_leaves_their_type_open(kind, wrap):
    chance = random.Random(0)
    codec = Codec(kind)
    for value in (wrap(untyped_value(chance)) for _ in range(200)):
        stored = json.dumps(codec.encode(value))
        assert portrait(codec.decode(json.loads(stored))) == portrait(value)


class Row(TypedDict):
    id: int
    name: str


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (datetime, NINE_IN_BERLIN),
        (deque[int], deque([1], maxlen=2)),
        (dict, Counter("aab")),
        (dict[str, int], defaultdict(int, a=1)),
        (list[dict[str, int]], [OrderedDict(b=1, a=2)]),
        (dict[str, int], {Colour.RED: True}),
        (tuple, Point(1, 2)),
        (float, np.float64(0.5)),
        (Row, {"name": "a", "id": 1}),
    ],
    ids=str,
)
def test_a_value_that_is_of_its_annotated_type_is_not_converted(lz, kind, value):
    seen = []
    as_job(lz, lambda job: seen.append(job.step("s", lambda: value, returns=kind)))()
    assert portrait(seen) == portrait([value])


class Summer(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=2 if 3 < moment.month < 11 else 1)

    def dst(self, moment):
        return None


def local_instance():
    @dataclass
    class Local:
        n: int

    return Local(1)


def tree():
    root = {"children": []}
    root["children"] += [{"parent": root}, {"parent": root}]
    return root


@pytest.mark.parametrize("kind", [Any, dict])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: defaultdict(lambda: 0), "default_factory of a defaultdict cannot be imported"),
        (lambda: (n for n in range(3)), "a generator cannot be stored"),
        (lambda: {}.keys(), "a dict_keys cannot be stored"),
        (lambda: datetime(2024, 7, 1, tzinfo=Summer()), "the time zone of a datetime.datetime"),
        (lambda: SecretStr("x"), "stored as stars"),
        (local_instance, "Local cannot be imported"),
        (tree, "nested more than 100 deep"),
    ],
)
def test_what_cannot_come_back_is_a_poison_unit(lz, kind, make, message):
    with pytest.raises(UnitFailed, match=message):
        as_job(lz, lambda job: job.step("s", lambda: {"a": make()}, returns=kind))()


@pytest.mark.parametrize(
    "data", [None, 1.5, "é", [*range(100)], {"a": {"b": {"c": [{"d": math.inf}, True, 10**30]}}}]
)
def test_json_data_is_stored_as_itself(data):
    assert json.dumps(Codec().encode(data)) == json.dumps(data)


MIXED = {1: (date(2024, 1, 2), NINE_IN_BERLIN), "words": Counter(a=2), "paid": Payment(id=1)}
AS_JSON = {"1": ["2024-01-02", "2024-07-01T09:00:00+02:00"], "words": {"a": 2}, "paid": {"id": 1}}


def test_people_are_shown_plain_json(lz):
    def body(job):
        job.map("m", lambda _: MIXED, [1])
        return job.review("r", MIXED) or MIXED

    bench = Bench(lz, body)
    bench.run()
    [review] = bench.reviews.list()
    bench.reviews.answer("job", None)
    [row] = bench.jobs.outputs("job", "m")
    assert [review.payload, row["output"], bench.result()] == [AS_JSON] * 3


def test_a_job_of_format_1_keeps_the_old_conversion(lz):
    seen = dict(everywhere(lz, MIXED, begun_in=1))
    assert portrait(seen.pop("save")) == portrait(MIXED | {"words": {"a": 2}})
    for way, each in seen.items():
        assert portrait(each) == portrait(AS_JSON), way


@pytest.mark.parametrize(
    ("serializer", "value", "expected"),
    [
        ("pickle", MIXED, MIXED),
        ("json", (Decimal(1), date.min), (Decimal(1), date.min)),
        ("json", [Payment(id=1), date.min], [{"id": 1}, date.min]),
        ("json", {"ids": {1}}, {"ids": [1]}),
    ],
)
def test_a_result_is_as_exact_as_celerys_serializer_allows(lz, serializer, value, expected):
    lz.app.conf.update(result_serializer=serializer, accept_content=[serializer])
    assert portrait(as_job(lz, lambda job: value).apply().get()) == portrait(expected)
