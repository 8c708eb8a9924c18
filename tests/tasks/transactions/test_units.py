"""What a unit under `transaction=` leaves in a real database, in the test's own process."""

import threading
from collections import Counter
from itertools import count

import pytest
import sqlalchemy as sa
from bank import add_one, engine_for
from cutter import LEAVE_OPEN, LOSE_ANSWER, LOSE_COMMIT
from inline import AUTO, Bench, as_job, throw
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from lazaretto import Fail, Limit, Poison, UnitFailed, current_unit, sources
from lazaretto.testing import check_resumes, run_job

ALL = [*range(1, 61)]
MODES = {
    "each": {},
    "auto": AUTO,
    "batches": {"batch_size": 7},
    "concurrency": {"concurrency": 4},
    "concurrent batches": {"concurrency": 3, "batch_size": 5},
    "shards": {"shards": 3, **AUTO},
    "limit": {"limit": Limit("database", rate="1000/s"), **AUTO},
}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def crediting(lz, database, fn=add_one, items=ALL, **options):
    def one_by_one(batch, connection):
        return [fn(item, connection) for item in batch]

    unit = one_by_one if "batch_size" in options else fn
    return Bench(lz, lambda job: [*job.map("s", unit, items, transaction=database, **options)])


def once_but(*left_out):
    return [int(number not in left_out) for number in ALL]


@each_mode
@pytest.mark.parametrize("via", ["engine", "session"])
def test_a_unit_that_fails_in_any_way_leaves_no_change(lz, bank, mode, via):
    calls = Counter()

    def credit(number, connection):
        add_one(number, connection)
        calls[number] += 1
        if number == 9 or (number == 40 and calls[number] == 1):
            raise ValueError("bad")
        if number == 20:
            connection.execute(sa.text("INSERT INTO accounts VALUES (1, 5)"))
        return {30: -1, 31: threading.Lock()}.get(number, number)

    database = bank.engine if via == "engine" else sessionmaker(bank.engine)
    bench = crediting(lz, database, credit, on_poison="skip", verify=lambda n: n > 0, **mode)
    assert bench.result() == [number for number in ALL if number not in (9, 20, 30, 31)]
    assert bank.balances() == once_but(9, 20, 30, 31)
    assert bank.our_rows() == 0
    if "batch_size" not in mode:
        assert calls == dict.fromkeys(ALL, 1) | {9: 3, 20: 3, 30: 3, 40: 2}


@each_mode
@pytest.mark.parametrize("where", ["id <= 12", "id <= 12 AND balance = 0"])
def test_the_test_helper_finds_each_row_changed_once_after_any_crash(lz, pg, mode, where):
    @lz.job
    def backfill(job):
        rows = sources.sql(pg.engine, f"SELECT id FROM accounts WHERE {where}", order_by="id")
        credited = job.map("rows", add_one, rows, transaction=pg.url, **mode)
        # Shards that read a shrinking query at different times number its rows differently.
        ids = sorted(credited) if "shards" in mode else list(credited)
        return ids, job.step("last", add_one, 60, transaction=pg.engine)

    def reset():
        pg.sql("UPDATE accounts SET balance = 0")

    trial = check_resumes(backfill, reset=reset, effects=lambda: (pg.balances(), pg.our_rows()))
    assert trial.result == (ALL[:12], 60)
    assert pg.balances() == once_but(*range(13, 60))


def test_more_units_than_rows_share_few_records_and_few_transactions(lz, pg):
    pg.open_accounts(1500, "many")

    def credit(number, connection):
        add_one(number, connection, "many")
        return connection.scalar(sa.text("SELECT txid_current()"))

    bench = crediting(lz, pg.engine, credit, range(1, 1501), **AUTO)
    assert 50 <= len({*bench.result()}) < 750
    assert len(bench.records("checkpoint")) <= 3
    assert pg.balances("many") == [1] * 1500


@pytest.mark.parametrize("mode", [{}, {"concurrency": 8}])
def test_a_crash_after_the_rows_have_been_used_again_repeats_nothing(lz, lite, mode):
    lite.open_accounts(900, "many")

    def credit(number, connection):
        current_unit().spent(usd=0.000001)
        return add_one(number, connection, "many")

    job = as_job(lz, lambda j: [*j.map("s", credit, range(1, 901), transaction=lite.url, **mode)])
    assert run_job(job, crash_at=850).result == [*range(1, 901)]
    assert lite.balances("many") == [1] * 900


def commit(connection):
    connection.commit()


def begin(connection):
    with connection.begin():
        pass


@pytest.mark.parametrize("mode", [{}, AUTO, {"batch_size": 4}])
@pytest.mark.parametrize("ending", [commit, begin])
@pytest.mark.parametrize("via", ["engine", "session"])
def test_a_unit_that_would_commit_parks_the_job_and_changes_nothing(lz, lite, mode, ending, via):
    def credit(number, connection):
        add_one(number, connection)
        return ending(connection) if number == 5 else None

    database = lite.engine if via == "engine" else sessionmaker(lite.engine)
    entry = crediting(lz, database, credit, on_poison="skip", **mode).parked()
    assert (entry.unit, entry.attempts) == (5, 1)
    assert "must not begin, commit" in entry.detail
    assert lite.balances() == once_but(*range(5, 61))


