"""`sources.sql` goes on from its key, whatever happens to the table."""

from datetime import datetime

import pytest
import sqlalchemy as sa
from cases import long
from inline import Bench

from lazaretto import LazarettoError, sources


@pytest.fixture(params=["sqlite", long("postgres")])
def engine(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/db" if is_sqlite else request.getfixturevalue("postgres").url
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    EVENTS.drop(engine, checkfirst=True)
    EVENTS.create(engine)
    with engine.begin() as connection:
        rows = [
            {"id": n * 10, "at": datetime(2024, 1, 1 + n % 2), "note": None} for n in range(1, 7)
        ]
        connection.execute(EVENTS.insert(), rows)
    return engine


EVENTS = sa.Table(
    "events",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("at", sa.DateTime),
    sa.Column("note", sa.Text),
)


@pytest.mark.parametrize("restless", [False, True])
def test_sql_goes_on_from_its_key_while_rows_are_inserted_and_deleted(lz, engine, restless):
    floors = iter(range(0, 1000, 100))

    def unit(row):
        if row["id"] == 20:
            with engine.begin() as connection:
                connection.execute(sa.text("DELETE FROM events WHERE id IN (10, 20, 50)"))
                connection.execute(sa.text("INSERT INTO events (id) VALUES (5), (45), (70)"))
        return row["id"]

    def body(job):
        query, params = "SELECT * FROM events WHERE id > :floor; ", {"floor": next(floors)}
        rows = sources.sql(engine.url, query, order_by="id", params=params, page_size=2)
        return job.map("m", unit, rows)

    assert Bench(lz, body, restless=restless).result() == [10, 20, 30, 40, 45, 60, 70]


@pytest.mark.parametrize("query", ["SELECT * FROM events -- all", sa.select(EVENTS)], ids=type)
def test_sql_pages_on_several_columns(lz, engine, query):
    rows = sources.sql(engine, query, order_by=("at", "id"), page_size=2)
    bench = Bench(lz, lambda job: job.map("m", lambda row: row["id"], rows), restless=True)
    assert (bench.result(), rows.total()) == ([20, 40, 60, 10, 30, 50], 6)


@pytest.mark.parametrize(("column", "message"), [("at", "Two rows have"), ("note", "has NULL")])
def test_sql_refuses_an_order_that_could_lose_rows(engine, column, message):
    with pytest.raises(LazarettoError, match=message):
        list(sources.sql(engine, "SELECT * FROM events", order_by=column, page_size=1))
