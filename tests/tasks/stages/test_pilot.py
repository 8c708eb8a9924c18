"""A pilot runs exactly its units, under any other options, and nothing runs twice."""

import csv
import gzip
import json
import sqlite3
from contextlib import closing
from random import Random

import pytest
from inline import AUTO, Bench, as_job, throw

from lazaretto import Cost, Limit, Poison, current_unit, sources
from lazaretto.errors import Refused, UsageError
from lazaretto.model import events as ev
from lazaretto.operations.reports.job import JobView
from lazaretto.testing import check_resumes, run_job

MODES = [
    *({}, AUTO, {"concurrency": 4}, {"batch_size": 4}, {"batch_size": 3, "concurrency": 3}),
    *({"shards": 3}, {"shards": 2, **AUTO}, {"reuse": "r"}, {"key": str}, {"idempotent": False}),
    {"limit": Limit("api", concurrent=2), "concurrency": 3},
]
ALL = [*range(1, 61)]


def piloting(lz, items=lambda: ALL, fn=lambda n: n, *, job=None, restless=False, **options):
    def one(item):
        bench.calls.append(item)
        return fn(item)

    unit = (lambda batch: [*map(one, batch)]) if "batch_size" in options else one
    bench = Bench(
        lz, lambda j: [*j.map("s", unit, items(), **options)], restless=restless, **job or {}
    )
    bench.calls = []
    return bench


def called_with_pilot(bench, units):
    bench.catalog.create(ev.Created(id="piloted", task=bench.task.name, pilot=units), "test")
    return bench.run("piloted")


@pytest.mark.parametrize("restless", [False, True])
@pytest.mark.parametrize("items", [lambda: ALL, lambda: iter(ALL)], ids=["list", "iterator"])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_exactly_its_units_run_and_then_the_rest_once(lz, mode, items, restless):
    bench = piloting(lz, items, pilot=7, restless=restless, **mode)
    report = bench.run()
    assert (report.state, report.units_done, report.forecast.pilot) == ("paused", 7, 7)
    assert sorted(bench.calls) == ALL[:7]
    bench.jobs.resume("job", pilot=10)
    report = bench.run()
    assert (report.state, report.forecast.pilot, sorted(bench.calls)) == ("paused", 17, ALL[:17])
    bench.jobs.resume("job")
    report = bench.run()
    assert (report.result, report.forecast, sorted(bench.calls)) == (ALL, None, ALL)


@pytest.mark.parametrize("size", [60, 61])
@pytest.mark.parametrize("mode", [{}, {"shards": 2}])
def test_a_map_that_has_no_more_than_the_pilot_just_finishes(lz, size, mode):
    assert piloting(lz, pilot=size, **mode).result() == ALL


@pytest.mark.parametrize("size", [1, 59])
def test_shards_that_have_no_share_or_no_more_are_no_trouble(lz, size):
    bench = piloting(lz, fn=spending, pilot=size, shards=3)
    assert (bench.run().forecast.usd.expected, sorted(bench.calls)) == (60, ALL[:size])
    bench.jobs.resume("job")
    assert (bench.result(), sorted(bench.calls)) == (ALL, ALL)


def test_the_pilot_of_a_call_is_for_its_first_map_that_has_more(lz):
    calls = []

    def body(job):
        job.step("before", int)
        job.map("few", calls.append, ["a", "b"])
        job.map("many", calls.append, range(9))
        return len(job.map("later", calls.append, range(20)))

    bench = Bench(lz, body)
    assert called_with_pilot(bench, 3).forecast.stage == "many"
    assert calls == ["a", "b", 0, 1, 2]
    bench.jobs.resume("piloted")
    assert bench.run("piloted").result == 20


@pytest.mark.parametrize("mode", [{}, AUTO, {"batch_size": 4}, {"concurrency": 3}, {"shards": 2}])
def test_failures_count_as_units_and_are_forecast(lz, mode):
    def unit(number):
        return throw(Poison("no")) if number % 5 == 0 else number

    options = {"on_poison": "skip", "cost": Cost(usd=0.5), "max_poisoned": 50}
    bench = piloting(lz, lambda: range(1, 201), unit, pilot=20, **options, **mode)
    report = bench.run()
    assert ({*bench.calls}, len(report.quarantine)) == ({*ALL[:20]}, 4)
    found = report.forecast
    assert (found.units, found.is_estimate, found.failures.expected) == (200, False, 40)
    bench.jobs.resume("job")
    report = bench.run()
    assert found.usd.low <= report.usd <= found.usd.high
    assert found.failures.low < 40 < found.failures.high


def test_a_unit_that_parks_the_pilot_is_retried_within_it(lz):
    bad = {3}
    bench = piloting(lz, fn=lambda n: throw(Poison("no")) if n in bad else n, pilot=5)
    assert bench.parked().unit == 3
    bad.clear()
    bench.queue.retry("job")
    assert (bench.run().state, bench.calls) == ("paused", [1, 2, 3, 3, 4, 5])


def spending(number):
    current_unit().spent(usd=1)
    return number


def test_it_warns_of_the_budget_and_goes_on_with_another(lz):
    bench = piloting(lz, fn=spending, pilot=5, job={"max_cost_usd": 20})
    found = bench.run().forecast
    assert found.usd.expected == 60
    assert "is above the job's budget, of which $15.00 is left" in found.warning
    bench.jobs.resume("job", budget=40)
    report = bench.run()
    assert (report.state, report.units_done, report.forecast) == ("paused", 45, None)
    with pytest.raises(Refused, match="not paused after a pilot"):
        bench.jobs.resume("job", pilot=5)