def roll_back_from_behind(session):
    session.get_transaction().rollback()


@pytest.mark.parametrize("mode", [{}, AUTO, {"batch_size": 4}])
@pytest.mark.parametrize("ending", ["rollback", "close", "reset", roll_back_from_behind])
def test_a_session_that_would_drop_its_changes_parks_the_job(lz, lite, mode, ending):
    def credit(numbers, session):
        add_one(numbers, session)
        if numbers == 5 or (isinstance(numbers, list) and 5 in numbers):
            ending(session) if callable(ending) else getattr(session, ending)()

    bench = Bench(
        lz, lambda j: j.map("s", credit, ALL, transaction=sessionmaker(lite.engine), **mode)
    )
    assert "must not begin, commit, roll back or close" in bench.parked().detail
    assert lite.balances() == once_but(*range(5, 61))


@pytest.mark.parametrize("mode", [{}, AUTO])
@pytest.mark.parametrize("then_raises", [False, True])
def test_a_commit_in_sql_is_found_out_and_never_repeated(lz, bank, mode, then_raises):
    def credit(number, connection):
        add_one(number, connection)
        if number == 3:
            connection.exec_driver_sql("COMMIT")
            assert not then_raises

    entry = crediting(lz, bank.engine, credit, on_poison="skip", **mode).parked()
    assert "must not commit or roll back by itself" in entry.detail
    assert bank.balances() == once_but(*range(4, 61))


@pytest.mark.parametrize("mode", [{}, AUTO, {"batch_size": 8}])
def test_a_deferred_constraint_or_a_swallowed_error_is_charged_to_its_unit(lz, pg, mode):
    pg.sql("CREATE TABLE notes (account INT REFERENCES accounts DEFERRABLE INITIALLY DEFERRED)")

    def credit(number, connection):
        add_one(number, connection)
        connection.exec_driver_sql(f"INSERT INTO notes VALUES ({0 if number == 17 else number})")
        if number == 44:
            with pytest.raises(sa.exc.DataError):
                connection.exec_driver_sql("SELECT 1 / 0")

    bench = crediting(lz, pg.engine, credit, on_poison="skip", **mode)
    details = {entry.unit: entry.detail for entry in bench.run().quarantine}
    assert "foreign key" in details.pop(17)
    assert "caught a database error" in details.pop(44)
    assert not details
    assert pg.balances() == once_but(17, 44)


def test_a_deadlock_uses_no_attempt(lz, served):
    both, calls = threading.Barrier(2), Counter()

    def transfer(number, connection):
        calls[number] += 1
        add_one(number, connection)
        if calls[number] == 1:
            both.wait(30)
        add_one(3 - number, connection)

    bench = crediting(lz, served.url, transfer, [1, 2], concurrency=2, max_attempts=1)
    assert bench.result() == [None, None]
    assert served.balances()[:3] == [2, 2, 0]
    assert calls.total() > 2
    assert not bench.records("failure")


@pytest.mark.parametrize("mode", [{}, AUTO, {"batch_size": 8}])
def test_a_failure_to_serialize_uses_no_attempt(lz, pg, mode):
    strict = pg.engine.execution_options(isolation_level="SERIALIZABLE")
    meddled = set()

    def credit(number, connection):
        connection.exec_driver_sql("SELECT 1 FROM accounts WHERE id = 1")
        if number % 25 == 0 and number not in meddled:
            meddled.add(number)
            pg.sql(f"UPDATE accounts SET balance = balance + 10 WHERE id = {number}")
        return add_one(number, connection)

    assert crediting(lz, strict, credit, max_attempts=1, **mode).result() == ALL
    assert pg.balances() == [11 if number % 25 == 0 else 1 for number in ALL]


@pytest.mark.parametrize("mode", [{}, AUTO, {"batch_size": 7}, {"concurrency": 3}])
@pytest.mark.parametrize("fault", [LOSE_COMMIT, LOSE_ANSWER, LEAVE_OPEN])
def test_a_connection_that_is_cut_in_a_commit_changes_each_row_once(
    lz, served, cutter, mode, fault
):
    commits = count(1)
    cutter.at_commit = lambda port: fault if next(commits) in (2, 3) else None
    bench = crediting(lz, served.at_port(cutter.port), max_attempts=1, **mode)
    assert bench.result() == ALL
    assert next(commits) > 3
    assert (served.balances(), served.our_rows()) == (once_but(), 0)


