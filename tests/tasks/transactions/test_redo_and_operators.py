"""What operators do to a job whose database is ahead of its log."""

from itertools import count

import pytest
from bank import add_one
from inline import AUTO, Bench, throw
from servers import wait_for

from lazaretto import Poison, sources
from lazaretto.errors import Refused
from lazaretto.model import events as ev
from lazaretto.tasks.run.hooks import Hooks

ALL = [*range(1, 61)]


class Vanishing(Hooks):
    """Ends its run before a unit, and writes nothing more, as a worker that is lost."""

    def __init__(self, before):
        super().__init__()
        self._before = before

    def started(self, owned):
        self._owned = owned

    def interruption(self, before):
        if before.unit >= self._before:
            self._owned.suspend(None)


def left_behind(lz, bank, before=21, fn=add_one, **given):
    """Return a job whose worker was lost, with commits that its log lacks, and its options."""
    options = {"transaction": bank.engine, **given}

    def body(job):
        rows = sources.sql(bank.engine, "SELECT id FROM accounts", order_by="id")
        return [*job.map(options.get("name", "s"), fn, rows, **without_name())]

    def without_name():
        return {name: value for name, value in options.items() if name != "name"}

    bench = Bench(lz, body)
    lose_run(bench, "job", before)
    assert bench.jobs.show("job").units_done < sum(bank.balances())
    return bench, options


def lose_run(bench, job_id, before):
    log = bench.client.definitions.load_log(bench.store, job_id, "test")
    bench.task._definition.run_here(log, Vanishing(before))
    log.append(ev.Requeued(why="its worker was lost", suspect=True, died=True, lost=True))


@pytest.mark.parametrize("mode", [{}, AUTO, {"concurrency": 4}])
def test_a_cancel_copies_the_commits_and_a_redo_runs_only_the_rest(lz, pg, mode):
    bench, _ = left_behind(lz, pg, **mode)
    committed = sum(pg.balances())
    bench.jobs.cancel("job")
    redo = bench.jobs.redo("job")
    report = bench.run()
    assert (report.state, report.units_done, pg.our_rows()) == ("cancelled", committed, 0)
    assert sum(pg.balances()) == committed
    assert bench.run(redo).result == ALL
    assert pg.balances() == [1] * 60


@pytest.mark.parametrize(
    ("mode", "crash"), [({"shards": 2}, 0), *(({"concurrency": 4}, at) for at in (0, 19, 24, 45))]
)
def test_a_redo_keeps_the_outputs_of_rows_that_have_left_the_query(lz, pg, mode, crash):
    bad = {20}

    def credit(row, connection):
        if row["id"] in bad:
            wait_for(lambda: "shards" in mode or pg.balances()[21])
            raise Poison("no")
        return add_one(row, connection)

    def body(job):
        rows = sources.sql(pg.engine, "SELECT id FROM accounts WHERE balance = 0", order_by="id")
        return [*job.map("s", credit, rows, transaction=pg.engine, **mode)]

    bench = Bench(lz, body)
    bench.run()
    bench.jobs.cancel("job")
    assert (bench.run().state, pg.balances()[19], max(pg.balances()[20:])) == ("cancelled", 0, 1)
    bad.clear()
    redo = bench.jobs.redo("job")
    if crash:
        lose_run(bench, redo, before=crash)
    result = bench.run(redo).result
    assert (sorted(result) if "shards" in mode else result) == ALL
    assert pg.balances() == [1] * 60


def test_a_redo_asks_if_the_commits_could_not_be_copied(lz, lite):
    bench, options = left_behind(lz, lite)
    options["transaction"] = "sqlite:////no/such/folder/db"
    bench.jobs.cancel("job")
    assert bench.run().state == "cancelled"
    assert bench.kinds()[-1] == "delivered"
    options["transaction"] = lite.engine
    [entry] = bench.run(bench.jobs.redo("job")).quarantine
    assert "may lack the last units that it committed" in entry.detail
    assert sum(lite.balances()) == 20