def test_an_ordinary_pause_and_resume_do_not_end_the_pilot(lz):
    bench = piloting(lz, pilot=5)
    bench.jobs.pause("job")
    bench.jobs.resume("job")
    assert (bench.run().state, bench.calls) == ("paused", ALL[:5])


def test_the_time_follows_the_rate_of_a_limit(lz):
    bench = piloting(lz, lambda: range(3600), pilot=3, limit=Limit("api", rate="60/m"))
    assert bench.run().forecast.seconds.expected == pytest.approx(3600, rel=0.01)


def test_a_pilot_that_fills_no_batch_allows_for_a_price_for_each_call(lz):
    def call(numbers):
        current_unit().spent(usd=1)

    bench = Bench(lz, lambda job: len(job.map("s", call, range(5020), batch_size=500, pilot=20)))
    found = bench.run().forecast
    bench.jobs.resume("job")
    assert found.usd.low <= bench.run().usd == 11 <= found.usd.high
    assert "did not fill a batch" in found.note


def test_units_that_were_reused_are_forecast_at_what_they_once_cost(lz):
    items = ALL[:10]
    bench = Bench(lz, lambda job: len(job.map("s", spending, items, reuse="r")), max_cost_usd=20)
    bench.result()
    items += ALL[10:]
    found = called_with_pilot(bench, 10).forecast
    assert (found.usd.low, found.usd.expected) == (0, 50)
    assert ("10 were reused" in found.note, "is above" in found.warning) == (True, True)


@pytest.mark.parametrize("mode", [{}, AUTO, {"batch_size": 4}, {"concurrency": 4}, {"shards": 2}])
def test_ten_outputs_stand_beside_their_inputs_though_some_units_have_failed(lz, mode):
    def unit(number):
        return throw(Poison("no")) if number in (2, 3) else -number

    bench = piloting(lz, fn=unit, pilot=20, on_poison="skip", **mode)
    bench.run()
    shown = JobView(bench.client, "job").pilot.outputs
    assert [(int(each.input), int(each.output)) for each in shown] == [
        (e.unit, -e.unit) for e in shown
    ]
    assert (len(shown), shown[1].unit) == (10, 4)


def forecast_over(lz, source):
    return piloting(lz, lambda: source, lambda row: 1, pilot=5).run().forecast


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz", "rows.jsonl"])
@pytest.mark.parametrize("counted", [2**18, 2**24])
def test_the_rows_of_a_large_file_are_estimated(lz, tmp_path, monkeypatch, name, counted):
    monkeypatch.setattr("lazaretto.sources.text.source._COUNTED_FOR_FORECAST", counted)
    random = Random(1)
    # Later rows are longer, so the first alone would mislead.
    rows = [[n, "a\nb" + "x" * random.randrange(1 + n // 600)] for n in range(90_000)]
    with (gzip.open if name.endswith("gz") else open)(tmp_path / name, "wt", newline="") as file:
        if "csv" in name:
            csv.writer(file).writerows([["id", "text"], *rows])
        else:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
    found = forecast_over(lz, (sources.csv if "csv" in name else sources.jsonl)(tmp_path / name))
    assert (found.units, found.is_estimate) == (
        pytest.approx(90_000, rel=0.08 * (counted < 2**24)),
        True,
    )


def test_the_rows_of_a_large_query_are_counted(lz, tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db, db:
        db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY)")
        db.executemany("INSERT INTO t VALUES (?)", ([n] for n in range(250_000)))
    rows = sources.sql(f"sqlite:///{tmp_path}/db", "SELECT id FROM t", order_by="id")
    assert forecast_over(lz, rows).units == 250_000


def test_a_generator_is_forecast_for_each_thousand(lz):
    found = piloting(lz, lambda: iter(ALL), spending, pilot=5).run().forecast
    assert (found.units, found.usd.expected) == (None, 1000)


@pytest.mark.parametrize("size", [0, -1, 2.5, "5", True, 100_001])
def test_a_size_that_is_no_count_is_refused(lz, size):
    assert "pilot" in piloting(lz, pilot=size).parked().detail
    with pytest.raises(UsageError, match="A pilot must have from 1 to 100,000 units"):
        as_job(lz, len, name="other").apply_async(pilot=size)


def test_a_step_has_no_pilot(lz):
    assert "pilot" in Bench(lz, lambda job: job.step("s", int, pilot=1)).parked().detail


def test_a_delegation_starts_no_child_before_the_resume(lz):
    calls = []

    @lz.job
    def child(job, number):
        return job.step("s", lambda: calls.append(number) or number)

    bench = Bench(lz, lambda job: [*job.delegate_map("s", child, ([n] for n in range(5)))])
    report = called_with_pilot(bench, 2)
    assert (report.state, calls) == ("paused", [])
    with pytest.raises(Refused, match="cannot have a further one"):
        bench.jobs.resume("piloted", pilot=2)
    bench.jobs.resume("piloted")
    assert len(bench.run("piloted").result) == 5


def test_the_test_helpers_show_the_pause_and_go_past_it(lz):
    job = as_job(lz, lambda job: sum(job.map("s", abs, range(6), pilot=2)))
    assert run_job(job).state == "paused"
    assert check_resumes(job).result == 15
