"""An output comes back as it was stored, or is refused at once."""

import dataclasses
import enum
import json
import math
import threading
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from inline import Bench, as_job, flaky
from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, SecretStr

from lazaretto import UnitFailed


def test_an_output_past_the_limit_is_refused_at_once(lz):
    entry = Bench(lz, lambda job: job.step("s", lambda: "x" * (257 * 2**20))).parked()
    assert (entry.attempts, "past the limit of 256 MiB" in entry.detail) == (1, True)


class Colour(enum.Enum):
    RED = "r"


class Aliased(BaseModel):
    some_name: float | None = Field(alias="someName")


@dataclasses.dataclass
class Blob:
    data: bytes


class Login(BaseModel):
    password: SecretStr


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (bytes, b"\xff\x00"),
        (Blob, Blob(b"\xfe")),
        (Decimal, Decimal("1.10")),
        (datetime, datetime(2020, 1, 2, 3, 4, 5, 6, UTC)),
        (dict[int, tuple[int, ...]], {1: (2, 3)}),
        (Aliased, Aliased(someName=math.inf)),
        (float, -math.inf),
        (int, 10**40),
        (Colour, Colour.RED),
        (Path, Path("a/b")),
        (set[int], {1, 2}),
        (str, "x" * 100_000),
        (bool, False),
        (None, None),
    ],
    ids=lambda each: repr(each)[:20],
)
def test_an_annotated_value_comes_back_as_it_was(lz, kind, value):
    seen, stumble = [], flaky(1)

    @lz.job
    def job(job):
        seen.append(job.step("make", lambda: value, returns=kind))
        job.step("stumble", stumble)

    job()
    assert [(type(each), each) for each in seen] == [(type(value), value)] * 2


def test_annotations_are_found_behind_partials_strings_and_callables(lz):
    def price(amount, unused: "NotImportedAtRunTime" = None) -> "Decimal":  # noqa: F821
        return amount

    class Pricer:
        def __call__(self) -> Decimal:
            return Decimal(2)

    @lz.job
    def job(job) -> list[str]:
        return [repr(job.step("a", partial(price, "1"))), repr(job.step("b", Pricer()))]

    assert job() == ["Decimal('1')", "Decimal('2')"]


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ({"a": threading.Lock()}, {}, "cannot be stored.*_thread.lock"),
        (
            threading.Event(),
            {"returns": threading.Event},
            "threading.Event, which cannot be stored",
        ),
        ("many", {"returns": int}, "a str, which does not fit its type int"),
        (nested(101), {}, "nested more than 100 deep"),
        (nested(900), {}, "nested more than 100 deep"),
        (Login(password="x"), {"returns": Login}, "stored as stars"),
    ],
)
def test_a_value_that_would_not_come_back_is_refused_at_once(lz, value, options, message):
    calls = []
    job = as_job(lz, lambda job: job.step("make", lambda: calls.append(1) or value, **options))
    with pytest.raises(UnitFailed, match=f'stage "make", unit 1 returned.*{message}'):
        job()
    assert calls == [1]


def test_an_array_can_be_an_output_and_an_item(lz):
    array = Annotated[
        np.ndarray,
        PlainValidator(np.asarray),
        PlainSerializer(np.ndarray.tolist),
    ]

    def body(job):
        doubled = job.map("m", lambda row: row * 2, np.eye(2), returns=array)
        return float(np.stack(list(doubled)).sum())

    assert Bench(lz, body, restless=True).result() == 4


@pytest.mark.long
def test_an_output_of_100_megabytes_comes_back_after_a_crash(cluster):
    cluster.start_worker()
    job = cluster.shop.large.delay(100)
    assert (job.get(120), cluster.units()) == (100 * 2**20, [1, 1, 1])
    assert len(json.dumps(cluster.records(job), default=str)) < 10_000


def test_a_value_is_the_same_on_the_first_run_and_after_a_resume(shared):
    shared.shop.values.delay().get(60)
    first, resumed = shared.traced("values")
    assert first["pid"] != resumed["pid"]
    assert first["seen"] == resumed["seen"]
    for part in ("Invoice(total=Decimal('1.10')", "lines=(1, 2)", r"b'\xff\x00'", "1: (2, 3)"):
        assert part in first["seen"]


def test_a_value_that_cannot_be_stored_parks_its_unit_at_once(shared):
    entry = shared.parked(shared.shop.unstorable.delay())
    assert (entry.unit, entry.attempts, entry.cause) == (2, 1, "rejected")
    assert 'stage "lock", unit 2 returned a _thread.lock, which cannot be stored' in entry.detail
