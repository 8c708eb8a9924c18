"""A patch, an output or an answer from a person is checked before it is taken."""

import ctypes
import time
from datetime import date
from decimal import Decimal
from typing import Any

import pytest
from inline import Bench, poisoned
from pydantic import BaseModel, ConfigDict
from reading import command

from lazaretto import sources
from lazaretto.cli.context import parse_arguments
from lazaretto.errors import Refused
from lazaretto.quarantine import dry_run as checking
from lazaretto.values.arguments import with_their_numbers
from lazaretto.values.typed_numbers import parse_typed


class Address(BaseModel):
    city: str
    since: date


class Customer(BaseModel):
    password: str
    essay: str
    address: Address


ANN = Customer(password="hunter22", essay="x" * 9000, address=Address(city="", since=date.min))


@pytest.fixture(params=[ANN, ANN.model_dump()], ids=["model", "dict"])
def customer(request, lz):
    calls = []

    def unit(item):
        calls.append(Customer.model_validate(item))
        return calls[-1].address.city or poisoned()

    bench = Bench(lz, lambda job: job.map("m", unit, [request.param]))
    bench.parked()
    return bench, calls


@pytest.mark.parametrize("mended", [{}, {"password": "hunter22"}, {"essay": "short"}])
def test_the_input_as_it_is_shown_is_refused_as_a_patch(customer, mended):
    bench, _ = customer
    shown = bench.queue.show("job").input
    with pytest.raises(Refused, match=r"masked|shortened"):
        bench.queue.patch("job", shown | mended)
    assert bench.jobs.show("job").state == "quarantined"


def test_patches_of_single_fields_add_up_and_keep_the_rest_of_the_real_item(customer):
    bench, calls = customer
    bench.queue.patch("job", {"address.since": "2020-01-02"}, partial=True)
    bench.parked()
    bench.queue.patch("job", {"address.city": "Bern"}, partial=True)
    assert bench.result() == ["Bern"]
    address = Address(city="Bern", since=date(2020, 1, 2))
    assert calls[-1] == ANN.model_copy(update={"address": address})
    assert "hunter22" not in str([*bench.jobs.log("job")])


def test_one_cell_of_a_row_that_does_not_fit_its_model_can_be_patched(lz, write):
    source = sources.csv(write("City,Since\nBern,soon\n"), model=Address)
    bench = Bench(lz, lambda job: job.map("m", repr, source))
    bench.parked()
    with pytest.raises(Refused, match="no column 'sinse'"):
        bench.queue.patch("job", {"sinse": "2020-01-02"}, partial=True)
    bench.queue.patch("job", {"since": "2020-01-02"}, partial=True)
    assert bench.result() == [repr(Address(city="Bern", since=date(2020, 1, 2)))]


@pytest.mark.parametrize(
    ("failed", "message"),
    [(lambda: ctypes.string_at(0), "SIGSEGV"), (lambda: time.sleep(60), "stopped after 1 s")],
)
def test_a_check_that_crashes_or_hangs_only_refuses(lz, monkeypatch, failed, message):
    monkeypatch.setattr(checking, "CHECK_SECONDS", 1)
    bench = Bench(lz, lambda job: job.step("s", poisoned, verify=lambda output: failed()))
    bench.parked()
    with pytest.raises(Refused, match=message):
        bench.queue.supply("job", 1)
    assert bench.jobs.show("job").state == "quarantined"


class Verdict(BaseModel):
    approved: bool = True
    offices: list[Address] = []


@pytest.mark.parametrize("with_code", [True, False])
@pytest.mark.parametrize(
    ("answer", "field"),
    [
        ({"aproved": False}, "aproved"),
        ({"offices": [{"city": "Bern", "since": "2020-01-02", "zip": 3000}]}, "offices.0.zip"),
    ],
)
def test_an_answer_with_an_unknown_field_is_refused(lz, answer, field, with_code):
    bench = Bench(lz, lambda job: job.review("sign", None, returns=Verdict).approved)
    bench.run()
    reviews = bench.reviews
    if with_code:
        with pytest.raises(Refused, match=field):
            reviews.answer("job", answer)
    else:
        bench.client_without_code.reviews.answer("job", answer)
        assert bench.run().state == "waiting"
        assert field in reviews.list()[0].refused
    reviews.answer("job", {"approved": False})
    assert bench.result() is False


class Product(BaseModel):
    code: str
    price: Decimal


