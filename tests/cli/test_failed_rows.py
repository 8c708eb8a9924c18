"""`failures --rows` gives the failed rows whole, and the same job reads them once corrected."""

import csv
import io
import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from inline import AUTO, Bench, poisoned, throw
from pydantic import BaseModel
from reading import command, csv_rows

from lazaretto import Poison, sources

ESSAY = "long, " * 200
TABLE = [
    ["Day", "Unit Price", "Password", "Note"],
    ["14.03.2024", "1,50", "a1", "fine"],
    ["15.03.2024", "-2,00", "hunter22", f'bad "{ESSAY}"\nZoë'],
    ["soon", "3,00", "c3", "=1+1"],
    ["17.03.2024", "4,00", "d4", "fine"],
]


class Sale(BaseModel):
    day: date
    unit_price: Decimal
    password: str
    note: str


def picky(row):
    return throw(Poison("no good")) if "bad" in str(row) else row


def over(lz, open_source, **options):
    def body(job):
        print("what the job prints")
        return [*job.map("s", picky, open_source(), on_poison="skip", **options)]

    bench = Bench(lz, body)
    bench.run()
    return bench


def rows_of(bench, *options, has_code=True):
    client = bench.client
    bench.client = client if has_code else bench.client_without_code
    done = command(bench, "failures", "job", "--rows", *options)
    bench.client = client
    if done.exception:
        raise done.exception
    return done.stdout_bytes


@pytest.mark.parametrize("has_code", [True, False])
@pytest.mark.parametrize("options", [{}, AUTO, {"shards": 2}, {"key": lambda s: s.password}])
def test_rows_of_a_csv_file_come_as_they_were_and_go_back_in(lz, write, options, has_code):
    csv.writer(text := io.StringIO(), delimiter=";").writerows([["Sales"], *TABLE, ["Sum", "6,50"]])
    path = write(text.getvalue().encode("cp1252"))
    how = {"encoding": "cp1252", "header": 2, "footer": 1, "decimal": ",", "model": Sale}
    data = rows_of(over(lz, lambda: sources.csv(path, **how), **options), has_code=has_code)
    header, first, second = csv.reader(
        io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter=";"
    )
    assert (header, first) == ([*TABLE[0], "lazaretto_error"], [*TABLE[2], "Poison: no good"])
    assert (second[:4], "'soon'" in second[4]) == ([*TABLE[3][:3], "'=1+1"], True)
    corrected = write(
        data.replace(b"bad", b"good").replace(b"\nsoon", b"\n16.03.2024"), "again.csv"
    )
    assert [
        (each.day.day, each.unit_price, each.note) for each in sources.csv(corrected, **how)
    ] == [
        (15, Decimal("-2.00"), f'good "{ESSAY}"\nZoë'),
        (16, Decimal("3.00"), "=1+1"),
    ]


def test_malformed_rows_and_totals_stay_poison_until_they_are_corrected(lz, write):
    path = write('id,name\n1,Ann\n2,Lee, Bob\n3\n="004",bad\n5,Di\n6,Ed\nTotal,\n')
    table = [
        *csv.reader(io.StringIO(rows_of(over(lz, lambda: sources.csv(path))).decode("utf-8-sig")))
    ]

    def fed_back():
        """A spreadsheet saves all rows at one width."""
        csv.writer(text := io.StringIO()).writerows([*row, ""][:4] for row in table)
        return [
            entry.fault is None and entry.item
            for entry in sources.csv(write(text.getvalue())).read(None)
        ]

    assert fed_back() == [False, False, {"id": "004", "name": "bad"}, False]
    table[1][1:] = "Lee, Bob", table[1][2]
    table[2][1] = "Cy"
    assert fed_back()[:2] == [{"id": "2", "name": "Lee, Bob"}, {"id": "3", "name": "Cy"}]


def test_a_first_row_that_parks_the_job_is_read_through_its_code(lz, write):
    path = write(f'Id,Note\n1,"{ESSAY}"\n')
    (bench := Bench(lz, lambda job: job.map("s", poisoned, sources.csv(path)))).parked()
    assert csv_rows(rows_of(bench)) == [{"Id": "1", "Note": ESSAY, "lazaretto_error": "Poison: no"}]
    with pytest.raises(Exception, match="-A APP"):
        rows_of(bench, has_code=False)


def test_json_lines_keep_their_text(lz, write):
    path = write('{"a": 1}\n{"price": 25.10, "note": "bad"}\n{"a": \n', "in.jsonl")
    data = rows_of(over(lz, lambda: sources.jsonl(path)), has_code=False)
    assert data == b'{"price": 25.10, "note": "bad", "lazaretto_error": "Poison: no good"}\n{"a":\n'
    assert next(iter(sources.jsonl(write(data)))) == {"price": 25.1, "note": "bad"}


def test_parquet_keeps_its_types(lz, tmp_path):
    rows = [{"day": date(2024, 1, n), "note": note} for n, note in enumerate(["a", "bad"], 1)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "in.parquet")
    path.write_bytes(rows_of(over(lz, lambda: sources.parquet(path)), has_code=False))
    assert pq.read_table(path)["lazaretto_error"].to_pylist() == ["Poison: no good"]
    assert [*sources.parquet(path)] == rows[1:]


def test_rows_that_the_job_makes_come_as_a_table(lz):
    rows = [{"n": 1}, {"n": 2, "on": date(2024, 1, 2), "token": "abcdef", "note": f"bad {ESSAY}"}]
    bench = over(lz, lambda: iter(rows), key=lambda row: row["n"])
    whole = rows[1] | {"on": "2024-01-02", "lazaretto_error": "Poison: no good"}
    assert json.loads(rows_of(bench, "--format", "jsonl")) == whole
    assert csv_rows(rows_of(bench)) == [whole | {"n": "2"}]


def test_a_row_that_is_gone_is_never_given_in_part(lz, write):
    path = write(f'id,note\n1,a\n2,"bad {ESSAY}"\n')
    bench = over(lz, lambda: sources.csv(path))
    write("id,note\n1,a\n2,another\n")
    with pytest.raises(Exception, match="no longer has them"):
        rows_of(bench)


def test_one_of_several_stages_has_to_be_named(lz):
    def body(job):
        return [len(job.map(name, picky, [f"bad {name}"], on_poison="skip")) for name in "ab"]

    (bench := Bench(lz, body)).run()
    with pytest.raises(Exception, match="Name one of them: a, b"):
        rows_of(bench)
    assert csv_rows(rows_of(bench, "--stage", "b"))[0]["item"] == "bad b"
