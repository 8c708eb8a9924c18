"""`sources.sql` gives every row once. The oracle is the database's own ORDER BY."""

import itertools
import random
import re
import uuid
from itertools import islice

import pytest
import sqlalchemy as sa
from cases import long
from inline import Bench, items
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


def test_rows_whose_whole_key_moves_do_not_go_round_for_ever(lz, engine):
    fill(engine, ["int"], [(n, [str(n)]) for n in range(6)])

    def touch(row):
        run(engine, f"UPDATE t SET a = a + 10 WHERE id = {row['id']}")

    rows = sources.sql(engine, "SELECT * FROM t", order_by="a")
    entry = Bench(lz, lambda job: job.map("m", touch, rows)).parked()
    assert "rows move in the order by a" in entry.detail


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