@pytest.mark.parametrize("kind", ["row", "model", "dict"])
def test_a_number_on_the_command_line_keeps_its_digits_where_the_field_can(lz, write, kind):
    texts, seen = {"code": "1.10", "price": "12345678901234567.89"}, []
    source, expected = {
        "row": (sources.csv(write("code,price\nx,1\n")), texts),
        "model": ([Product(code="x", price=1)], Product(**texts)),
        "dict": ([{"code": 1, "price": 1}], {"code": 1.1, "price": Decimal(texts["price"])}),
    }[kind]
    bench = Bench(lz, lambda job: job.map("m", lambda item: poisoned(seen.append(item)), source))
    bench.parked()
    fields = {name: parse_typed(text) for name, text in texts.items()}
    bench.queue.patch("job", fields, partial=True)
    bench.parked()
    assert seen[-1] == expected


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    price: Decimal
    weight: float


LONG = "12345678901234567.89"
TYPED = [
    (Decimal, "25.10", Decimal("25.10")),
    (Decimal | None, "25.0", Decimal("25.0")),
    (Decimal, LONG, Decimal(LONG)),
    (float, "25.10", 25.1),
    (int, "25.00", 25),
    (Any, "25.10", 25.1),
    (dict[str, Any], f'{{"a": [{LONG}, 0.5]}}', {"a": [Decimal(LONG), 0.5]}),
    (list[Product], '[{"code": 1.10, "price": 25.10}]', [Product(code="1.10", price="25.10")]),
    (Strict, '{"price": 25.10, "weight": 1.50}', Strict(price=Decimal("25.10"), weight=1.5)),
]


@pytest.mark.parametrize(("kind", "text", "expected"), TYPED, ids=[each[1] for each in TYPED])
@pytest.mark.parametrize("verb", ["supply", "answer", "send"])
def test_a_typed_number_reaches_the_job_with_its_digits(lz, verb, kind, text, expected):
    stage, words = {
        "supply": (
            lambda job: job.step("s", poisoned, returns=kind),
            ["quarantine", "supply", "job", "--output"],
        ),
        "answer": (
            lambda job: job.review("s", "?", returns=kind),
            ["review", "answer", "job", "--value"],
        ),
        "send": (lambda job: job.wait_for("s", returns=kind), ["send", "job", "s", "--value"]),
    }[verb]
    bench = Bench(lz, lambda job: repr(stage(job)))
    bench.run()
    done = command(bench, *words, text)
    assert done.exit_code == 0, done.exception
    assert bench.result() == repr(expected)


@pytest.mark.parametrize("kind", ["row", "model", "dict"])
def test_a_whole_patch_keeps_digits_and_the_types_that_the_row_had(lz, write, kind):
    seen = []
    source, expected = {
        "row": (sources.csv(write("code,price\nx,1\n")), {"code": "2024-01-02", "price": "25.10"}),
        "model": ([Product(code="x", price=1)], Product(code="2024-01-02", price="25.10")),
        "dict": (
            [{"code": date.min, "price": Decimal(1)}],
            {"code": date(2024, 1, 2), "price": Decimal("25.10")},
        ),
    }[kind]
    bench = Bench(lz, lambda job: job.map("m", lambda item: poisoned(seen.append(item)), source))
    bench.parked()
    given = '{"code": "2024-01-02", "price": 25.5}'
    assert command(bench, "quarantine", "patch", "job", "--input", given).exit_code == 0
    bench.parked()
    assert "→ 25.10" in command(bench, "quarantine", "patch", "job", "--set", "price=25.10").stdout
    bench.parked()
    assert repr(seen[-1]) == repr(expected)


@pytest.mark.parametrize("answer", ["no", "No.", " NO! ", "no, wrong amount", "Nein", "don't send"])
def test_a_refusal_in_words_is_no_approval(lz, answer):
    def ask(job):
        given = job.review("send", "Send it?")
        return [bool(given), given == answer, job.step("keep", lambda: given) == answer]

    bench = Bench(lz, ask, restless=True)
    bench.run()
    bench.client_without_code.reviews.answer("job", answer)
    assert bench.result() == [False, True, True]


@pytest.mark.parametrize("answer", ["yes", "November", "no capitals, please", "0.5", True])
def test_any_other_answer_is_true(lz, answer):
    (bench := Bench(lz, lambda job: bool(job.review("send", "Send it?")))).run()
    bench.reviews.answer("job", answer)
    assert bench.result() is True


def test_an_argument_that_is_typed_at_a_terminal_keeps_its_digits():
    def pay(job, amount: Decimal, code: str, account: str, share): ...

    typed = parse_arguments(("25.10", "1.10", "12345", "0.50"))
    assert repr(with_their_numbers(pay, typed)) == "[Decimal('25.10'), '1.10', '12345', 0.5]"
