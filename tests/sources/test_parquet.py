"""A Parquet file as a source, against what was written and pyarrow's own reading of it."""

import copy
import gzip
import json
import os
import pickle
import random
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from inline import Bench, entries, items, mapping
from pydantic import BaseModel, create_model
from servers import BUCKET

from lazaretto import Poison, sources
from lazaretto.errors import Unavailable, UsageError
from lazaretto.sources._s3 import open_bucket
from lazaretto.values.digest import digest

# Small files, each written by the program that it is named after. DuckDB wrote the variant.
WRITTEN = Path(__file__).with_name("parquet")
# With these, files of different numbers have the same size and the same footer.
BARE = {"compression": "none", "write_statistics": False, "use_dictionary": False}
NOON = datetime(2024, 3, 31, 12, tzinfo=UTC)
KINDS = {
    "int": pa.array([-(2**63), None, 3]),
    "unsigned": pa.array([2**64 - 1, None, 0], pa.uint64()),
    "float": pa.array([0.1, None, float("inf")], pa.float32()),
    "text": ["é\n", None, ""],
    "bytes": [b"\xff\0", None, b""],
    "decimal": pa.array([Decimal("1.10"), None, Decimal("9" * 36)], pa.decimal128(38, 2)),
    "zoned": pa.array([NOON, None, NOON], pa.timestamp("us", "Europe/Prague")),
    "naive": pa.array([1, None, -(10**15)], pa.timestamp("us")),
    "date": [date.min, None, date.max],
    "time": [time(1, 2, 3, 4), None, time()],
    "duration": [timedelta(days=-1), None, timedelta()],
    "nulls": [None, None, None],
    "dictionary": pa.array(["a", None, "b"]).dictionary_encode(),
    "nested": [{"b": [{"c": 1}, None]}, None, {"b": []}],
    "nested.b": [1, 2, 3],
    "map": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int8())),
}


@pytest.fixture
def save(tmp_path):
    def save(columns, rows_in_group=None, **options):
        pq.write_table(pa.table(columns), tmp_path / "in.parquet", rows_in_group, **options)
        return tmp_path / "in.parquet"

    return save


@pytest.fixture
def reads(monkeypatch):
    """The offset and the length of each read of a local file."""
    found = []
    pread = os.pread

    def counting(file, length, offset):
        data = pread(file, length, offset)
        found.append((offset, len(data)))
        return data

    monkeypatch.setattr(os, "pread", counting)
    return found


def noise(rows, size):
    generator = random.Random(1)
    return {"n": range(rows), "noise": [generator.randbytes(size) for _ in range(rows)]}


def cursor_after(source, rows):
    return next(islice(source.read(None), rows - 1, None)).cursor


@pytest.mark.parametrize("rows_in_group", [1, 2, 3])
@pytest.mark.parametrize(
    "columns", [None, ["text", "int"], ["nested.b"], ["nested.b", "nested", "map"]]
)
def test_rows_are_those_of_pyarrow(save, rows_in_group, columns):
    path = save(KINDS, rows_in_group)
    source = sources.parquet(path, columns=columns)
    table = pq.read_table(path)
    assert repr(items(source)) == repr(table.select(columns or [*KINDS]).to_pylist())
    assert [entry.key for entry in source.read(None)] == ["1", "2", "3"]
    assert len({entry.mark for entry in source.read(None)}) == source.total() == 3


@pytest.mark.parametrize("sizes", [[], [0], [0, 2, 0, 0, 1, 0], [600, 1, 300]])
def test_row_groups_of_any_size(tmp_path, sizes):
    path = tmp_path / "in"
    schema = pa.schema({"n": pa.int64()})
    with pq.ParquetWriter(path, schema) as writer:
        for size in sizes:
            writer.write_table(pa.table({"n": range(size)}, schema))
    source = sources.parquet(path)
    found = list(source.read(None))
    assert [entry.item for entry in found] == pq.read_table(path).to_pylist()
    assert source.total() == sum(sizes)
    for done in (each for each in (1, 2, 3, 255, 256, 257, 600, 601, 901) if each <= len(found)):
        assert list(source.read(found[done - 1].cursor)) == found[done:]


