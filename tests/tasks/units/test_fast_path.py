"""Rows that travel in blocks and calls that share a checkpoint give what a plain loop gives."""

import csv
import gzip
import io
import json
import time
from collections import Counter
from contextvars import ContextVar
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa
from inline import AUTO, Bench, mapping
from pydantic import BaseModel

from lazaretto import Poison, current_unit, sources

MODES = pytest.mark.parametrize(
    "mode",
    [AUTO, AUTO | {"concurrency": 4}, {"batch_size": 70}],
    ids=["auto", "threads", "batches"],
)
ODD = ['say "no"', "two\nlines", "a,b", "Tromsø", "", " padded ", "\u2028", "x" * 5000, "cr\r\nlf"]
ROWS = [
    {"id": str(n), "note": ODD[n // 97 % len(ODD)] if n % 97 == 0 else f"note {n}"}
    for n in range(1, 1201)
]


class Note(BaseModel):
    id: int
    note: str


def csv_file(folder, name="rows.csv", **style):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["id", "note"], **style)
    writer.writeheader()
    writer.writerows(ROWS)
    data = text.getvalue().encode()
    (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return folder / name


def jsonl(folder):
    lines = (
        json.dumps(row, ensure_ascii=False) + "\n" * (1 + (n % 300 == 0))
        for n, row in enumerate(ROWS)
    )
    (folder / "rows.jsonl").write_text("".join(lines))
    return sources.jsonl(folder / "rows.jsonl")


def parquet(folder):
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "rows.parquet", row_group_size=500)
    return sources.parquet(folder / "rows.parquet")


def sql(folder):
    with sa.create_engine(url := f"sqlite:///{folder}/db").begin() as connection:
        connection.execute(sa.text("CREATE TABLE t (n integer PRIMARY KEY, id text, note text)"))
        connection.execute(sa.text("INSERT INTO t VALUES (:id, :id, :note)"), ROWS)
    return sources.sql(url, "SELECT * FROM t", order_by="n")


FILES = {
    "csv": lambda folder: sources.csv(csv_file(folder)),
    "quoted": lambda folder: sources.csv(csv_file(folder, quoting=csv.QUOTE_ALL)),
    "gzip": lambda folder: sources.csv(csv_file(folder, "rows.csv.gz", lineterminator="\n")),
    "model": lambda folder: sources.csv(csv_file(folder), model=Note),
    "jsonl": jsonl,
    "parquet": parquet,
    "sql": sql,
}
INPUTS = FILES | {"list": lambda folder: [dict(row) for row in ROWS]}
EXPECTED = [[row["id"], [row["id"], row["note"]]] for row in ROWS]


def fields(row):
    values = vars(row) if isinstance(row, Note) else row
    return [str(values["id"]), values["note"]]


def pairs(result):
    return [[*pair] for pair in result]


@MODES
@pytest.mark.parametrize("kind", INPUTS)
def test_a_failed_unit_gets_its_row_again_as_the_source_gave_it(lz, tmp_path, kind, mode):
    failed = set()

    def spoil(row):
        found = fields(row)
        (vars(row) if isinstance(row, Note) else row)["note"] = "spoiled"
        if int(found[0]) % 250 == 0 and found[0] not in failed:
            failed.add(found[0])
            raise ValueError("once")
        return found

    assert pairs(mapping(lz, spoil, INPUTS[kind](tmp_path), **mode).result()) == EXPECTED
    assert len(failed) == 4


@pytest.mark.parametrize("kind", INPUTS)
def test_a_resume_after_every_batch_runs_each_row_once(lz, tmp_path, kind):
    seen = []

    def note(row):
        seen.append(fields(row)[0])
        return fields(row)

    bench = mapping(lz, note, INPUTS[kind](tmp_path), restless=True, batch_size=73)
    assert pairs(bench.result()) == EXPECTED
    assert seen == [row["id"] for row in ROWS]
    assert bench.kinds().count("claimed") > 16


@pytest.mark.parametrize("kind", FILES)
def test_a_cursor_from_within_a_block_leads_to_the_rest(tmp_path, kind):
    source = FILES[kind](tmp_path)
    found = [*source.read(None)]
    for done in range(1, len(found), 48):
        rest = source.read(json.loads(json.dumps(found[done - 1].cursor)))
        assert [[each.key, fields(each.item)] for each in rest] == EXPECTED[done:]


@MODES
def test_a_malformed_row_among_ordinary_ones_is_the_only_one_left_out(lz, tmp_path, mode):
    lines = [f"{n},note\n" if n % 333 else f"{n},note,surplus\n" for n in range(1, 1001)]
    (path := tmp_path / "rows.csv").write_text("".join(["id,note\n", *lines]))
    bench = mapping(lz, fields, sources.csv(path), on_poison="skip", **mode)
    assert [key for key, _ in bench.result()] == [str(n) for n in range(1, 1001) if n % 333]
    assert sorted(entry.unit for entry in bench.queue.list()) == [333, 666, 999]


@MODES
def test_a_key_that_was_seen_many_blocks_ago_is_still_a_repeat(lz, mode):
    names = [f"name {n}" for n in range(900)]
    bench = mapping(lz, len, [*names, names[3], "last"], key=str, on_poison="skip", **mode)
    assert [key for key, _ in bench.result()] == [*names, "last"]
    assert [entry.unit for entry in bench.queue.list()] == [901]


def test_an_iterator_is_read_no_sooner_than_a_plain_loop_reads_it(lz):
    def one_dict():
        row = {}
        for number in range(500):
            row["n"] = number
            yield row

    def body(job):
        groups = (group for _, group in groupby(range(1500), lambda n: n // 3))
        return [
            [*job.map("same", lambda row: row["n"], one_dict(), **AUTO)],
            [*job.map("groups", lambda group: [*group], groups, **AUTO)],
        ]

    assert Bench(lz, body).result() == [
        [*range(500)],
        [[n, n + 1, n + 2] for n in range(0, 1500, 3)],
    ]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_each_unit_is_told_the_same_of_itself_as_when_it_is_saved_alone(lz, concurrency):
    def describe(number):
        unit = current_unit() if number % 3 else None
        return unit and [unit.number, unit.key, unit.attempt, unit.idempotency_key]

    alone = mapping(lz, describe, range(400)).result()
    lz.app.tasks.unregister(next(name for name in lz.app.tasks if name.endswith(".job")))
    assert mapping(lz, describe, range(400), concurrency=concurrency, **AUTO).result() == alone


def test_quick_calls_on_threads_share_no_context_variable(lz):
    variable = ContextVar("left over", default=None)

    def leave(number):
        found = variable.get()
        variable.set(number)
        return found

    result = mapping(lz, leave, range(2000), concurrency=4, **AUTO).result()
    assert [output for _, output in result] == [None] * 2000


def test_quick_calls_go_on_beside_a_slow_one_and_beside_failures(lz):
    calls = Counter()

    def unit(number):
        calls[number] += 1
        if number == 300:
            deadline = time.monotonic() + 30
            while not calls[600]:
                assert time.monotonic() < deadline
                time.sleep(0.001)
        if number % 401 == 0:
            raise Poison("no")
        return number

    numbers = range(1, 2001)
    bench = mapping(lz, unit, numbers, concurrency=4, on_poison="skip", **AUTO)
    assert [output for _, output in bench.result()] == [n for n in numbers if n % 401]
    assert calls == Counter(numbers)


@MODES
def test_a_secret_of_a_row_in_a_block_is_masked_in_its_error(lz, mode):
    def log_in(row):
        if row["n"] == 150:
            raise Poison(f"{row['password']} is wrong")

    rows = [{"n": n, "password": f"hunter-{n}-x"} for n in range(300)]
    bench = mapping(lz, log_in, rows, **mode)
    assert "is wrong" in bench.parked().detail
    assert "hunter" not in str(bench.records())


OVERLAPPING = [{"concurrency": 4}, AUTO | {"concurrency": 4}, {"batch_size": 4}]


def refilled(mended=()):
    row = {}
    for number in range(8):
        row["n"] = number
        yield dict(row) if mended else row


def map_in(job, mode, fn, items):
    unit = (lambda batch: [*map(fn, batch)]) if "batch_size" in mode else fn
    return [*job.map("s", unit, items, **mode)]


@pytest.mark.parametrize("key", [None, lambda row: row["n"]], ids=["positions", "key"])
@pytest.mark.parametrize("mode", OVERLAPPING, ids=str)
def test_units_that_would_share_one_refilled_dict_are_refused_and_none_is_saved(lz, mode, key):
    mended = []

    def slowly(row):
        time.sleep(0.01)
        return row["n"]

    bench = Bench(lz, lambda job: map_in(job, mode | {"key": key}, slowly, refilled(mended)))
    bench.parked()
    assert "Yield a new object" in bench.queue.list()[0].detail
    mended.append(True)
    bench.queue.retry("job")
    assert bench.result() == [*range(8)]


def test_a_deferred_unit_is_found_again_in_a_generator_that_refills_one_dict(lz):
    bad = {3}

    def check(row):
        if row["n"] in bad:
            raise Poison("not yet")
        return row["n"]

    bench = Bench(lz, lambda job: map_in(job, {"on_poison": "defer"}, check, refilled()))
    bench.parked()
    bad.clear()
    bench.queue.retry("job")
    assert bench.result() == [*range(8)]


@pytest.mark.parametrize("mode", [{}, AUTO, *OVERLAPPING], ids=str)
def test_what_units_add_to_their_list_is_run_or_else_refused(lz, mode):
    def body(job):
        todo = [0]

        def follow(number):
            time.sleep(0.02)
            todo.extend([number + 1] * (number < 9))
            return number

        return map_in(job, mode, follow, todo)

    bench = Bench(lz, body)
    if bench.run().state == "succeeded":
        assert bench.result() == [*range(10)]
    else:
        assert mode in OVERLAPPING
        assert "has grown" in bench.queue.list()[0].detail
