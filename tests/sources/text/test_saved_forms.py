"""Files as people really save them."""

import gzip
import json
import os
from datetime import date
from decimal import Decimal

import pytest
from cluster import ROOT
from inline import Bench, entries, items
from pydantic import AliasChoices, BaseModel, Field, field_validator

from lazaretto import LazarettoError, Poison, current_unit, sources
from lazaretto.sources.text import rows, scanner

CLEAN = 'id,name,note\n1,Zoë,"a, b"\n2,Ann,"two\nlines"\n3,José,\n'
ROWS = [
    {"id": "1", "name": "Zoë", "note": "a, b"},
    {"id": "2", "name": "Ann", "note": "two\nlines"},
    {"id": "3", "name": "José", "note": ""},
]


def parted_by(mark):
    return CLEAN.replace(",", mark).replace(f"a{mark} b", "a, b")


def ending(text):
    return CLEAN.replace("\n", text).replace(f"two{text}", "two\n")


FORMS = {
    "clean": CLEAN.encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode()),
    "CRLF": ending("\r\n"),
    "CR": ending("\r"),
    "no last newline": CLEAN[:-1],
    "semicolons": parted_by(";"),
    "tabs": parted_by("\t"),
    "comma and space": parted_by(", "),
    "sep=": "sep=|\n" + parted_by("|"),
    "blank rows": "\n" + ending("\n\n,,\n  \n"),
    "title": "Customers\n" + CLEAN,
    "padded title": "Customers,,\n,,\n" + CLEAN,
    "title with a comma": "Customers, by name\n\n" + CLEAN,
    "title over semicolons": "Customers, by name\n" + parted_by(";"),
    "header spelling": CLEAN.replace("id,name,note", " ID ,Name\u00a0,NOTE"),
    "cells kept as text for Excel": CLEAN.replace("\n1,", '\n="1",').replace("\n2,", '\n"=""2""",'),
    "empty last columns": ending(",,\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_rows_of_the_clean_file(write, form):
    source = sources.csv(write(FORMS[form]))
    assert (items(source), source.total()) == (ROWS, 3)


def test_a_header_is_found_in_any_spelling(write):
    [row] = sources.csv(write("First Name,Age\nAnn,3\n"))
    assert (row["First Name"], row.get("AGE"), "Age" in row, "x" in row) == (
        "Ann",
        "3",
        True,
        False,
    )


@pytest.mark.parametrize(
    ("text", "message", "options", "first"),
    [
        ("a,A\n1,2\n", "'a' 2 times.*names=", {"names": ["x", "y"]}, {"x": "1", "y": "2"}),
        (",b,c\n1,2,3\n", "empty header over column 1.*names=", {"names": [*"abc"]}, {"a": "1"}),
        ("a,\n1,2\n", "could be line 1 or line 2", {"header": 1, "names": [*"ab"]}, {"b": "2"}),
        (",land\nAT,Austria\n", "empty header", {"names": [*"ab"]}, {"a": "AT"}),
        (
            "name\nDoe, J\nRoe, R\nCher\n",
            "header=",
            {"header": 1, "delimiter": ";"},
            {"name": "Doe, J"},
        ),
        ("Made by,Ann\n\nid,name\n1,a\n", "line 1 or line 3", {"header": 3}, {"id": "1"}),
        ("Report\n\nemail\na@b.c\n", "line 1 or line 3", {"header": 3}, {"email": "a@b.c"}),
        ("S, J\nR, N\na;b\nx;1,5\ny;2,5\n", "delimiter=", {"delimiter": ";"}, {"b": "1,5"}),
        ("a;b,c\n1;2,3\n", "delimiter=", {"delimiter": ";"}, {"a": "1"}),
        ("x,y\na,b,c\nd,e,f\n", "header=", {"header": 2}, {"a": "d"}),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(write, text, message, options, first):
    with pytest.raises(LazarettoError, match=message):
        list(sources.csv(write(text)))
    assert next(iter(sources.csv(write(text), **options))).items() >= first.items()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("a,b\n", []),
        ("a,b\nx,y,\nz,5,\n", [{"a": "x", "b": "y"}, {"a": "z", "b": "5"}]),
        ("a\nx\ny;z\nw\n", [{"a": "x"}, {"a": "y;z"}, {"a": "w"}]),
        ("a;b\nx;1,5\ny;2,5\n", [{"a": "x", "b": "1,5"}, {"a": "y", "b": "2,5"}]),
        ("a,b\n 007 ,1e3\n", [{"a": " 007 ", "b": "1e3"}]),
        ("a,b\n1," + "x" * 10**6, [{"a": "1", "b": "x" * 10**6}]),
    ],
    ids=lambda each: str(each)[:20],
)
def test_cells_stay_text_in_files_of_any_shape(write, text, expected):
    assert items(sources.csv(write(text))) == expected


def test_a_malformed_row_has_its_line_number_and_the_rows_after_it_are_read(write):
    text = 'a,b\n1,é\n2\n3,x,y\n4,"open\n5,"ok"\na,b\n6,é\n'.encode() + b"7,\x81\n8,ok"
    assert [
        each if isinstance(each, dict) else each[:36]
        for each in items(sources.csv(write(text), encoding="utf-8"))
    ] == [
        {"a": "1", "b": "é"},
        "Line 3 of in.csv has 1 cells, but th",
        "Line 4 of in.csv has 3 cells, but th",
        "Line 5 of in.csv has a stray or uncl",
        {"a": "5", "b": "ok"},
        "Line 7 of in.csv repeats the header,",
        {"a": "6", "b": "é"},
        "Line 9 of in.csv is not valid utf-8.",
        {"a": "8", "b": "ok"},
    ]


def test_a_line_or_row_past_the_limit_is_one_poison_unit(write, monkeypatch):
    monkeypatch.setattr(scanner, "LONGEST_LINE", 50)
    monkeypatch.setattr(rows, "LONGEST_ROW", 20)
    first, long, last = items(sources.lines(write("a\n" + "x" * 500 + "\nb")))
    assert (first, last, "Line 2 of in.csv is longer than the limit" in long) == ("a", "b", True)
    unclosed, *rest = items(sources.csv(write('a,b\n1,"x\n' + "2,y\n" * 10)))
    assert ("within the limit" in unclosed, len(rest)) == (True, 10)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"PK\x03\x04...", "Excel"), (gzip.compress(os.urandom(500))[:-20], "cut-off gzip")],
    ids=["workbook", "gzip"],
)
def test_a_file_that_is_not_text_is_refused(write, content, message):
    with pytest.raises(LazarettoError, match=message):
        list(sources.csv(write(content)))