def nested(times):
    """Columns that have each of `times` alone, in a struct, in a list and in a map."""
    offsets = [*range(len(times) + 1)]
    return {
        "at": times,
        "struct": pa.StructArray.from_arrays([offsets[1:], times], ["n", "at"]),
        "list": pa.ListArray.from_arrays(offsets, times),
        "map": pa.MapArray.from_arrays(offsets, ["k"] * len(times), times),
    }


def nested_rows(values):
    return [
        {"at": at, "struct": {"n": n, "at": at}, "list": [at], "map": [("k", at)]}
        for n, at in enumerate(values, 1)
    ]


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_int96_times_are_right_in_every_year(save, zone):
    times = [datetime.min, datetime(1500, 1, 2, 3), datetime(1960, 1, 2, 3), datetime.max]
    times = [each.replace(tzinfo=zone and ZoneInfo(zone)) for each in times] + [None]
    path = save(nested(pa.array(times, pa.timestamp("us", zone))), 3, flavor="spark")
    assert repr(items(sources.parquet(path))) == repr(nested_rows(times))


def test_int96_times_stay_in_step_over_batches_and_row_groups(save):
    times = pa.array(range(700), pa.timestamp("ns"))
    path = save({"n": range(700), "at": times}, 600, flavor="spark", store_schema=False)
    source = sources.parquet(path, columns=["at", "n"])
    rows = [entry.item for entry in source.read(cursor_after(source, 300))]
    assert [(row["n"], row["at"].nanosecond) for row in rows] == [(n, n) for n in range(300, 700)]


def test_int96_times_before_1970_from_an_older_pyarrow():
    # Version 17 wrote these with flavor="spark", and gave each a negative time of day.
    rows = items(sources.parquet(WRITTEN / "pyarrow17.parquet"))
    assert [(str(row["us"]), str(row["ns"])) for row in rows] == [
        ("0001-01-01 03:00:00", "1700-01-01 03:00:00.000000384"),
        ("1500-01-01 03:00:00", "1969-12-31 23:59:59.999999999"),
        ("1960-01-01 03:00:00", "1960-01-01 03:00:00"),
        ("2544-01-01 03:00:00", "2020-01-01 03:00:00.000000616"),
    ]


NANOS = [
    (pa.timestamp("ns"), -1, datetime, "1969-12-31 23:59:59.999999999"),
    (pa.timestamp("ns", "+05:30"), 1, datetime, "1970-01-01 05:30:00.000000001+05:30"),
    (
        pa.timestamp("ns", "Europe/Prague"),
        1729992600 * 10**9 + 20,
        datetime,
        "2024-10-27 02:30:00.000000020+01:00",
    ),
    (pa.time64("ns"), 1001, time, "00:00:00.000001001"),
    (pa.duration("ns"), 1, timedelta, "0:00:00.000000001"),
    (pa.duration("ns"), -1, timedelta, "-1 day, 23:59:59.999999999"),
]


@pytest.mark.parametrize(("kind", "count", "base", "text"), NANOS)
@pytest.mark.parametrize("flavor", [None, "spark"])
def test_nanoseconds_are_never_cut_off(save, kind, count, base, text, flavor):
    path = save(nested(pa.array([count, count - count % 1000, None], kind)), flavor=flavor)
    rows = items(sources.parquet(path))
    exact, whole, _ = (row["at"] for row in rows)
    assert rows == nested_rows([exact, whole, None])
    assert isinstance(exact, base) and type(whole) is base and str(exact) == text
    assert getattr(exact, "nanoseconds" if base is timedelta else "nanosecond") == count % 1000
    assert whole < exact and whole != exact and len({whole, exact, copy.copy(exact)}) == 2
    for again in copy.deepcopy(rows), pickle.loads(pickle.dumps(rows)):
        assert (repr(again), digest(again)) == (repr(rows), digest(rows))
    model = create_model("Row", at=(base | None, ...))
    assert [row.at for row in sources.parquet(path, model=model)] == [exact, whole, None]


