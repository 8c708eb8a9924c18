"""After a deploy, a stored output fits its type only if nothing in it is dropped or changed."""

import json
import secrets
from collections.abc import Iterable
from dataclasses import make_dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

import pytest
from generated_values import BERLIN
from inline import Bench
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    computed_field,
    create_model,
    model_validator,
)
from typing_extensions import TypedDict

from lazaretto import Poison, current_unit
from lazaretto.errors import Rejected
from lazaretto.values.codec import Codec


def model(**fields):
    return create_model("Price", **fields)


def dataclass(**fields):
    return make_dataclass("Price", [(name, *each) for name, each in fields.items()], frozen=True)


def named_tuple(**fields):
    kind = NamedTuple("Price", [(name, each[0]) for name, each in fields.items()])
    kind.__new__.__defaults__ = tuple(each[1] for each in fields.values())
    kind._field_defaults.update((name, each[1]) for name, each in fields.items())
    return kind


def typed_dict(**fields):
    return TypedDict("Price", {name: each[0] for name, each in fields.items()}, total=False)


def reread(value, before, after):
    return Codec(after).decode(json.loads(json.dumps(Codec(before).encode(value))))


def test_a_renamed_field_parks_the_job_before_more_units_run_and_migrate_mends_it(lz):
    code = {"returns": model(cents=(int, ...))}
    ran = []

    def price(n):
        [field] = code["returns"].model_fields
        if (n, field) == (4, "cents"):
            raise Poison
        ran.append(n)
        return code["returns"](**{field: n})

    bench = Bench(
        lz, lambda job: [each.amount for each in job.map("p", price, range(1, 8), **code)]
    )
    assert bench.parked().unit == 4
    code["returns"] = model(amount=(int, 0))
    bench.queue.retry("job")
    detail = bench.parked().detail
    for part in ("{cents: int}", "{amount: int}", "cents would be dropped", "migrate="):
        assert part in detail
    assert ran == [1, 2, 3]
    code["migrate"] = lambda old: {"amount": old["cents"]}
    bench.queue.retry("job")
    assert bench.result() == ran == [1, 2, 3, 4, 5, 6, 7]


def test_a_renamed_field_of_an_inner_step_parks_the_unit(lz):
    kinds = [model(cents=(int, 1))]

    def unit():
        current_unit().step("price", kinds[-1], returns=kinds[-1])
        raise Poison

    bench = Bench(lz, lambda job: job.step("s", unit))
    bench.parked()
    kinds.append(model(amount=(int, 0)))
    bench.queue.retry("job")
    assert "cents would be dropped" in bench.parked().detail


PLACES = {
    "alone": lambda kind, value: (kind, value),
    "in a list": lambda kind, value: (list[kind | None], [None, value]),
    "under a number": lambda kind, value: (dict[int, kind], {1: value}),
    "in a field": lambda kind, value: (
        outer := create_model("Order", prices=(tuple[kind, ...], ...)),
        outer(prices=(value,)),
    ),
}
# The second makes a value that is stored with tags.
TIMES = [datetime(2024, 1, 2, tzinfo=UTC), datetime(2024, 1, 2, tzinfo=BERLIN)]


@pytest.mark.parametrize("at", TIMES, ids=["plain", "tagged"])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("make", [model, dataclass, named_tuple, typed_dict])
class TestFields:
    def deploy(self, make, place, at, **fields):
        """Return what `cents="5"` becomes under a class with these fields, and what it should."""
        old = make(at=(datetime, None), cents=(str, ""))
        new = make(at=(datetime, None), **fields)
        before, value = PLACES[place](old, old(at=at, cents="5"))
        after, expected = PLACES[place](new, new(at=at))
        return reread(value, before, after), expected

    @pytest.mark.parametrize("fields", [{"amount": (str, "")}, {}], ids=["renamed", "removed"])
    def test_one_that_is_gone_does_not_fit(self, make, place, at, fields):
        with pytest.raises(Rejected, match=r"cents.* would be dropped"):
            self.deploy(make, place, at, **fields)

    def test_one_that_would_be_converted_does_not_fit(self, make, place, at):
        with pytest.raises(Rejected, match="would become a int"):
            self.deploy(make, place, at, cents=(int, 0))

    def test_a_new_one_takes_its_default(self, make, place, at):
        got, expected = self.deploy(make, place, at, fee=(int, 0), cents=(str, "5"))
        shown = repr(got).replace("TzInfo(0)", "datetime.timezone.utc")
        assert shown.replace(", 'cents': '5'", "") == repr(expected)


class Forgiving(BaseModel):
    amount: int = 0

    @model_validator(mode="before")
    @classmethod
    def take_anything(cls, data):
        return data


class Computed(BaseModel):
    net: int

    @computed_field
    @property
    def gross(self) -> int:
        return 2 * self.net


OLD_POINT = dataclass(x=(int, 0), y=(int, 0))
UPPER = Annotated[str, AfterValidator(str.upper)]