def test_json_lines(write):
    text = '{"a": "x\u2028y"}\r\n\n[1\nnull\n' + "[" * 10**5 + "\n3"
    good, cut, null, deep, last = items(sources.jsonl(write(text.encode("utf-16"))))
    assert (good, null, last) == ({"a": "x\u2028y"}, None, 3)
    assert cut.startswith("Line 3 of in.csv is not JSON")
    assert "nested more than 200 deep" in deep
    with pytest.raises(LazarettoError, match="not JSON Lines"):
        list(sources.jsonl(write('[\n  {"a": 1}\n]')))


class Sale(BaseModel):
    unit_price: Decimal | None = None
    count: int = 1
    day: date | None = None


@pytest.mark.parametrize(
    ("column", "text", "options", "expected"),
    [
        ("Unit Price", "1.234", {}, Decimal("1.234")),
        ("unit-price", "1,5", {}, Decimal("1.5")),
        ("unit_price", "-1,234.50", {}, Decimal("-1234.50")),
        ("unit_price", "1.234,50", {}, Decimal("1234.50")),
        ("unit_price", "(1,234.50)", {}, Decimal("-1234.50")),
        ("unit_price", "40,25-", {}, Decimal("-40.25")),
        ("unit_price", "1 234", {}, Decimal(1234)),
        ("unit_price", "0,125", {}, Decimal("0.125")),
        ("unit_price", "", {}, None),
        ("unit_price", "1,234", {}, "decimal="),
        ("unit_price", "1.234", {"delimiter": ";"}, "decimal="),
        ("unit_price", "1.234", {"decimal": ","}, Decimal(1234)),
        ("unit_price", "1.5", {"decimal": ","}, "not a number"),
        ("count", "1.000", {}, "decimal="),
        ("count", " ", {}, 1),
        ("count", "many", {}, "does not fit Sale: count"),
        ("day", "2024-01-02", {}, date(2024, 1, 2)),
        ("day", "13.02.2024", {}, date(2024, 2, 13)),
        ("day", "2/13/2024", {}, date(2024, 2, 13)),
        ("day", "Feb 3, 2024", {}, date(2024, 2, 3)),
        ("day", "01/02/2024", {}, "date_format="),
        ("day", "01/02/2024", {"date_format": "%d/%m/%Y"}, date(2024, 2, 1)),
        ("day", "86400", {}, "date_format="),
    ],
)
def test_a_model_types_cells_and_never_guesses(write, column, text, options, expected):
    mark = options.get("delimiter", ",")
    [found] = items(
        sources.csv(write(f'{column}{mark}x\n"{text}"{mark}x\n'), model=Sale, **options)
    )
    if isinstance(expected, str):
        assert found.startswith("Line 2 ")
        assert expected in found
    else:
        assert getattr(found, column.lower().replace(" ", "_").replace("-", "_")) == expected