@pytest.mark.parametrize("kind", [pa.timestamp("ns"), pa.time64("ns"), pa.duration("ns")])
def test_rows_that_differ_by_a_nanosecond_are_told_apart(save, kind):
    one, other = entries(sources.parquet(save({"at": pa.array([1, 2], kind)})))
    assert one.mark != other.mark and digest(one.item) != digest(other.item)


@pytest.mark.parametrize(("kind", "count"), [each[:2] for each in NANOS])
def test_nanoseconds_come_back_from_an_output(lz, save, kind, count):
    source = sources.parquet(save(nested(pa.array([count], kind))))
    outputs = []
    Bench(lz, lambda job: outputs.extend(job.map("s", lambda row: row, source))).result()
    assert repr(outputs) == repr(items(source))


def indexed(name="id", stop=4):
    """What pandas writes for a range as the index, with the rest of its metadata left out."""
    index = {"kind": "range", "name": name, "start": 10, "stop": stop, "step": -2}
    return pa.table({"n": [1, 2, 3]}, metadata={"pandas": json.dumps({"index_columns": [index]})})


@pytest.mark.parametrize("columns", [None, ["id"], ["n"], ["id", "n"]])
def test_a_named_range_index_is_a_column(save, columns):
    rows = [{"n": 1, "id": 10}, {"n": 2, "id": 8}, {"n": 3, "id": 6}]
    found = items(sources.parquet(save(indexed(), 2), columns=columns))
    assert repr(found) == repr([{name: row[name] for name in columns or row} for row in rows])


@pytest.mark.parametrize(
    ("table", "first"),
    [
        (indexed(name=None), {"n": 1}),
        (indexed(stop=0), {"n": 1}),
        (indexed(name="n"), {"n": 1, "__index_level_0__": 10}),
        (indexed().replace_schema_metadata({"pandas": "{"}), {"n": 1}),
    ],
)
def test_a_range_index_without_a_name_or_length_that_fits(save, table, first):
    assert items(sources.parquet(save(table)))[0] == first


def test_the_types_of_pandas():
    path = WRITTEN / "pandas.parquet"
    with pytest.raises(UsageError, match=r"column 'month', which holds pandas periods.*columns="):
        list(sources.parquet(path))
    assert items(sources.parquet(path, columns=["id", "span"])) == [
        {"id": 7, "span": {"left": 0, "right": 1, "closed": "left"}},
        {"id": 8, "span": {"left": 1, "right": 2, "closed": "left"}},
    ]


@pytest.mark.parametrize(
    ("column", "first", "fault"),
    [
        ("interval", timedelta(2, 3.5), "an interval of 14 months"),
        ("intervals", {"all": [timedelta(1), None]}, "an interval of 1 months"),
        ("time", time(1, 2, 3), "before 24:00"),
        ("date", date.max, "infinity"),
        ("timestamp_ns", datetime(2020, 1, 1), "infinity"),
    ],
)
def test_the_types_of_duckdb(column, first, fault):
    good, bad = items(sources.parquet(WRITTEN / "duckdb.parquet", columns=column))
    assert good == {column: first}
    assert f"column {column!r}" in bad and fault in bad and "columns=" in bad


def test_a_time_with_a_zone_from_duckdb():
    first, _ = sources.parquet(WRITTEN / "duckdb.parquet", columns="timetz")
    assert first == {"timetz": time(1, 2, 3, tzinfo=UTC)}


def test_a_variant_is_not_given_as_its_bytes():
    with pytest.raises(UsageError, match=r"column 'variant', which holds VARIANT.*columns="):
        list(sources.parquet(WRITTEN / "variant.parquet"))


def test_a_value_that_python_cannot_hold_poisons_only_its_row(save):
    text = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    path = save({"text": text, "day": pa.array([0, 0, 2**30], pa.date32())})
    first, second, third = items(sources.parquet(path))
    assert first == {"text": "a", "day": date(1970, 1, 1)}
    assert "Row 2 of in.parquet has a value in the column 'text'" in second
    assert "Row 3 of in.parquet has a value in the column 'day'" in third


