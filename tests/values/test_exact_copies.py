"""The job gets what its unit returned and what its caller sent. The oracle is that value."""

import random
import threading
from collections import Counter, OrderedDict, defaultdict
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any

import numpy as np
import pytest
from generated_values import Approved, Denied, Payment, Point, Refund, Scan, portrait, typed_value
from inline import Bench, as_job
from pydantic import AfterValidator, BaseModel, Field, SecretStr, model_validator
from typing_extensions import TypedDict

from lazaretto import LazarettoError, Poison, UnitFailed, testing

FRAUD, REFUND = Denied(reason="fraud"), Refund(id=1, amount=Decimal("2.50"))


@pytest.mark.parametrize("seed", range(10))
def test_any_annotated_output_comes_back_as_it_was_on_every_run(lz, seed):
    chance = random.Random(seed)
    cases, seen = [typed_value(chance) for _ in range(120)], []

    def body(job):
        seen.append([])
        for number, (kind, value) in enumerate(cases):
            seen[-1].append(job.step(f"s{number}", lambda v=value: v, returns=kind))
        if len(seen) == 1:
            raise ValueError("run again")

    Bench(lz, body).result()
    assert len(seen) == 2
    for outputs in seen:
        for (kind, value), output in zip(cases, outputs, strict=True):
            assert portrait(output) == portrait(value), kind


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("annotated", [True, False], ids=["annotated", "pickled"])
def test_any_argument_arrives_as_it_was_sent(lz, seed, annotated):
    chance, seen = random.Random(seed), []
    for number in range(40):
        kind, value = typed_value(chance)

        def job(job, first, *more, named, **others):
            seen[:] = first, *more, named, *others.values()

        if annotated and kind not in (list, dict[str, Any]):
            job.__annotations__ = dict.fromkeys(["first", "more", "named", "others"], kind | Scan)
        options = {} if job.__annotations__ else {"serializer": "pickle"}
        lz.job(name=f"job{number}", **options)(job)(value, value, named=value, other=value)
        assert portrait(seen) == portrait([value] * 4), kind


@pytest.mark.parametrize(
    "options",
    [{}, {"checkpoint": "auto"}, {"concurrency": 3}, {"shards": 2}, {"batch_size": 4}],
    ids=str,
)
def test_a_union_keeps_its_member_however_a_stage_runs(lz, options):
    def judge(n) -> Approved | Denied:
        return (Approved, Denied)[n % 2](reason="x" * 9000 * (n % 5))

    def judge_all(numbers) -> list[Approved | Denied]:
        return [*map(judge, numbers)]

    def body(job):
        fn = judge_all if "batch_size" in options else judge
        return [*job.map("judge", fn, range(20), **options)] == [*map(judge, range(20))]

    bench = Bench(lz, body)
    assert bench.result() is True
    assert next(bench.jobs.outputs("job", "judge"))["output"] == {"reason": ""}
    fork = bench.jobs.fork("job", "judge", unit=15)
    assert bench.run(fork).result is True


def test_loops_children_reviews_and_results_keep_types_too(lz):
    @lz.job
    def child(job, payment: Payment) -> Payment:
        return payment

    @lz.job
    def job(job) -> list[Approved | Denied | Payment]:
        return [
            job.loop("l", lambda _: FRAUD, None, bool, returns=Approved | Denied),
            job.delegate("far", child, REFUND),
            job.delegate("near", child, REFUND, steps=1),
            job.review("r", None, returns=Approved | Denied),
            job.review("d", None, returns=Approved | Denied, timeout=1, default=FRAUD),
        ]

    assert testing.run_job(job, answers={"r": FRAUD}).result == [
        FRAUD,
        REFUND,
        REFUND,
        *[FRAUD] * 2,
    ]
    assert child.apply((REFUND,)).get() == {"id": 1, "amount": Decimal("2.50")}


def test_people_are_shown_the_data_without_its_types(lz):
    def body(job) -> Approved | Denied:
        return job.step("judge", lambda: FRAUD, returns=Approved | Denied)

    lz.job(name="job")(body)
    bench = Bench(lz, None, task="job")
    report = bench.run()
    assert report.result == report.last_output == {"reason": "fraud"}


class Named(TypedDict):
    name: str


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (Payment, {"id": "1", "unused": 2}, Payment(id=1)),
        (list[Payment], ({"id": 1}, REFUND), [Payment(id=1), REFUND]),
        (float, 1, 1.0),
        (bool, "yes", True),
        (float, Decimal("0.1"), 0.1),
        (int, "12", 12),
        (date, "2024-01-02", date(2024, 1, 2)),
        (Annotated[int, AfterValidator(lambda n: n + 1)], 1, 2),
        (Named, {"name": "a", "more": (1,)}, {"name": "a", "more": (1,)}),
        (dict[str, float], {"a": 1}, {"a": 1.0}),
        (list, (1, (2,)), [1, (2,)]),
        (Any, {"$lazaretto": "x", "value": 1}, {"$lazaretto": "x", "value": 1}),
    ],
)
def test_the_conversions_that_programs_rely_on_stay(lz, kind, value, expected):
    seen = []
    as_job(lz, lambda job: seen.append(job.step("s", lambda: value, returns=kind)))()
    assert portrait(seen) == portrait([expected])