def test_a_model_finds_its_header_and_keeps_its_own_validators(write):
    class Visit(BaseModel):
        day: date

        @field_validator("day", mode="before")
        @classmethod
        def first_of_the_month(cls, text):
            return date(2024, int(text[:2]), 1)

    [visit] = sources.csv(write("made by,us\nDay,x\n01/02/2024,y\n"), model=Visit)
    assert visit.day == date(2024, 1, 1)
    with pytest.raises(LazarettoError, match="has no column day"):
        list(sources.csv(write("a,b\n1,2\n"), model=Visit))


def test_a_patch_of_a_malformed_row_becomes_the_model(lz, write):
    source = sources.csv(write("count,x\n1,x\nmany,x\n"), model=Sale)
    bench = Bench(lz, lambda job: job.map("m", lambda sale: sale.count, source))
    assert (bench.parked().input, bench.parked().attempts) == ({"count": "many", "x": "x"}, 1)
    bench.queue.patch("job", {"count": 7})
    assert bench.result() == [1, 7]


@pytest.mark.parametrize(
    ("after", "changed", "result"),
    [
        ("a\nb\nfixed\nd\nmore\n", False, "a b fixed d more"),
        ("A\nb\nfixed\nd\n", True, "a b fixed d"),
        ("X\nb\nc\nd\n", True, None),
        ("new\na\nb\nfixed\n", True, "a b fixed"),
        ("b\nfixed\n", True, "a b fixed"),
        ("", True, "a b"),
    ],
)
def test_an_edit_behind_the_cursor_parks_the_job_and_one_ahead_does_not(
    lz, write, after, changed, result
):
    path, keys = write("a\nb\nc\nd\n"), []

    def unit(line):
        if line == "c":
            raise Poison
        keys.append(current_unit().idempotency_key)
        return line

    bench = Bench(lz, lambda job: " ".join(job.map("m", unit, sources.lines(path))), restless=True)
    bench.parked()
    before = path.stat()
    write(after)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    bench.queue.retry("job")
    if changed:
        entry = bench.parked()
        assert (entry.cause, "in.csv has changed. 2 items" in entry.detail) == (
            "source_changed",
            True,
        )
        bench.queue.accept("job")
    assert bench.run().result == result
    assert len(set(keys)) == len(keys)