@pytest.mark.parametrize(
    ("value", "before", "after"),
    [
        ("1", str, int),
        (2.0, float, int),
        (True, bool, int),
        ([1], list[int], list[bool]),
        ([2**53 + 1], list[int], list[float]),
        ({"a": "1"}, Any, dict[str, float]),
        ({"01": 1}, dict[str, int], dict[int, int]),
        ([1, 1], list[int], set[int]),
        ({"a", "b"}, set[str], set[UPPER]),
        ({OLD_POINT(1, 2)}, set[OLD_POINT], set[dataclass(x=(int, 0))]),
        ("a", str, UPPER),
        (datetime(2024, 1, 2), datetime, date),
        (Decimal("1.10"), Any, float),
        ({"cents": Decimal(1)}, Any, model(amount=(Decimal, 0))),
        ({"cents": 1}, Any, Forgiving),
        ({"Cents": 1}, Any, model(cents=(int, Field(0, alias="CENTS")))),
        ({"net": 1, "gross": 3}, Any, Computed),
        ({"at": (1, 2)}, Any, dict[str, tuple[float, Decimal]]),
    ],
)
def test_a_value_that_would_change_does_not_fit(value, before, after):
    with pytest.raises(Rejected, match="would"):
        reread(value, before, after)


ALIASED = model(cents=(int, Field(0, alias="Cents")))
EXCLUDED = model(cents=(int, Field(0, exclude=True)))
WIDER_POINT = dataclass(x=(int, 0), y=(int, 0), z=(int, 0))
# As an encrypted field is, it is written differently each time.
SALTED = Annotated[
    str,
    PlainSerializer(lambda text: f"{secrets.token_hex()}:{text}"),
    BeforeValidator(lambda text: text.rpartition(":")[2]),
]


@pytest.mark.parametrize(
    ("value", "before", "after", "expected"),
    [
        ([1], list[int], list[float], [1.0]),
        ("2024-01-02", str, date, date(2024, 1, 2)),
        ("A", str, UPPER, "A"),
        ([9, 8, 1], list[int], set[int], {1, 8, 9}),
        ({OLD_POINT(1, 2)}, set[OLD_POINT], set[WIDER_POINT], {WIDER_POINT(1, 2)}),
        ({"cents": 1}, Any, ALIASED, ALIASED(Cents=1)),
        ({"cents": 1}, Any, EXCLUDED, EXCLUDED(cents=1)),
        ({"net": 1, "gross": 2}, Any, Computed, Computed(net=1)),
        ((1, Decimal(2)), Any, tuple[int, Decimal], (1, Decimal(2))),
        (TIMES[1], Any, datetime, TIMES[1]),
        (TIMES[1], datetime, Any, TIMES[1]),
        (["a"], list[SALTED], list[SALTED], ["a"]),
    ],
)
def test_a_value_that_loses_nothing_fits(value, before, after, expected):
    got = reread(value, before, after)
    assert (type(got), got) == (type(expected), expected)


def test_the_check_does_not_use_up_an_iterator():
    assert [*reread(iter([1, 2]), Iterable[int], Iterable[int])] == [1, 2]


def test_a_value_that_is_sent_is_converted_and_may_have_more_fields(lz):
    bench = Bench(lz, lambda job: job.wait_for("paid", returns=model(cents=(int, 0))).cents)
    bench.jobs.send("job", "paid", {"cents": "5", "signature": "x"})
    assert bench.result() == 5


@pytest.mark.parametrize(
    ("value", "before", "after"),
    [
        (Decimal("1.50"), Decimal, Any),
        ((1, 2), tuple[int, int], Any),
        ({1: "a"}, dict[int, str], dict),
        ({"due": date(2026, 1, 2)}, dict[str, date], dict[str, Any]),
        ([date(2026, 1, 2)], list[date], list),
        ((Decimal(1), {2}), tuple[Decimal, Any], Any),
    ],
)
def test_an_output_does_not_fit_once_the_annotation_that_gave_its_types_is_gone(
    value, before, after
):
    assert reread(value, before, before) == value
    with pytest.raises(Rejected, match="annotation that has been taken away"):
        reread(value, before, after)


@pytest.mark.parametrize(
    ("value", "before"),
    [(1, int), ({"a": [1.5]}, dict[str, list[float]]), ("a", Annotated[str, AfterValidator(str)])],
)
def test_plain_data_fits_without_its_annotation(value, before):
    assert reread(value, before, Any) == value


def test_a_removed_annotation_parks_the_job_and_migrate_gets_only_the_old_outputs(lz):
    code = {"returns": Decimal}
    migrated = []

    def price(n):
        if n == 3 and "returns" in code:
            raise Poison
        return Decimal(n) / 4

    def migrate(old):
        migrated.append(old)
        return Decimal(old)

    bench = Bench(lz, lambda job: [*map(repr, job.map("p", price, range(1, 6), **code))])
    assert bench.parked().unit == 3
    code.clear()
    bench.queue.retry("job")
    assert "migrate=" in bench.parked().detail
    code["migrate"] = migrate
    bench.queue.retry("job")
    assert bench.result() == [repr(price(n)) for n in range(1, 6)]
    assert {*migrated} == {"0.25", "0.5"}


def test_checking_the_type_does_not_make_a_resume_read_the_early_records(lz, monkeypatch):
    read, read_by_then = [], []

    def unit(n):
        if n == 200:
            read_by_then.append(len(read))
            if len(read_by_then) == 1:
                raise Poison
        return n

    bench = Bench(lz, lambda job: job.map("p", unit, range(1, 201)).total())
    assert bench.parked().unit == 200
    bench.queue.retry("job")
    kind = type(bench.log().reader.store)
    get = kind.get
    monkeypatch.setattr(kind, "get", lambda store, key: read.append(key) or get(store, key))
    assert bench.result() == 200
    assert 0 < len({*read[: read_by_then[1]]}) < 100