class Fee(BaseModel):
    total: int

    @model_validator(mode="after")
    def add_postage(self):
        self.total += 5
        return self


class Order(BaseModel):
    fees: list[Fee]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Fee, Fee(total=100)),
        (list[Fee], [Fee(total=100)]),
        (Order, Order(fees=[Fee(total=100)])),
        (Counter, Counter([1, 1, 2])),
        (Counter[tuple[str, str]], Counter([("a", "b")])),
        (OrderedDict[Any, int] | None, OrderedDict({2: 1, 1: 2})),
        (defaultdict[str, list], defaultdict(list, a=[date.min])),
    ],
)
def test_validators_run_no_second_time_and_collections_keep_their_class(lz, kind, value):
    def job(job, given):
        return repr([given, job.step("s", lambda: value, returns=kind)])

    expected, job.__annotations__ = repr([value, value]), {"given": kind}
    assert (lz.job(job)(value), repr([value, value])) == (expected, expected)


def test_a_narrower_float_is_no_loss(lz):
    score = np.float32(0.1)
    assert as_job(lz, lambda job: job.step("s", lambda: score, returns=float))() == float(score)


class Partly(BaseModel):
    raw: str = Field("", exclude=True)


class Login(BaseModel):
    data: bytes
    password: SecretStr


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (float, 2**53 + 1, "9007199254740993 would come back as 9007199254740992.0"),
        (list[float], [Decimal("0.12345678901234567890123")], "Decimal.* as 0.123"),
        (float, Fraction(1, 3), "Fraction.* as 0.333"),
        (int, "007", "'007' would come back as 7"),
        (set[float], {2**53, 2**53 + 1}, "2 items would come back as a set of 1"),
        (set[int], [1, 1], "2 items would come back as a set of 1"),
        (dict[int, int], {"1": 1, " 1": 2}, "2 keys would come back as 1"),
        (Partly, Partly(raw="x"), "a str at raw would come back as another value"),
        (Login, Login(data=b"\xff", password="x"), "stored as stars"),
        (dict, {"lock": threading.Lock()}, "cannot be stored"),
    ],
)
def test_what_cannot_be_kept_poisons_the_unit_with_both_forms_named(lz, kind, value, message):
    with pytest.raises(UnitFailed, match=message):
        as_job(lz, lambda job: job.step("s", lambda: value, returns=kind))()


def after_a_deploy(lz, value, before, after, **options):
    """What the job gets of `value`, stored under one annotation and read under another."""
    kinds, seen = [before], []

    def body(job):
        seen.append(job.step("s", lambda: value, returns=kinds[-1], **options))
        if len(kinds) == 1:
            raise Poison

    bench = Bench(lz, body)
    bench.parked()
    kinds.append(after)
    bench.queue.retry("job")
    return seen[-1] if bench.run().state == "succeeded" else bench.parked().detail


def test_a_stored_member_outlasts_a_deploy_that_reorders_the_union(lz):
    fine = Approved(reason="fine")
    assert after_a_deploy(lz, fine, Approved | Denied, Denied | Approved) == fine


def test_a_stored_member_that_is_gone_does_not_pass_for_another(lz):
    assert "migrate=" in after_a_deploy(lz, FRAUD, Approved | Denied, Approved | Payment)


def test_migrate_gets_the_plain_data_of_a_value_that_was_stored_with_its_types(lz):
    options = {"migrate": lambda old: old["amount"]}
    assert after_a_deploy(lz, REFUND, Payment, Decimal, **options) == Decimal("2.50")


def test_arguments_with_no_annotation_arrive_as_celerys_json_has_them(lz):
    @lz.job
    def job(job, plain, weights: dict[int, float]):
        return repr([plain, weights])

    at = datetime(2024, 1, 2, tzinfo=UTC)
    assert job({1: (at, timedelta(1))}, {1: 0.5}) == repr([{"1": [at, "P1D"]}, {1: 0.5}])


def test_an_argument_that_cannot_be_kept_is_refused_when_it_is_sent(lz):
    @lz.job(serializer="pickle")
    def job(job, value, login: Login | None = None): ...

    with pytest.raises(LazarettoError, match=r"cannot be stored.*value is a _thread.lock"):
        job.delay(threading.Lock())
    with pytest.raises(LazarettoError, match=r"login is a Login.*stars"):
        job.delay(1, Login(data=b"", password="x"))


class Change(BaseModel, frozen=True):
    name: str | None = None
    email: str | None = None


@pytest.mark.parametrize("kind", [Any, list[Change], frozenset[Change]])
def test_a_model_still_knows_which_fields_were_given(lz, kind):
    changes = [Change(name="a"), Change(name="b", email=None), Change()]
    value = frozenset(changes) if kind == frozenset[Change] else changes

    def given(models):
        return sorted(each.model_dump_json(exclude_unset=True) for each in models)

    bench = Bench(lz, lambda job: given(job.step("s", lambda: value, returns=kind)))
    assert bench.result() == given(changes)


def test_a_named_tuple_is_not_taken_for_the_plain_tuple_in_its_union(lz):
    value, kind = Point(1, REFUND), tuple[float, Payment] | Point
    bench = Bench(lz, lambda job: repr(job.step("s", lambda: value, returns=kind)))
    assert bench.result() == repr(value)
