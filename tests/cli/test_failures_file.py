"""`lazaretto failures`, read back by `csv.reader`."""

import codecs
import json
from datetime import date
from decimal import Decimal

import pytest
from inline import AUTO, Bench, flaky, mapping, poisoned, throw
from reading import command, csv_rows, keys_read

from lazaretto import Fail, Poison, sources
from lazaretto.operations.exports.failures import has_own_failed_units


def failures(bench, job_id="job"):
    done = command(bench, "failures", job_id)
    assert done.exit_code == 0, done.exception
    return csv_rows(done.stdout_bytes)


def told(bench, job_id="job"):
    """Each unit's item is its number, and its error names that."""
    rows = failures(bench, job_id)
    for row in rows:
        assert row["number"] == row["key"] == row["input"]
        assert row["error"].endswith(f"bad {row['number']}")
    return [(int(row["number"]), row["status"]) for row in rows]


def failing(lz, bad, count=12, **options):
    def unit(n):
        return throw(Poison(f"bad {n}")) if n in bad else n

    return mapping(lz, unit, range(1, count + 1), **options)


@pytest.fixture(params=[{}, AUTO, {"concurrency": 3}, {"batch_size": 4}, {"shards": 2}], ids=str)
def options(request):
    return request.param


def test_deferred_units_through_their_triage_and_a_cancel(lz, options):
    bad = {2, 5, 7, 9}
    (bench := failing(lz, bad, on_poison="defer", **options)).run()
    assert told(bench) == [(n, "deferred") for n in (2, 5, 7, 9)]
    bad.remove(5)
    bench.queue.skip("job", unit=2)
    bench.queue.retry("job", unit=5)
    bench.queue.supply("job", 0, unit=7)
    assert told(bench) == [(2, "skipped"), (5, "retrying"), (7, "retrying"), (9, "deferred")]
    bench.run()
    assert told(bench) == [(2, "skipped"), (9, "deferred")]
    bench.jobs.cancel("job")
    assert bench.run().state == "cancelled"
    assert told(bench) == [(2, "skipped"), (9, "failed")]


def test_skipped_units_stay_when_dismissed_forked_or_redone(lz, options):
    bad = {3, 8}
    (bench := failing(lz, bad, on_poison="skip", **options)).result()
    bench.queue.dismiss("job", unit=3)
    assert told(bench) == [(3, "skipped"), (8, "skipped")]
    assert told(bench, bench.jobs.fork("job", "s", unit=6)) == [(3, "skipped")]
    bad.remove(8)
    bench.run(redo := bench.jobs.redo("job", "s", keys=["8"]))
    assert told(bench, redo) == [(3, "skipped")]
    assert told(bench) == [(3, "skipped"), (8, "redone")]


def test_a_parked_unit_is_gone_after_a_restart_that_gets_past_it(lz):
    bad = {1, 4}
    (bench := failing(lz, bad)).parked()
    assert told(bench) == [(1, "parked")]
    bench.queue.skip("job")
    bench.parked()
    assert told(bench) == [(1, "skipped"), (4, "parked")]
    bad.clear()
    bench.queue.restart("job")
    bench.result()
    assert told(bench) == []


def test_a_unit_that_failed_its_job_is_listed_once(lz, options):
    bench = failing(lz, {6}, on_poison="raise", **options)
    assert bench.run().state == "failed"
    assert told(bench) == [(6, "failed")]
    assert has_own_failed_units(bench.log())


def test_a_unit_that_succeeds_at_its_second_attempt_is_not_listed(lz, options):
    (bench := mapping(lz, flaky(2), range(9), **options)).result()
    done = command(bench, "failures", "job", "--json")
    assert (json.loads(done.stdout), done.stderr) == ([], "Job job has no failed units.\n")
    assert not has_own_failed_units(bench.log())