def test_deferred_rows_can_be_mended_in_the_file(lz, write):
    path = write("a,b\n1,x\n2\n3,x\n4\n5,x\n")
    source = sources.csv(path)
    bench = Bench(lz, lambda job: job.map("m", lambda row: row["a"], source), on_poison="defer")
    assert [entry.unit for entry in bench.run().quarantine] == [2, 4]
    write("a,b\n1,x\n2,mended\n3,x\n4,mended\n5,x\n")
    bench.queue.release("retry", bench.queue.list())
    assert bench.parked().cause == "source_changed"
    bench.queue.accept("job")
    assert bench.result() == [*"12345"]


@pytest.mark.parametrize(("added", "fine"), [("\nc\n", True), ("c\n", False)])
def test_what_is_added_to_a_last_line_without_an_ending_is_noticed(write, added, fine):
    source = sources.lines(write("a\nb"))
    cursor = entries(source)[-1].cursor
    write("a\nb" + added)
    if fine:
        assert [(e.item, e.cursor["spot"][2]) for e in source.read(cursor)] == [("c", 3)]
    else:
        with pytest.raises(sources.SourceChanged):
            list(source.read(cursor))


def test_a_file_that_is_rewritten_while_it_is_read_is_noticed(write):
    lines = iter(sources.lines(write(("old" * 1000 + "\n") * 1000)))
    assert next(lines).startswith("old")
    write(("new" * 1000 + "\n") * 1000)
    with pytest.raises(sources.SourceChanged):
        assert all(line.startswith("old") for line in lines)


def test_a_file_that_grows_while_it_is_read_is_followed(write):
    lines = iter(sources.lines(path := write("a\nb\n")))
    assert next(lines) == "a"
    with path.open("a") as file:
        file.write("c\n")
    assert list(lines) == ["b", "c"]


def test_the_encoding_that_a_poison_line_asks_for_takes_effect_at_the_retry(lz, write):
    path, options = write(b"a\n" + "Kuťka šťastná".encode("cp1250")), {}
    bench = Bench(lz, lambda job: job.map("m", str, sources.lines(path, **options)))
    bench.parked()
    options["encoding"] = "cp1250"
    bench.queue.retry("job")
    assert bench.result() == ["a", "Kuťka šťastná"]


def test_a_patched_row_finds_its_headers_in_any_spelling_too(lz, write):
    source = sources.csv(write("Name,Age\nAnn\n"))
    bench = Bench(lz, lambda job: job.map("m", lambda row: row["Age"], source))
    bench.parked()
    bench.queue.patch("job", {"name": "Ann", "age": "3"})
    assert bench.result() == ["3"]


def test_a_model_takes_any_of_its_aliases_and_leaves_similar_columns_alone(write):
    class Line(BaseModel):
        count: int = Field(validation_alias=AliasChoices("Qty", "Quantity"))
        discount: int

    source = sources.csv(write("Quantity,Discount,Discount %\n1,2,3\n"), model=Line)
    assert [dict(each) for each in source] == [{"count": 1, "discount": 2}]


SPECTRUM = ROOT.parent / "shared/csv-spectrum"


@pytest.mark.skipif(not SPECTRUM.is_dir(), reason="csv-spectrum is not beside the checkout")
@pytest.mark.long
def test_csv_spectrum_with_a_crash_at_every_row(shared):
    jobs = {p: shared.shop.from_source.delay("csv", [str(p)]) for p in SPECTRUM.glob("*.csv")}
    assert jobs
    for path, job in jobs.items():
        rows = json.loads(path.with_suffix(".json").read_text())
        assert job.get(60) == rows, path.name
        assert shared.units(job) == sorted([*range(1, len(rows) + 1)] * 2)
