"""`sources.sql` gives every row once. The oracle is the database's own ORDER BY."""

import itertools
import random
import re
import threading
import uuid
from itertools import islice

import pytest
import sqlalchemy as sa
from cases import long
from inline import Bench, items, mapping
from servers import wait_for

from lazaretto import LazarettoError, Poison, current_unit, sources


def test_sqlite_dates_are_paged_as_they_were_stored(lz, tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/db")
    table = sa.Table("t", sa.MetaData(), sa.Column("id", sa.Integer), sa.Column("at", sa.DateTime))
    table.create(engine)
    with engine.begin() as connection:
        for number, at in enumerate(["2024-01-01 10:00:00"] * 2 + ["2024-01-01T10:00:00"] * 2):
            connection.execute(sa.text("INSERT INTO t VALUES (:n, :at)"), {"n": number, "at": at})
    rows = sources.sql(engine, sa.select(table), order_by=("at", "id"), page_size=1)
    assert [(*row, row["id"]) for row in itertools.islice(rows, 9)] == [
        ("id", "at", n) for n in range(4)
    ]


SET_UP = """
CREATE TYPE mood AS ENUM ('sad', 'ok', 'happy');
CREATE TYPE pair AS (a real, b text);
CREATE DOMAIN ratio AS real CHECK (VALUE >= 0);
CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
CREATE COLLATION natural_order (provider = icu, locale = 'en-u-kn');
CREATE EXTENSION citext
"""
TEXTS = ["''", "'a'", "'A'", "'á'", "'a '", "'b10'", "'b9'", """'"q'""", "'100%'", "'o''k :x'"]
FLOATS = ["0.1", "0.7", "-0.3", "1e-30", "0.30000000000000004", "16777217", "1.0000001"]
SPECIAL = ["'NaN'", "'Infinity'", "'-Infinity'"]
MOMENTS = ["'2024-10-27 00:30:00.000001+00'", "'2024-10-27 01:30+00'", "'1901-02-03 04:05+00'"]
POSTGRESQL = {
    "real": FLOATS + SPECIAL,
    "double precision": FLOATS + SPECIAL,
    "ratio": ["0.1", "0.7"],
    "numeric": ["1.0", "1.00", "0.1", "1e40", "'NaN'"],
    "bigint": ["9007199254740993", "9007199254740992", "-1"],
    "boolean": ["true", "false"],
    "mood": ["'sad'", "'ok'", "'happy'"],
    "text": TEXTS,
    'text COLLATE "C"': TEXTS,
    "text COLLATE loose": TEXTS,
    "varchar(9) COLLATE natural_order": TEXTS,
    "citext": TEXTS,
    "char(8)": TEXTS,
    "bytea": [r"'\xff00'", r"'\x'", "'text'"],
    "uuid": [f"'{uuid.UUID(int=n << 100)}'" for n in range(3)],
    "date": ["'2024-01-02'", "'2024-02-01'", "'0099-12-31'"],
    "timestamp": MOMENTS,
    "timestamptz": MOMENTS,
    "time": ["'01:02:03.000004'", "'23:59'"],
    "timetz": ["'12:00+01'", "'11:00+00'", "'11:00-05:30'"],
    "interval": ["'1 month'", "'30 days'", "'1 year'", "'362 days'", "'-1 day 2 hours'"],
    "money": ["1.10", "-1000"],
    "inet": ["'10.0.0.1'", "'10.0.0.1/8'", "'::1'"],
    "bit(3)": ["B'101'", "B'011'"],
    "jsonb": ["'1'", """'"1"'""", "'null'", "'[1.10]'", """'{"a": 0.1}'""", "'true'"],
    "real[]": ["'{0.1,0.7}'", "'{}'", "'{0.1,NULL}'"],
    "int4range": ["'[1,5)'", "'empty'", "'(,3]'"],
    "pair": ["(0.1, 'a')", "(0.7, 'b, c')"],
}
SETTINGS = [
    "",
    "-c extra_float_digits=0",
    "-c extra_float_digits=-10",
    "-c TimeZone=Europe/Dublin",
    "-c TimeZone=Asia/Kolkata -c bytea_output=escape",
    "-c DateStyle=ISO,DMY -c standard_conforming_strings=off",
    "-c DateStyle=SQL,DMY -c TimeZone=Europe/Dublin",
    "-c DateStyle=German",
]
ANYTHING = [*TEXTS, *FLOATS, "1", "'1'", "1.5", "9e999", "x'ff00'", "x'61'", "9007199254740993"]
SQLITE = {
    **dict.fromkeys(["", "TEXT", "REAL", "INTEGER", "NUMERIC", "BLOB"], ANYTHING),
    "TEXT COLLATE NOCASE": TEXTS,
    "TEXT COLLATE RTRIM": TEXTS,
    "TIMESTAMP": ["'2024-01-02 03:04:05'", "'2024-01-02 03:04:05.000'", "'2024-01-02 03:04:05.1'"],
}


@pytest.fixture(scope="module")
def database(postgres):
    name = f"rows_{uuid.uuid4().hex}"
    run(sa.create_engine(postgres.url, poolclass=sa.NullPool), f"CREATE DATABASE {name}")
    url = sa.make_url(postgres.url).set(database=name)
    run(sa.create_engine(url, poolclass=sa.NullPool), SET_UP)
    return url


@pytest.fixture
def connect(request, tmp_path):
    engines = []

    def connect(dialect, settings="", **options):
        url, given = f"sqlite:///{tmp_path}/db", {"detect_types": 1}
        if dialect == "postgresql":
            url, given = request.getfixturevalue("database"), {"options": settings}
        engines.append(sa.create_engine(url, connect_args=given, **options))
        return engines[-1]

    yield connect
    for engine in engines:
        engine.dispose()


@pytest.fixture(params=[long("postgresql"), "sqlite"])
def engine(request, connect):
    return connect(request.param)


def run(engine, script):
    """Returns the first column of the last statement's rows."""
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for statement in script.split(";"):
            found = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
        return found.scalars().all() if found.returns_rows else None


def fill(engine, types, rows):
    columns = ", ".join(f"{name} {kind}" for name, kind in zip("ab", types, strict=False))
    values = ", ".join(f"({number}, {', '.join(row)})" for number, row in rows)
    run(engine, f"DROP TABLE IF EXISTS t; CREATE TABLE t (id int, {columns})")
    run(engine, f"INSERT INTO t VALUES {values}")


def read_with_crashes(chance, make_source):
    """Each crash leaves only the cursor, at any row of a page."""
    entries = []
    while some := [
        *islice(make_source().read(entries[-1].cursor if entries else None), chance.randint(1, 9))
    ]:
        entries += some
        assert len(entries) < 1000
    return entries


@pytest.mark.parametrize(
    ("dialect", "kind"),
    [*(long("postgresql", kind) for kind in POSTGRESQL), *(("sqlite", kind) for kind in SQLITE)],
)
def test_every_row_is_given_once_for_any_key_and_any_session(connect, dialect, kind):
    chance, values = random.Random(kind), POSTGRESQL if dialect == "postgresql" else SQLITE
    types = [kind, chance.choice([*values])]
    numbers = chance.sample(range(1000), 45)
    rows = [(number, [chance.choice(values[each]) for each in types]) for number in numbers]
    fill(plain := connect(dialect), types, rows)
    # psycopg cannot load these under another DateStyle.
    iso_only = {"timestamptz", "interval"} & {*types}
    engines = [connect(dialect, each) for each in SETTINGS[: -2 if iso_only else None]]
    engines.append(connect(dialect, SETTINGS[2], isolation_level="AUTOCOMMIT"))

    for order in (["a", "id"], ["b", "a", "id"]):

        def source(order=order):
            engine, size = chance.choice(engines), chance.choice([1, 4, 500])
            return sources.sql(engine, "SELECT * FROM t", order_by=order, page_size=size)

        entries = read_with_crashes(chance, source)
        expected = run(plain, f"SELECT id FROM t ORDER BY {', '.join(order)}")
        assert [each.item["id"] for each in entries] == expected
        assert all([*each.item] == ["id", "a", "b"] for each in entries)

    # Alone, the column is a key only if the database finds its values all different.
    fill(plain, [kind], [(number, [value]) for number, value in enumerate(values[kind])])
    alone = sources.sql(plain, "SELECT * FROM t", order_by="a", page_size=2)
    if run(plain, "SELECT count(*) FROM t GROUP BY a HAVING count(*) > 1"):
        with pytest.raises(LazarettoError, match="Two rows have the key"):
            next(iter(alone))
        run(plain, "DELETE FROM t WHERE id NOT IN (SELECT min(id) FROM t GROUP BY a)")
    entries = read_with_crashes(chance, lambda: alone)
    assert [each.item["id"] for each in entries] == run(plain, "SELECT id FROM t ORDER BY a")
    assert len({each.key for each in entries}) == len(entries)


@pytest.mark.parametrize("score", ["0.7", "0.1"])
@pytest.mark.long
def test_a_real_key_outlasts_real_kills(cluster, connect, score):
    engine = connect("postgresql")
    fill(engine, ["real", "mood"], [(n, [score, "'ok'"]) for n in range(1200)])
    cluster.start_worker()
    job = cluster.shop.from_sql.delay(str(engine.url), ["a", "b", "id"], killed_at=[377, 500, 901])
    wait_for(job.ready, 120)
    assert job.get() == [*range(1200)]


@pytest.mark.long
@pytest.mark.parametrize("added", [{}, {"text": ["0.7", "ok", "2"]}], ids=["0.1", "0.2"])
def test_a_cursor_of_an_earlier_release_goes_on_exactly(connect, added):
    engine = connect("postgresql")
    fill(engine, ["real", "mood"], [(n, ["0.7", "'ok'"]) for n in range(5)])
    source = sources.sql(engine, "SELECT * FROM t", order_by=["a", "b", "id"])
    cursor = {"last": [0.7, "ok", 2], "params": {}, "fixed": ""} | added
    assert [each.item["id"] for each in source.read(cursor)] == [3, 4]


@pytest.mark.parametrize(("kind", "value"), [("json", "'1'"), ("date", "'infinity'")])
@pytest.mark.long
def test_a_key_that_cannot_be_paged_is_refused_before_the_first_unit(lz, connect, kind, value):
    engine, started = connect("postgresql"), []
    ordinary = "'2024-01-01'" if kind == "date" else value
    fill(engine, [kind], [(1, [ordinary]), (2, [ordinary]), (3, [ordinary]), (4, [value])])
    rows = sources.sql(engine, "SELECT * FROM t", order_by=["a", "id"], page_size=1)
    entry = Bench(lz, lambda job: job.map("m", started.append, rows)).parked()
    assert (entry.part, started) == ("source", [])


@pytest.mark.long
def test_paging_is_portable_and_uses_an_index(connect):
    engine, statements = connect("postgresql"), []
    run(
        engine,
        """DROP TABLE IF EXISTS t;
        CREATE TABLE t AS SELECT n AS id, (n % 2 * 0.7)::real AS a FROM generate_series(1, 20000) n;
        CREATE INDEX ON t (a, id); CREATE UNIQUE INDEX ON t (id); ANALYZE t""",
    )
    entries = sources.sql(engine, "SELECT * FROM t", order_by=["a", "id"]).read(None)
    next(entries)

    def note(connection, cursor, statement, parameters, context, many):
        statements.append((statement, parameters))

    sa.event.listen(engine, "before_cursor_execute", note)
    assert sum(1 for _ in entries) == 19_999
    sa.event.remove(engine, "before_cursor_execute", note)
    discarded = 0
    with engine.connect() as connection:
        for statement, parameters in statements:
            plan = str(connection.exec_driver_sql(f"EXPLAIN ANALYZE {statement}", parameters).all())
            discarded += sum(map(int, re.findall(r"Rows Removed by Filter: (\d+)", plan)))
            assert "Seq Scan" not in plan, plan
            assert not re.search(r"\) >|\bOR\b", statement)
    # Near the end of a run of equal values, the planner may prefer the index on id.
    assert discarded < 20_000 / 2


@pytest.mark.parametrize("restless", [False, True])
def test_a_row_that_comes_again_under_another_key_parks_the_job(lz, engine, restless):
    fill(engine, ["int"], [(n, [str(n % 3)]) for n in range(7)])
    started = []

    def touch(row):
        started.append(row["id"])
        run(engine, f"UPDATE t SET a = a + 10 WHERE id = {row['id']}")

    rows = sources.sql(engine, "SELECT * FROM t", order_by=["a", "id"], page_size=3)
    bench = Bench(lz, lambda job: len(job.map("m", touch, rows)), restless=restless)
    assert "has already run under another key" in bench.parked().detail
    bench.queue.accept("job")
    assert (bench.result(), sorted(started)) == (7, [*range(7)])


def test_a_twin_that_is_added_at_the_cursor_parks_the_job(lz, engine):
    fill(engine, ["int"], [(n, [str(n)]) for n in range(4)])

    def unit(row):
        if current_unit().number == 3:
            run(engine, "INSERT INTO t VALUES (9, 1)")
            raise Poison

    rows = sources.sql(engine, "SELECT * FROM t", order_by="a")
    bench = Bench(lz, lambda job: len(job.map("m", unit, rows)))
    bench.parked()
    bench.queue.skip("job")
    assert "Two rows have the key 1" in bench.parked().detail


@pytest.mark.long
def test_another_database_whose_driver_rounds_a_key_is_refused(connect, monkeypatch):
    engine = connect("postgresql")
    fill(engine, ["real", "text"], [(n, ["0.7", f"'{n}'"]) for n in range(5)])
    monkeypatch.setattr(engine.dialect, "name", "another")
    exact = sources.sql(engine, "SELECT * FROM t", order_by=["b", "id"], page_size=2)
    assert [row["id"] for row in exact] == [*range(5)]
    with pytest.raises(LazarettoError, match="comes back rounded"):
        next(iter(sources.sql(engine, "SELECT * FROM t", order_by=["a", "id"])))


def test_a_key_longer_than_a_units_is_shortened(lz, engine):
    fill(engine, ["text"], [(n, [f"'{'x' * 3000}{n}'"]) for n in range(3)])
    rows = sources.sql(engine, "SELECT * FROM t", order_by="a", page_size=1)
    assert Bench(lz, lambda job: job.map("m", lambda row: row["id"], rows)).result() == [0, 1, 2]


WAYS = {
    "plain": {},
    "restless": {"restless": True},
    "batches": {"batch_size": 5},
    "threads": {"concurrency": 3},
    "restless batches": {"restless": True, "batch_size": 5},
    "restless threads": {"restless": True, "concurrency": 3},
}
every_way = pytest.mark.parametrize("way", WAYS)


def twelve_rows(engine):
    """`b` is not changed by any unit, so it tells which row ran."""
    fill(engine, ["int", "int"], [(n * 10, [str(n * 10), str(n)]) for n in range(12)])
    run(engine, "ALTER TABLE t ADD done int DEFAULT 0")


def changing(lz, engine, query, order, change, way="plain", **options):
    """Returns a job whose units run the SQL `change`, and the list of the rows that they ran on."""
    ran, lock = [], threading.Lock()
    column = order.split(", ")[-1]

    def unit(row):
        with lock:
            if (b := row.get("b")) is None:
                [b] = run(engine, f"SELECT b FROM t WHERE {column} = {row[column]}")
            ran.append(b)
            run(engine, change.format(b=b))

    rows = sources.sql(engine, query, order_by=order, page_size=3)
    return mapping(lz, unit, rows, **WAYS[way], **options), ran


def adding(a="a + 120"):
    """Returns SQL by which each of the first 24 rows adds one that has the next id."""
    return f"INSERT INTO t SELECT id + 120, {a}, b + 12, 0 FROM t WHERE b = {{b}} AND b < 24"


ALL, TO_DO = "SELECT * FROM t", "SELECT * FROM t WHERE done = 0"
OWN = "WHERE b = {b}"
MOVES = {
    "past the end": (ALL, "a", f"UPDATE t SET a = a + 1000 {OWN}"),
    "a few pages": (ALL, "a", f"UPDATE t SET a = a + 75 {OWN}"),
    "one row": (ALL, "a", f"UPDATE t SET a = 105 {OWN} AND b = 1"),
    "onto another key": (ALL, "a", f"UPDATE t SET a = 110 {OWN} AND b = 1"),
    "only that column": ("SELECT a FROM t", "a", f"UPDATE t SET a = a + 1000 {OWN}"),
    "under a filter": (TO_DO, "a", f"UPDATE t SET a = a + 1000 {OWN}"),
    "another fills its place": (
        ALL,
        "a",
        f"INSERT INTO t SELECT 5, 5, 99, 0 FROM t {OWN} AND a = 10; "
        f"UPDATE t SET a = 105 {OWN} AND b = 1",
    ),
    "others are deleted": (
        ALL,
        "a",
        f"UPDATE t SET a = 1000 {OWN} AND b = 1; DELETE FROM t WHERE b > 9 AND {{b}} = 1",
    ),
    "several columns": (
        "SELECT b, a / 20 AS day, a % 20 AS slot FROM t",
        "day, slot",
        f"UPDATE t SET a = a + 1000 {OWN}",
    ),
    "ids": (ALL, "id", f"UPDATE t SET id = id + 1000 {OWN}"),
    "ids with no gap": (ALL, "id", f"UPDATE t SET id = id + 120 {OWN}"),
    "one id": (ALL, "id", f"UPDATE t SET id = id + 1000 {OWN} AND b = 1"),
    "only ids": ("SELECT id FROM t", "id", f"UPDATE t SET id = id + 1000 {OWN}"),
    "ids under a filter": (TO_DO, "id", f"UPDATE t SET id = id + 1000 {OWN}"),
}


@every_way
@pytest.mark.parametrize("case", MOVES)
def test_a_row_that_its_unit_moves_parks_the_job_before_it_runs_again(lz, engine, case, way):
    twelve_rows(engine)
    bench, ran = changing(lz, engine, *MOVES[case], way)
    # Units that run side by side may move a row only when the reading has ended.
    if "threads" not in way or bench.run().state != "succeeded":
        assert "Rows seem to move in the order by" in bench.parked().detail
        bench.queue.retry("job")
        assert bench.parked().cause == "source_changed"
    assert len(ran) == len({*ran}) > 0


@every_way
def test_a_row_that_moves_within_its_page_runs_once(lz, engine, way):
    twelve_rows(engine)
    bench, ran = changing(lz, engine, ALL, "a", f"UPDATE t SET a = 15 {OWN} AND b = 0", way)
    bench.run()
    assert len(ran) == len({*ran}) > 0


def test_a_row_that_moved_with_no_checkpoint_does_not_run_under_its_new_key(lz, engine):
    twelve_rows(engine)

    def unit(row):
        if row["b"] == 4:
            run(engine, "UPDATE t SET a = 75 WHERE b = 4")
            raise Poison

    bench = mapping(lz, unit, sources.sql(engine, ALL, order_by="a"))
    bench.parked()
    bench.queue.retry("job")
    assert bench.parked().cause == "source_changed"


FINISH, DELETE = f"UPDATE t SET done = 1 {OWN}", f"DELETE FROM t {OWN}"
HARMLESS = {
    "other columns": (ALL, "a", FINISH),
    "deleted": (ALL, "a", DELETE),
    "filtered out": (TO_DO, "a", FINISH),
    "added at the end": (ALL, "a", adding()),
    "added between": (ALL, "a", adding("a + 101")),
    "queue": (TO_DO, "id", f"{adding()}; {FINISH}"),
    "queue of ids": ("SELECT id FROM t WHERE done = 0", "id", f"{adding()}; {FINISH}"),
    "queue that deletes": (ALL, "id", f"{adding()}; {DELETE}"),
    "queue by time": (TO_DO, "a", f"{adding()}; {FINISH}"),
    "queue by time and id": (TO_DO, "a, id", f"{adding()}; {DELETE}"),
}


@pytest.mark.parametrize("way", [way for way in WAYS if "threads" not in way])
@pytest.mark.parametrize("case", HARMLESS)
def test_rows_that_come_and_go_do_not_park_the_job(lz, engine, case, way):
    twelve_rows(engine)
    bench, ran = changing(lz, engine, *HARMLESS[case], way)
    bench.result()
    assert sorted(ran) == [*range(36 if "INSERT" in HARMLESS[case][2] else 12)]


@pytest.mark.parametrize("way", ["threads", "restless threads"])
@pytest.mark.parametrize("case", HARMLESS)
def test_rows_that_come_and_go_do_not_park_units_that_run_side_by_side(lz, engine, case, way):
    twelve_rows(engine)
    bench, ran = changing(lz, engine, *HARMLESS[case], way)
    bench.result()
    assert len(ran) == len({*ran}) >= 12


@pytest.mark.parametrize("order", ["id", "a"])
@pytest.mark.parametrize("as_text", [True, False])
def test_a_queue_whose_length_never_changes_runs_on(lz, engine, order, as_text):
    fill(engine, ["int", "int"], [(n, [str(n), str(n)]) for n in range(3)])
    run(engine, "ALTER TABLE t ADD done int DEFAULT 0")
    table = sa.table("t", *map(sa.column, ["id", "a", "b", "done"]))
    query = TO_DO if as_text else sa.select(table).where(table.c.done == 0)
    add = "INSERT INTO t SELECT id + 50, a + 50, b + 3, 0 FROM t WHERE b = {b} AND b < 117"
    bench, ran = changing(lz, engine, query, order, f"{add}; {FINISH}")
    bench.result()
    assert ran == run(engine, "SELECT b FROM t ORDER BY id") == [*range(120)]


def test_a_row_outside_the_filter_does_not_stand_in_for_one_that_moved(lz, engine):
    twelve_rows(engine)
    run(engine, "INSERT INTO t SELECT id + 1, a, b + 50, 1 FROM t")
    bench, ran = changing(lz, engine, *MOVES["under a filter"])
    assert (bench.parked().cause, len(ran)) == ("source_changed", len({*ran}))


@pytest.mark.parametrize("way", ["plain", "restless", "batches"])
@pytest.mark.parametrize("order", ["a", "id"])
def test_one_accept_runs_new_rows_that_looked_like_moved_ones(lz, engine, order, way):
    twelve_rows(engine)
    add = "INSERT INTO t SELECT id + 1000, a + 1000, b + 12, 0 FROM t WHERE b = {b} AND b < 24"
    bench, ran = changing(lz, engine, ALL, order, f"{add}; {DELETE}", way)
    assert "`accept`" in bench.parked().detail
    bench.queue.accept("job")
    bench.result()
    assert ran == [*range(36)]


def test_ids_that_move_unnoticed_do_not_go_round_for_ever(lz, engine):
    twelve_rows(engine)
    bench, _ = changing(lz, engine, "SELECT id FROM t", "id", f"UPDATE t SET id = id + 120 {OWN}")
    assert bench.parked().cause == "source_changed"


@pytest.mark.parametrize("order", ["a", "id"])
def test_a_cursor_that_knows_nothing_of_moves_goes_on(engine, order):
    twelve_rows(engine)
    run(engine, "DELETE FROM t WHERE b < 3; INSERT INTO t VALUES (120, 120, 12, 0)")
    cursor = {"last": [90], "params": {}, "fixed": "", "given": 10, "rows_at_first": 12}
    entries = sources.sql(engine, ALL, order_by=order).resume(
        cursor, lambda recent: (), changed=False
    )
    assert [each.item["b"] for each in entries] == [10, 11, 12]


@pytest.mark.long
def test_keys_that_another_session_writes_otherwise_have_not_moved(connect):
    fill(connect("postgresql"), ["timestamptz"], [(n, [each]) for n, each in enumerate(MOMENTS)])
    cursor, found = None, []
    for settings in (SETTINGS[0], SETTINGS[4], SETTINGS[0]):
        source = sources.sql(connect("postgresql", settings), ALL, order_by="a")
        entry = next(source.resume(cursor, lambda recent: (), changed=False))
        cursor, found = entry.cursor, [*found, entry.item["id"]]
    assert found == run(connect("postgresql"), "SELECT id FROM t ORDER BY a")


def test_a_union_of_text_and_numbers_in_sqlite_gives_each_row(connect):
    engine = connect("sqlite")
    for statement in (
        "CREATE TABLE words (k text)",
        "CREATE TABLE numbers (k int)",
        "INSERT INTO words VALUES ('10'), ('9'), ('x')",
        "INSERT INTO numbers VALUES (1), (20), (3)",
    ):
        run(engine, statement)
    query = "SELECT k FROM numbers UNION ALL SELECT k FROM words"
    found = items(sources.sql(engine, query, order_by="k", page_size=2))
    assert [row["k"] for row in found] == [1, 3, 20, "10", "9", "x"]