def test_a_connection_that_is_cut_in_a_unit_uses_no_attempt(lz, served, cutter):
    calls = count(1)

    def credit(number, connection):
        if next(calls) in (1, 10):
            cutter.cut_all()
        return add_one(number, connection)

    bench = crediting(lz, served.at_port(cutter.port), credit, max_attempts=1, **AUTO)
    assert bench.result() == ALL
    assert served.balances() == once_but()


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True)
    balance: Mapped[int]


@pytest.mark.parametrize("mode", [{}, AUTO])
def test_a_session_is_flushed_and_tells_its_listeners_after_the_commit(lz, pg, mode):
    maker, calls, seen = sessionmaker(pg.engine), Counter(), []

    @sa.event.listens_for(maker, "after_commit")
    def tell(session):
        seen.append(pg.balances()[session.info["id"] - 1])

    def credit(number, session):
        calls[number] += 1
        session.info["id"] = number
        session.get(Account, number).balance += 1
        if number == 7:
            session.add(Account(id=1, balance=0))

    crediting(lz, maker, credit, on_poison="skip", max_attempts=1, **mode).result()
    assert pg.balances() == once_but(7)
    assert seen == [1] * 59
    assert calls == dict.fromkeys(ALL, 1)


def test_the_connection_comes_after_the_value_of_setup(lz, lite):
    def credit(number, table, connection):
        return add_one(number, connection, table)

    assert crediting(lz, lite.url, credit, setup=lambda: "accounts").result() == ALL


def test_a_role_that_may_not_make_the_table_is_given_the_statement(lz, pg):
    role = pg.engine.url.database
    pg.sql(f"CREATE ROLE {role} LOGIN; GRANT ALL ON accounts TO {role}")
    bench = crediting(lz, str(pg.engine.url.set(username=role)))
    statements = bench.parked().detail.partition("and retry: ")[2]
    pg.sql(statements.replace("the_workers_role", role))
    bench.queue.retry("job")
    assert bench.result() == ALL


def test_an_engine_that_commits_each_statement_is_refused(lz, bank):
    careless = bank.engine.execution_options(isolation_level="AUTOCOMMIT")
    assert "AUTOCOMMIT" in crediting(lz, careless).parked().detail
    assert bank.balances() == [0] * 60


async def later(number, connection):
    pass


@pytest.mark.parametrize(
    ("fn", "options", "words"),
    [
        (add_one, {"reuse": "name"}, "both transaction= and reuse="),
        (add_one, {"idempotent": False}, "both transaction= and idempotent=False"),
        (later, {}, "cannot be async"),
        (lambda n, c: current_unit().step("s", add_one, n, c), {}, "cannot save or have steps"),
        (lambda n, c: current_unit().save(add_one(n, c)), {}, "cannot save or have steps"),
        (add_one, {"transaction": 5}, "Give a SQLAlchemy Engine"),
        (add_one, {"transaction": ""}, "it is empty"),
        (add_one, {"transaction": "nosuch://db"}, "wrong transaction="),
        (add_one, {"transaction": sessionmaker()}, "exactly one Engine"),
        (add_one, {"transaction": "sqlite:////no/such/folder/db"}, "unable to open"),
    ],
)
def test_what_cannot_work_is_refused(lz, lite, fn, options, words):
    options = {"transaction": lite.engine, "on_poison": "skip"} | options
    assert words in Bench(lz, lambda job: job.map("s", fn, ALL, **options)).parked().detail
    assert lite.balances() == [0] * 60


def test_only_a_map_or_a_step_takes_the_option(lz, lite):
    bench = Bench(lz, lambda job: job.loop("s", add_one, 1, bool, transaction=lite.engine))
    assert "that is for a map or a step" in bench.parked().detail


def test_a_replay_is_rolled_back(lz, lite, tmp_path):
    def credit(number, connection):
        add_one(number, connection)
        return number if number != 5 or (tmp_path / "fixed").exists() else throw(Poison("no"))

    bench = crediting(lz, lite.url, credit)
    bench.parked()
    (tmp_path / "fixed").touch()
    assert bench.queue.replay("job").output == 5
    assert (lite.balances(), lite.our_rows()) == (once_but(*range(5, 61)), 0)
    bench.queue.retry("job")
    assert bench.result() == ALL
    assert lite.balances() == once_but()


def test_a_job_that_fails_keeps_what_was_committed_before(lz, lite):
    def credit(number, connection):
        return add_one(number, connection) < 5 or throw(Fail("enough"))

    report = crediting(lz, lite.url, credit, **AUTO).run()
    assert (report.state, report.units_done) == ("failed", 4)
    assert (lite.balances(), lite.our_rows()) == (once_but(*range(5, 61)), 0)


def test_a_plain_call_commits_too(lz, lite):
    def credit(number, connection):
        return add_one(number, connection) < 5 or throw(Poison("no"))

    job = as_job(lz, lambda job: job.map("s", credit, ALL, transaction=engine_for(lite.url)))
    with pytest.raises(UnitFailed):
        job()
    assert lite.balances() == once_but(*range(5, 61))
