"""A review's form gives the job what pydantic makes of the value that the person meant."""

import json
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from inline import Bench
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    StrictBool,
    StrictStr,
    TypeAdapter,
)
from review_jobs import Approver, Bank, Line, Refund, Urgency, Voucher

from lazaretto import LazarettoError
from lazaretto.operations.reviews.form import Form, send_draft
from lazaretto.values.answers import AnswerNotes

LARGE = 2**70 + 1


@dataclass
class Span:
    first: date
    length: timedelta = timedelta(days=1)


class Odd(BaseModel):
    unchecked: int = Field(0, ge=1)
    word: str = "usual"
    line: Line = Field(default_factory=lambda: Line(article="ink"))
    maybe: int | None = 3


class Asked:
    """A job at its review, and a person at its form."""

    def __init__(self, lz, kind, with_code=True, **options):
        self.got = []
        ask = {"returns": kind, **options}
        self.bench = Bench(lz, lambda job: self.got.append(job.review("sign", "?", **ask)))
        self.bench.run()
        client = self.bench.client if with_code else self.bench.client_without_code
        self.reviews = client.reviews
        [self.review] = self.reviews.list()

    @property
    def form(self):
        [question], _ = self.reviews._questions(None)
        return Form(question).as_data()

    def send(self, draft, entered="form"):
        which = {"stage": "sign", "token": self.review.token}
        return send_draft(self.reviews, "job", draft, entered=entered, **which)

    def beside(self, faults):
        """Each fault's text, by the label of its field."""
        fields = self.form["fields"]
        found = {}
        for fault in faults:
            field = fields[0]
            for place in fault.path:
                field = fields[field["parts"][0 if field["kind"] in ("list", "map") else place]]
            found[field["label"]] = fault.text
        assert len(found) == len(faults)
        return found

    def received(self):
        self.bench.result()
        return self.got[-1]


def pick(place, value=None):
    return {"pick": place, "value": value}


@pytest.mark.parametrize(
    ("kind", "draft", "meant"),
    [
        (int, f" {LARGE} ", LARGE),
        (float, "-1.5e3", -1500),
        (Decimal, "0.10000000000000000000010", "0.10000000000000000000010"),
        (float | str, "1.5", 1.5),
        (str, "no\n  way", "no\n  way"),
        (int | None, "", None),
        (Urgency, pick(1), 2),
        (Literal[1, "1", None], pick(1), "1"),
        (StrictBool | StrictStr, pick(1), False),
        (StrictBool | StrictStr, pick(2, "true"), "true"),
        (set[Urgency], [0, 1], [1, 2]),
        (list[int | None], ["1", ""], [1, None]),
        (tuple[int, str], ["1", "2"], [1, "2"]),
        (dict[str, float], [["a", "1"]], {"a": 1}),
        (dict[str, Any], f'{{"a": [{LARGE}]}}', {"a": [LARGE]}),
        (Span, ["2027-02-28", "01:30:00"], {"first": "2027-02-28", "length": 5400}),
        (Bank | Voucher, pick(1, [None, "12"]), {"by": "voucher"}),
        (
            Approver,
            ["a", pick(1, ["b", pick(1, ["c", pick(0)])])],
            {"name": "a", "deputy": {"name": "b", "deputy": {"name": "c"}}},
        ),
        (Odd, ["0", "usual", ["ink", "1"], "3"], {}),
        (
            Odd,
            ["", "", ["pen", ""], ""],
            {"word": "", "line": {"article": "pen"}, "maybe": None},
        ),
    ],
)
def test_the_job_gets_what_its_type_makes_of_the_meant_value(lz, kind, draft, meant):
    asked = Asked(lz, kind, with_code=False)
    assert asked.send(draft).faults == []
    assert repr(asked.received()) == repr(TypeAdapter(kind).validate_json(json.dumps(meant)))


@pytest.mark.parametrize("kind", [bool, Literal["a", "b"], Literal[True], Urgency, bool | None])
def test_a_required_choice_is_not_made_for_the_person(lz, kind):
    asked = Asked(lz, kind)
    assert [each.text for each in asked.send(asked.form["draft"]).faults] == ["Choose one."]


@pytest.mark.parametrize(
    ("kind", "text"),
    [(int, "1.000"), (float, "1,5"), (float, "nan"), (float, "1e999"), (date, "86400"), (str, " ")],
)
def test_what_could_be_misread_is_not_sent(lz, kind, text):
    asked = Asked(lz, kind, with_code=False)
    assert asked.send(text).faults
    assert asked.bench.records("action") == []