def test_units_of_children_are_listed_under_their_own_jobs(lz):
    @lz.job
    def child(job, order):
        if order["n"] == 3:
            raise Fail("no such order")
        job.map("lines", poisoned, [order["n"]], on_poison="skip")

    orders = [{"n": n, "token": "abcdef"} for n in (1, 2, 3)]
    bench = Bench(lz, lambda job: [*job.delegate_map("orders", child, orders)])
    bench.run()
    own, *others = failures(bench)
    assert (own["job"], json.loads(own["input"])) == ("job", {"n": 3, "token": "***"})
    assert "no such order" in own["error"]
    assert [(row["stage"], row["input"]) for row in others] == [("lines", "1"), ("lines", "2")]
    assert [bench.jobs.show(row["job"]).args[0]["n"] for row in others] == [1, 2]


def test_cells_stay_text_secrets_are_masked_and_what_is_shortened_says_so(lz):
    items = ["=cmd|' /C calc'!A0", "\t@x", 'Zoë 東京,"b"\r\n', {"password": "hunter22"}, "x" * 900]
    keys = iter(["+1", "-2", "https://ann:swordfish@shop/3", "4", "5"])
    unit = lambda item: throw(ValueError(item))  # noqa: E731
    options = {"key": lambda _: next(keys), "on_poison": "skip", "max_attempts": 1}
    (bench := Bench(lz, lambda job: len(job.map("=s", unit, items, **options)))).result()
    data = command(bench, "failures", "job").stdout_bytes
    assert data.startswith(codecs.BOM_UTF8)
    assert b"hunter22" not in data
    assert b"swordfish" not in data
    rows = csv_rows(data)
    cells = (cell for row in rows for cell in row.values() if cell != "-2")
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    shown = [f"'{items[0]}", f"'{items[1]}", items[2], '{"password": "***"}']
    assert [row["input"] for row in rows] == [*shown, f"{'x' * 500}... (900 characters)"]
    assert [row["input_shortened"] for row in rows] == [*["false"] * 3, "true", "true"]
    lines = command(bench, "failures", "job", "--format", "jsonl").stdout.splitlines()
    assert [json.loads(line)["input"] for line in lines[:3]] == items[:3]
    assert json.loads(command(bench, "failures", "job", "--json").stdout) == [
        *map(json.loads, lines)
    ]


@pytest.mark.parametrize(
    ("item", "shown", "is_shortened"),
    [
        (
            {"on": date(2024, 3, 9), "sum": Decimal("1.10")},
            {"on": "2024-03-09", "sum": "1.10"},
            False,
        ),
        ("<b>x</b> *** f(x)", "<b>x</b> *** f(x)", False),
        ({"url": "https://a:pass@b"}, {"url": "https://a:***@b"}, True),
        (b"ab", "b'ab' (2 bytes)", True),
        (range(3), "range(0, 3)", True),
    ],
)
def test_the_flag_says_whether_the_input_is_whole(lz, item, shown, is_shortened):
    (bench := mapping(lz, poisoned, [item])).parked()
    [row] = json.loads(command(bench, "failures", "job", "--json").stdout)
    assert (row["input"], row["input_shortened"]) == (shown, is_shortened)


def test_a_malformed_row_is_given_as_it_was_read(lz, write):
    path = write("name,city\nAnn,Bern\nBob,Biel,extra\nCy,Chur\n")
    (bench := mapping(lz, dict, sources.csv(path), on_poison="skip")).result()
    [row] = failures(bench)
    assert all(cell in row["input"] for cell in ("Bob", "Biel", "extra"))


@pytest.mark.long
def test_many_failures_do_not_cost_a_request_each(lz):
    bad = {*range(2, 6001, 2)}
    (bench := failing(lz, bad, 6000, on_poison="skip", max_poisoned=10**6, **AUTO)).run()
    with keys_read(bench.store) as for_the_state:
        bench.catalog.view("job")
    with keys_read(bench.store) as asked:
        assert told(bench) == [(n, "skipped") for n in sorted(bad)]
    assert len(asked) - len(for_the_state) < len(bad) / 10