@pytest.mark.parametrize(
    ("deploy", "words"),
    [({"transaction": None}, "Put the option back"), ({"name": "new"}, 'has run as stage "s"')],
)
def test_a_deploy_that_would_lose_the_commits_parks_the_job(lz, lite, deploy, words):
    bench, options = left_behind(lz, lite)
    options |= deploy
    assert words in bench.parked().detail
    options |= {"transaction": lite.engine, "name": "s"}
    bench.queue.retry("job")
    assert bench.result() == ALL
    assert (lite.balances(), lite.our_rows()) == ([1] * 60, 0)


def skipping(lz, bank, bad, **options):
    def credit(number, connection):
        return throw(Poison("no")) if add_one(number, connection) in bad else number

    def body(job):
        first = job.map("s", credit, ALL, transaction=bank.engine, on_poison="skip", **options)
        bonus = job.map("t", add_one, first, transaction=bank.engine)
        return [*bonus]

    bench = Bench(lz, body)
    bench.result()
    return bench


@pytest.mark.parametrize("mode", [{}, AUTO, {"concurrency": 3}])
def test_a_redo_changes_only_the_skipped_rows_even_if_it_crashes(lz, pg, mode):
    bench = skipping(lz, pg, bad := {5, 6, 30, 31, 58}, **mode)
    bad.clear()
    lose_run(bench, redo := bench.jobs.redo("job"), before=58)
    assert bench.run(redo).result == ALL
    assert (pg.balances(), pg.our_rows()) == ([2] * 60, 0)


def test_a_second_redo_does_not_repeat_what_the_first_has_committed(lz, lite):
    bench = skipping(lz, lite, bad := {5})
    bad.clear()
    first = bench.jobs.redo("job")
    with pytest.raises(Refused, match="redoes it already"):
        bench.jobs.redo("job")
    bench.run(first)
    [entry] = bench.run(bench.jobs.redo("job")).quarantine
    assert (entry.unit, entry.cause) == (5, "source_changed")
    assert lite.balances() == [2] * 60


def test_a_deferred_unit_that_is_released_commits_once(lz, lite):
    calls = count()

    def credit(number, connection):
        return add_one(number, connection) if number != 7 or next(calls) else throw(Poison("no"))

    bench = Bench(lz, lambda j: [*j.map("s", credit, ALL, transaction=lite.url, on_poison="defer")])
    bench.parked()
    bench.queue.retry("job")
    assert bench.result() == ALL
    assert lite.balances() == [1] * 60


@pytest.mark.parametrize("mode", [{}, AUTO, {"concurrency": 4}])
@pytest.mark.parametrize("where", ["id > 0", "balance = 0"])
def test_a_pilot_changes_exactly_its_rows_even_if_it_crashes(lz, pg, mode, where):
    def body(job):
        rows = sources.sql(pg.engine, f"SELECT id FROM accounts WHERE {where}", order_by="id")
        return [*job.map("s", add_one, rows, transaction=pg.engine, pilot=25, **mode)]

    lose_run(bench := Bench(lz, body), "job", before=20)
    assert bench.run().forecast.units == 60
    assert (pg.balances(), pg.our_rows()) == ([1] * 25 + [0] * 35, 0)
    bench.jobs.resume("job")
    assert (bench.result(), pg.balances()) == (ALL, [1] * 60)


def test_a_pilot_on_shards_changes_exactly_its_rows_of_a_shrinking_query(lz, pg):
    def body(job):
        rows = sources.sql(pg.engine, "SELECT id FROM accounts WHERE balance = 0", order_by="id")
        return [*job.map("s", add_one, rows, transaction=pg.engine, pilot=25, shards=3)]

    bench = Bench(lz, body)
    assert bench.run().forecast.units == 60
    assert pg.balances() == [1] * 25 + [0] * 35
    bench.jobs.resume("job", pilot=10)
    assert (bench.run().state, sum(pg.balances())) == ("paused", 35)
    bench.jobs.resume("job")
    assert (sorted(bench.result()), pg.balances()) == (ALL, [1] * 60)