class Order(BaseModel):
    n: int


def test_a_row_that_does_not_fit_its_model_is_parked_and_can_be_patched(lz, save):
    source = sources.parquet(save({"n": [1, None, 3]}), model=Order)
    assert items(source)[::2] == [Order(n=1), Order(n=3)]
    with pytest.raises(Poison, match=r"Row 2 of in\.parquet does not fit Order: n: "):
        list(source)
    bench = mapping(lz, lambda order: order.n, source)
    assert bench.parked().unit == 2
    bench.queue.patch("job", {"n": 7})
    assert bench.result() == [["1", 1], ["2", 7], ["3", 3]]


def test_a_resume_reads_only_the_footer_and_from_its_row_group_on(save, reads):
    path = save(noise(1000, 2000), 100, **BARE)
    source = sources.parquet(path)
    cursor = cursor_after(source, 850)
    reads.clear()
    assert [entry.item["n"] for entry in source.read(cursor)] == [*range(850, 1000)]
    start = pq.read_metadata(path).row_group(8).column(0).data_page_offset
    assert min(offset for offset, _ in reads) == start
    assert sum(length for _, length in reads) < path.stat().st_size - start + 100_000


def test_a_huge_row_group_is_never_in_memory(save, reads):
    path = save(noise(20_000, 2000), write_batch_size=100, **BARE)
    before = pa.total_allocated_bytes()
    most = max(pa.total_allocated_bytes() for _ in sources.parquet(path)) - before
    assert most + max(length for _, length in reads) < path.stat().st_size / 4


@pytest.mark.parametrize("numbers", [[2, 1, 3, 4], [1, 2, 4, 3]], ids=["behind", "ahead"])
def test_a_change_is_noticed_with_the_same_size_footer_and_mtime(save, numbers):
    path = save({"n": [1, 2, 3, 4]}, 2, **BARE)
    old = path.read_bytes()
    was = path.stat()
    source = sources.parquet(path)
    cursor = cursor_after(source, 2)
    save({"n": numbers}, 2, **BARE)
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert path.stat().st_size == was.st_size
    with pytest.raises(sources.SourceChanged, match="It had 4 rows, and now has as many"):
        source.read(cursor)
    path.write_bytes(old[:-1])
    with pytest.raises(sources.SourceChanged, match="cut short"):
        source.read(cursor)
    path.write_bytes(old)
    assert [entry.item["n"] for entry in source.read(cursor)] == [3, 4]


@pytest.mark.parametrize("rows_in_group", [2, 6])
@pytest.mark.parametrize("put", [os.replace, lambda new, old: old.write_bytes(new.read_bytes())])
def test_a_file_that_is_replaced_while_it_is_read(save, tmp_path, rows_in_group, put):
    other = save({"n": range(10, 16)}, rows_in_group, **BARE).rename(tmp_path / "other")
    path = save({"n": range(6)}, rows_in_group, **BARE)
    (tmp_path / "copy").write_bytes(path.read_bytes())
    rows = iter(sources.parquet(path))
    assert next(rows) == {"n": 0}
    put(tmp_path / "copy", path)
    assert [row["n"] for row in rows] == [1, 2, 3, 4, 5]

    rows = iter(sources.parquet(path))
    next(rows)
    put(other, path)
    with pytest.raises(sources.SourceChanged):
        for row in rows:
            assert row["n"] < 10


