"""What a row costs in a real worker, beside a plain loop over the same input in that process.

Arguments name the parts to run.
"""

import csv
import gzip
import json
import os
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import sqlalchemy as sa
from cluster import LAZARETTO
from measuring import customer, milliseconds, sized
from rig import interleaved, report, run_parts, spread
from servers import BUCKET, Postgres

ROWS = sized(300_000, 100_000, 2000)
# A job's own cost weighs on so few.
FEW = sized(5000, 5000, 100)
AUTO = {"checkpoint": "auto"}


def customers(count):
    return [*map(customer, range(count))]


def write_csv(path, rows):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def write_table(url, rows):
    columns = "id integer PRIMARY KEY, name text, city text, score integer, plan text"
    insert = "INSERT INTO customers VALUES (:id, :name, :city, :score, :plan)"
    with sa.create_engine(url).begin() as connection:
        connection.execute(sa.text(f"CREATE TABLE customers ({columns})"))
        connection.execute(sa.text(insert), rows)
    return url


def compare(rig, title, target, job, *args, **options):
    taken = interleaved(5, both=lambda: rig.send(job, *args, **options).get(3600))
    report(f"{title}, microseconds a row", *zip(*taken["both"], strict=True), target)


def five_short_fields(make):
    rig = make("minio").with_workers(jobs="row_jobs")
    local = make("directory").with_workers(jobs="row_jobs")
    rows, here = customers(ROWS), rig.folder
    (here / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), here / "rows.parquet")
    table = write_csv(here / f"{ROWS}.csv", rows)
    postgres = Postgres()
    try:
        for title, kind, path, target in (
            ("csv / csv.DictReader", "csv", table, 6),
            ("jsonl / json.loads", "jsonl", f"{here}/rows.jsonl", 4),
            ("parquet / to_pylist", "parquet", f"{here}/rows.parquet", 6),
            ("sql on SQLite / dicts", "sql", write_table(f"sqlite:///{here}/db", rows), 3),
            ("sql on PostgreSQL / dicts", "sql", write_table(postgres.url, rows), 3),
            ("a generator of dicts / csv.DictReader", "dicts", table, 6),
            ("queryset / iterator()", "queryset", f"{here}/db", 2),
        ):
            job = f"at most {target}", "read_rows", kind, path
            compare(rig, f'{title}, "auto"', *job, **AUTO)
            compare(rig, f"{title}, batch_size=1000", *job, batch_size=1000)
            compare(local, f"{title}, the same on a directory", *job, batch_size=1000)
    finally:
        postgres.stop()
    compare(rig, "concurrency=8 / ThreadPoolExecutor.map", "at most 1.5", "on_threads", ROWS // 3)


def other_inputs(make):
    rig = make("minio").with_workers(jobs="row_jobs")
    for count in {FEW, sized(200_000, FEW, FEW)}:
        here = rig.folder / str(count)
        (here / "files").mkdir(parents=True)
        rows = customers(count)
        some = rows[: count // 10]
        wide = [{f"{k}{n}": v for n in range(40) for k, v in row.items()} for row in some]
        long = [row | {"name": f"{row['name']}, and more.\n" * 200} for row in some]
        put = partial(rig.minio.client.put_object, Bucket=BUCKET, Body=b"x")
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda row: put(Key=f"{count}/{row['id']}"), some))  # noqa: B023
        for row in some:
            (here / "files" / str(row["id"])).touch()
        table = write_csv(here / "rows.csv", rows)
        for title, size, *arguments in (
            ("csv", count, "csv", table),
            ("csv with key=", count, "csv", table, "id"),
            ("csv with a model / DictReader and validation", count, "model", table),
            ("csv, gzipped", count, "csv", write_csv(here / "rows.csv.gz", rows)),
            ("csv with 200 columns", len(some), "csv", write_csv(here / "wide.csv", wide)),
            ("csv with 5 kB over 200 lines", len(some), "csv", write_csv(here / "long.csv", long)),
            ("files / rglob", len(some), "files", f"{here}/files"),
            ("s3 / list_objects_v2", len(some), "s3", f"s3://{BUCKET}/{count}/"),
        ):
            compare(rig, f"{size:,} of {title}", "", "read_rows", *arguments, **AUTO)
        compare(rig, f"{count:,} typed outputs / model_dump_json", "", "typed_outputs", count)
        compare(rig, f"{count:,} outputs as items / json.loads", "", "over_outputs", count)


def afterwards(make):
    """An export, a redo of one unit, and the pages, beside the job itself."""
    rig = make("minio").with_workers(jobs="row_jobs")
    flower = rig.start_flower("--address=127.0.0.1")
    for count in {FEW, sized(1_000_000, FEW, FEW)}:
        write_csv(rig.folder / "rows.csv", customers(count))
        job = rig.send("copy_rows", "rows.csv")
        running = milliseconds(partial(job.get, 3600))

        def export(form, job=job):
            command = [*LAZARETTO, "-A", "shop_app", "outputs", job.id, "work", "--format", form]
            with (rig.folder / "export").open("wb") as file:
                run = partial(subprocess.run, env=os.environ | rig.environment, check=True)
                return milliseconds(lambda: run([*command, "--flat"], stdout=file))

        def redo(job=job):
            new = rig.cli("redo", job.id, "--stage", "work", "--key", "7", "--yes", "--json")
            return milliseconds(
                lambda: rig.shop.app.AsyncResult(json.loads(new.stdout)["id"]).get()
            )

        def page(path, job=job):
            url = f"{flower}/jobs/{job.id}{path}"
            return milliseconds(lambda: urllib.request.urlopen(url).read())

        measures = {
            f"export as {each}": partial(export, each) for each in ("csv", "jsonl", "parquet")
        }
        measures |= {f"the page ID{each}": partial(page, each) for each in ("", "/outputs", "/log")}
        taken = interleaved(3, **measures, **{"redo of one unit": redo})
        print(f"| {count:,} rows: the job, ms | {running:.0f} |")
        for name, samples in taken.items():
            print(f"| {count:,} rows: {name}, ms | {spread(samples)} |", flush=True)


if __name__ == "__main__":
    run_parts(five_short_fields, other_inputs, afterwards)