@pytest.mark.parametrize("with_code", [True, False])
def test_every_fault_is_beside_its_field(lz, with_code):
    asked = Asked(lz, Refund, with_code)
    draft = asked.form["draft"]
    draft[1:4] = pick(1), "5000.01", "12x"
    draft[10:12] = [["ink", "0"], ["gold", "1"]], pick(0, [None, "DE"])
    draft[7] = "?"
    unreadable = {
        "Decision": "Choose one.",
        "Ledger number": "Give a whole number, in digits only, such as 1200.",
    }
    of_the_type = {
        "Amount": "Must be at most 5000.",
        "Pay On": "Give a whole date: day, month and year.",
        "Article": "We do not sell gold.",
        "Quantity": "Must be at least 1.",
        "Iban": "Must have at least 5 characters",
    }
    expected = unreadable | (of_the_type if with_code else {})
    assert asked.beside(asked.send(draft).faults) == expected
    assert asked.bench.records("action") == []
    draft[0], draft[3] = pick(1), "12"
    faults = asked.send(draft).faults
    if not with_code:
        asked.bench.run()
        faults = asked.form["faults"]
    assert asked.beside(faults) == of_the_type


@pytest.mark.parametrize("with_code", [True, False])
def test_a_value_that_the_type_mends_is_taken_though_it_breaks_a_bound(lz, with_code):
    kind = Annotated[int, Field(ge=0), BeforeValidator(abs)]
    asked = Asked(lz, kind, with_code)
    assert asked.form["fields"][0]["hint"] == "A whole number, at least 0."
    assert asked.send("-3").faults == []
    assert asked.received() == 3


def test_only_the_picked_member_of_a_union_objects(lz):
    asked = Asked(lz, Bank | Line | Annotated[int, AfterValidator(abs)])
    faults = asked.send(pick(1, ["gold", "1"])).faults
    assert asked.beside(faults) == {"Article": "We do not sell gold."}


def test_an_answer_that_a_worker_refuses_comes_back_with_its_faults(lz):
    asked = Asked(lz, dict[str, Line], with_code=False)
    draft = [["a", ["ink", "2"]], ["b", ["gold", "3"]]]
    assert not asked.send(draft).checked
    asked.bench.run()
    assert asked.form["draft"] == draft
    assert [(each.path, each.text) for each in asked.form["faults"]] == [
        ([1, 1, 0], "We do not sell gold.")
    ]
    assert asked.send(draft[:1]).faults == []
    assert asked.received() == {"a": Line(article="ink", quantity=2)}
    questions = [record["seq"] for record in asked.bench.records("waiting")]
    endings = [asked.reviews._closing("job", seq).how for seq in questions]
    assert endings == ["withdrawn", "answered"]


def test_verify_objects_in_its_own_words(lz):
    def is_small(number):
        raise ValueError("ask your manager")

    [fault] = Asked(lz, int, verify=is_small).send("7").faults
    assert fault.text.endswith("rejected this answer: ask your manager")


def test_with_no_type_a_word_is_sent_only_when_it_is_meant_as_text(lz):
    asked = Asked(lz, Any)
    assert all(asked.send(word, "json").could_be_text for word in ("approve", "no"))
    assert "not JSON" in asked.send('{"a": ', "json").faults[0].text
    assert asked.send("no", "text").answer == 'the text "no"'
    assert asked.received() == "no"


def test_an_answer_applies_only_to_the_question_that_was_seen(lz):
    kinds = [int]
    bench = Bench(lz, lambda job: job.review("sign", None, returns=kinds[-1]))
    bench.run()
    [seen] = bench.reviews.list()
    kinds.append(float)
    bench.client_without_code.reviews.answer("job", "many")
    bench.run()
    with pytest.raises(LazarettoError, match="asks another question"):
        bench.reviews.answer("job", 1, token=seen.token)
    bench.reviews.answer("job", 1, token=bench.reviews.list()[0].token)
    assert bench.result() == 1


@pytest.mark.parametrize("kind", [Any, Decimal, Line])
def test_what_is_kept_beside_a_schema_is_no_part_of_it(kind):
    schema = TypeAdapter(kind).json_schema() or None
    notes = AnswerNotes(answer_schema=schema, has_default=True, default=None)
    assert AnswerNotes.from_shape(notes.to_shape()) == notes
    assert AnswerNotes.from_shape(schema) == AnswerNotes(answer_schema=schema)


def test_a_job_lists_its_own_reviews_and_its_childrens(lz):
    @lz.job(name="child")
    def child(job):
        return job.review("inner", None)

    bench = Bench(lz, lambda job: job.delegate_map("all", asking, [1, 2]))

    @lz.job(name="asking")
    def asking(job, number):
        return job.delegate("one", child)

    bench.run()
    first, second = bench.reviews.list()
    assert bench.reviews.list(job_id="job") == [first, second]
    assert bench.reviews.list(job_id=second.job_id) == [second]