@pytest.mark.parametrize(
    ("now", "rest"),
    [([1, 2, 30, 4], [30, 4]), ([0, 1, 2, 4], [4]), ([2, 5], [5]), ([7, 8, 9], None), ([], [])],
)
def test_accept_goes_on_after_the_last_finished_row(lz, save, now, rest):
    def unit(row):
        if row["n"] == 3:
            raise Poison("no")
        return row["n"]

    path = save({"n": [1, 2, 3, 4]}, 3)
    bench = Bench(
        lz, lambda job: [*job.map("s", unit, sources.parquet(path)).items()], restless=True
    )
    assert bench.parked().unit == 3
    save({"n": now}, 2)
    bench.queue.retry("job")
    assert bench.parked().cause == "source_changed"
    bench.queue.accept("job")
    if rest is None:
        assert "nothing shows where to go on" in bench.parked().detail
    else:
        assert bench.result() == [[str(key), n] for key, n in enumerate([1, 2, *rest], 1)]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"n\n1\n2\n3\n4\n", "is not a Parquet file. For text"),
        (gzip.compress, "a gzip file"),
        (lambda data: data[:-10], "is cut short"),
        (lambda data: data[:4] + b"\xff" * 20 + data[24:], "row group of rows 1 to 2"),
        (lambda data: data.replace(b"third", b"thirt"), "row group of rows 3 to 3"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(save, spoil, message):
    path = save({"n": ["first", "second", "third"]}, 2, write_page_checksum=True, **BARE)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(UsageError, match=f"^in.parquet .*{message}"):
        list(sources.parquet(path))


def test_a_wrong_call_says_the_way_out(save, tmp_path, monkeypatch):
    path = save(pa.table([[1], [2], [3]], names=["a", "a", "b"]))
    assert list(sources.parquet(path, columns=["b"])) == [{"b": 3}]
    for where, options, message in [
        (path, {}, "2 columns named 'a'"),
        (path, {"columns": ["b", "B"]}, "no column 'B'.*'a', 'b'"),
        (path, {"columns": []}, "columns= takes names"),
        (path, {"model": dict}, "model= takes"),
        (tmp_path, {}, "is a folder"),
        ("s3://bucket/table/", {}, "is a folder"),
    ]:
        with pytest.raises(UsageError, match=message):
            list(sources.parquet(where, **options))
    with pytest.raises(FileNotFoundError):
        list(sources.parquet(tmp_path / "missing"))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UsageError, match=r"lazaretto\[parquet\]"):
        sources.parquet(path)


def test_pyarrow_is_imported_only_on_use():
    code = "import sys, lazaretto.sources, lazaretto.cli.exports; exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_kill_at_every_row(shared, save):
    path = save({"n": [1, 2, 3], "tags": [["a"], None, []]}, 2)
    job = shared.shop.from_source.delay("parquet", [str(path)])
    assert job.get(60) == pq.read_table(path).to_pylist()
    assert shared.units(job) == [1, 1, 2, 2, 3, 3]


@pytest.fixture
def upload(proxy, cluster, minio):
    cluster.shop  # noqa: B018  (points this process at the server)
    open_bucket.cache_clear()

    def upload(path):
        key = f"in-{cluster.prefix}/{path.name}"
        minio.client.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes())
        return f"s3://{BUCKET}/{key}"

    yield upload
    open_bucket.cache_clear()


def test_a_file_in_s3_is_resumed_by_range_and_checked(proxy, upload, save):
    path = save(noise(100, 10**5), 5)
    source = sources.parquet(upload(path))
    assert list(source) == pq.read_table(path).to_pylist()
    cursor = cursor_after(source, 92)
    upload(path)
    proxy.requests.clear()
    assert [entry.item["n"] for entry in source.read(cursor)] == [*range(92, 100)]
    assert [method for method, _ in proxy.requests].count("GET") == 2, "the footer and one range"

    rows = iter(source)
    next(rows)
    upload(save(pq.read_table(path).slice(91, 2)))
    with pytest.raises(sources.SourceChanged, match="It had 100 rows, and now has 2"):
        list(rows)
    with pytest.raises(sources.SourceChanged):
        source.read(cursor)
    assert [(each.key, each.item["n"]) for each in source.read_changed(cursor)] == [("93", 92)]


@pytest.mark.long
def test_an_outage_of_s3_is_not_taken_for_damage(proxy, upload, save):
    rows = iter(sources.parquet(upload(save(noise(30, 10**5), 5))))
    next(rows)
    proxy.fault = lambda method, path: 503
    with pytest.raises(Unavailable):
        list(rows)
