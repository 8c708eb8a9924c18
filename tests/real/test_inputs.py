"""Real inputs in, real outputs out."""

import csv
import gzip
import io
import json
from datetime import datetime
from pathlib import Path

import pytest
import sqlalchemy as sa
from inline import Bench
from servers import BUCKET, wait_for
from shop import expected

from lazaretto import LazarettoError, sources
from lazaretto.sources._s3 import open_bucket

SPECTRUM = Path(__file__).parents[3] / "shared/csv-spectrum"


@pytest.mark.skipif(not SPECTRUM.is_dir(), reason="csv-spectrum is not beside the checkout")
def test_csv_spectrum_with_a_crash_at_every_row(cluster):
    cluster.start_worker(slots=2)
    jobs = {p: cluster.shop.from_source.delay("csv", [str(p)]) for p in SPECTRUM.glob("*.csv")}
    assert jobs
    for path, job in jobs.items():
        rows = json.loads(path.with_suffix(".json").read_text())
        assert job.get(60) == rows, path.name
        assert cluster.units(job) == sorted([*range(1, len(rows) + 1)] * 2)


@pytest.fixture
def put(cluster, minio):
    cluster.shop  # noqa: B018  (points this process at the server)
    open_bucket.cache_clear()

    def put(name, data=b""):
        minio.client.put_object(Bucket=BUCKET, Key=f"in-{cluster.prefix}/{name}", Body=data)
        return f"s3://{BUCKET}/in-{cluster.prefix}/{name}"

    return put


def test_files_in_s3_with_a_crash_at_every_row(cluster, put):
    cluster.start_worker(slots=2)
    packed = cluster.shop.from_source.delay("jsonl", [put("a.gz", gzip.compress(b"1\n[2]\n"))])
    table = cluster.shop.from_source.delay("csv", [put("b.csv", "a;b\né;2\n3;4".encode("utf-16"))])
    assert (packed.get(60), table.get(60)) == (
        [1, [2]],
        [{"a": "é", "b": "2"}, {"a": "3", "b": "4"}],
    )


def test_a_file_in_s3_is_resumed_by_range_and_checked_if_it_was_replaced(proxy, put):
    text = b"".join(b"%d" % n + b"x" * 10**5 + b"\n" for n in range(100))
    source = sources.lines(put("big", text))
    cursor = list(source.read(None))[94].cursor
    proxy.requests.clear()
    assert [entry.item[:2] for entry in source.read(cursor)] == ["95", "96", "97", "98", "99"]
    assert len(proxy.requests) < 7, "reading from the top takes more than ten"
    put("big", text + b"more")
    assert list(source.read(cursor))[-1].item == "more"
    put("big", b"!" + text[1:])
    with pytest.raises(sources.SourceChanged):
        list(source.read(cursor))
    with pytest.raises(FileNotFoundError):
        list(sources.lines(put("big") + "ger"))


def test_objects_go_on_from_their_name_past_one_listing(put):
    prefix = put("o/")
    for number in range(1003):
        put(f"o/{number:04}", b"%d" % number)
    entries = list(sources.s3(prefix).read(None))
    assert [int(each.key[-4:]) for each in entries] == list(range(1003))
    put("o/0000-early"), put("o/late", b"late")
    assert [each.item.read() for each in sources.s3(prefix).read(entries[-2].cursor)] == [
        b"1002",
        b"late",
    ]
    assert (sources.s3(prefix).total(), sources.s3(prefix + "000").total()) == (None, 11)


@pytest.fixture(params=["sqlite", "postgres"])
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


@pytest.mark.parametrize("plan", ["segfault", "kill-worker"])
def test_one_bad_row_in_a_batch_is_found_and_poisoned_alone(cluster, plan):
    size, bad = (1000, 1437) if plan == "segfault" else (20, 27)
    job = cluster.shop.batched.delay(3 * size, bad, plan, batch_size=size, on_poison="skip")
    worker = cluster.start_worker()
    while wait_for(lambda w=worker: job.ready() or not w.alive, 150) and not job.ready():
        worker = cluster.start_worker()

    assert job.get(60) == expected(3 * size, without=[bad])
    calls = [(each["first"], each["size"]) for each in cluster.traced("batch")]
    singles = [(n, 1) for n in sorted([*range(size + 1, 2 * size + 1), bad, bad])]
    assert calls == [(1, size), (size + 1, size), *singles, (2 * size + 1, size)]
    [entry] = cluster.json("quarantine", "list")
    assert (entry["unit"], entry["attempts"], entry["status"]) == (bad, 3, "skipped")
    cluster.redis.client.flushall()
    wait_for(cluster.lz._wiring.dispatcher.rebuild.complete)
    cluster.cli("quarantine", "dismiss", "--all", "--yes")
    assert (cluster.lz.quarantine.list(), cluster.lz.jobs.show(job.id).skipped) == ([], 1)


def test_a_deferred_unit_can_be_released_while_its_job_runs(cluster):
    cluster.start_worker()
    job = cluster.start(5, {"2": "poison*1", "4": "hold"}, on_poison="defer")
    cluster.wait_for_unit(4)
    assert "Requested: retry" in cluster.cli("quarantine", "retry", job.id).stdout
    so_far = cluster.cli("outputs", job.id, "square")
    assert [json.loads(line)["unit"] for line in so_far.stdout.splitlines()] == [1, 3]
    assert "unfinished" in so_far.stderr
    cluster.set("go")
    assert (job.get(60), sorted(cluster.units())) == (expected(5), [1, 2, 2, 3, 4, 5])


def test_an_output_of_100_megabytes_comes_back_after_a_crash(cluster):
    cluster.start_worker()
    job = cluster.shop.large.delay(100)
    assert (job.get(120), cluster.units()) == (100 * 2**20, [1, 1, 1])
    assert len(json.dumps(cluster.records(job), default=str)) < 10_000


def test_outputs_as_csv_hold_no_formula(cluster, tmp_path):
    values = ["=1+1", " @x", "-5", -5, 'a,"b"\n', {"k": "é"}, None]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, values)))
    cluster.set("fixed")
    cluster.start_worker()
    job = cluster.shop.from_source.delay("jsonl", [str(tmp_path / "in")])
    job.get(60)
    printed = cluster.cli("outputs", job.id, "read", "--format", "csv").stdout
    cells = [row["output"] for row in csv.DictReader(io.StringIO(printed))]
    assert cells == ["'=1+1", "' @x", "'-5", "-5", 'a,"b"\n', '{"k": "é"}', ""]
