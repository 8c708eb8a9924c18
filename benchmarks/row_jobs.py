"""The jobs of `rows.py`. Each reads its input with a plain loop first, and then as a map."""

import csv
import gzip
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pyarrow.parquet as pq
import sqlalchemy as sa
from faults import folder
from measuring import customer
from pydantic import BaseModel
from shop_app import app

from lazaretto import sources

lz = app.lazaretto
QUERY = "SELECT * FROM customers"


class Customer(BaseModel):
    id: int
    name: str
    city: str
    score: int
    plan: str


@cache
def customer_model(path):
    import django
    from django.conf import settings

    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": path}}
    )
    django.setup()
    from django.db import models

    class Row(models.Model):
        name, city, plan = (models.CharField(max_length=40) for _ in range(3))
        score = models.IntegerField()

        class Meta:
            app_label, db_table = "bench", "customers"

    return Row


def read_csv(path):
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", newline="") as file:
        yield from csv.DictReader(file)


def read_jsonl(path):
    with open(path) as file:
        yield from map(json.loads, file)


def read_parquet(path):
    for batch in pq.ParquetFile(path).iter_batches(1000):
        yield from batch.to_pylist()


def read_sql(url):
    with sa.create_engine(url).connect() as connection:
        yield from map(dict, connection.execute(sa.text(f"{QUERY} ORDER BY id")).mappings())


def list_bucket(url):
    import boto3

    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    pages = boto3.client("s3").get_paginator("list_objects_v2")
    for page in pages.paginate(Bucket=bucket, Prefix=prefix):
        yield from page.get("Contents", [])


def dicts(path):
    """As many as the CSV file beside them has."""
    return map(customer, range(int(Path(path).stem)))


# For each kind of input: the plain loop that it is compared with, and the map's items.
INPUTS = {
    "csv": (read_csv, sources.csv),
    "model": (
        lambda path: map(Customer.model_validate, read_csv(path)),
        lambda path: sources.csv(path, model=Customer),
    ),
    "jsonl": (read_jsonl, sources.jsonl),
    "parquet": (read_parquet, sources.parquet),
    "sql": (read_sql, lambda url: sources.sql(url, QUERY, order_by="id")),
    "dicts": (read_csv, dicts),
    "queryset": (
        lambda path: customer_model(path).objects.order_by("pk").iterator(),
        lambda path: sources.queryset(customer_model(path).objects.all()),
    ),
    "files": (lambda path: sorted(p for p in Path(path).rglob("*") if p.is_file()), sources.files),
    "s3": (list_bucket, sources.s3),
}


def one(row) -> int:
    return 1


def one_each(rows) -> list[int]:
    return [1] * len(rows)


def microseconds_each(work):
    """`work` returns how many rows it has seen."""
    began = time.perf_counter()
    count = work()
    return (time.perf_counter() - began) * 1e6 / count


def count(rows):
    return sum(1 for _ in rows)


@lz.job(name="read_rows")
def read_rows(job, kind, path, key=None, **options):
    plain, items = INPUTS[kind]
    fn = one_each if "batch_size" in options else one
    options |= {"key": lambda row: row[key]} if key else {}
    return (
        microseconds_each(lambda: len(job.map("work", fn, items(path), **options))),
        microseconds_each(lambda: count(plain(path))),
    )


@lz.job(name="on_threads")
def on_threads(job, units):
    def plain():
        with ThreadPoolExecutor(8) as threads:
            return count(threads.map(one, range(units)))

    def ours():
        return len(job.map("work", one, range(units), concurrency=8, checkpoint="auto"))

    return microseconds_each(ours), microseconds_each(plain)


def typed(number) -> Customer:
    return Customer(**customer(number))


@lz.job(name="typed_outputs")
def typed_outputs(job, units):
    return (
        microseconds_each(lambda: len(job.map("work", typed, range(units), checkpoint="auto"))),
        microseconds_each(lambda: count(typed(n).model_dump_json() for n in range(units))),
    )


@lz.job(name="over_outputs")
def over_outputs(job, units):
    made = job.map("make", customer, range(units), checkpoint="auto")
    lines = [json.dumps(customer(number)) for number in range(units)]
    return (
        microseconds_each(lambda: len(job.map("work", one, made, checkpoint="auto"))),
        microseconds_each(lambda: count(map(json.loads, lines))),
    )


@lz.job(name="copy_rows")
def copy_rows(job, name):
    job.map("work", dict, sources.csv(folder() / name), checkpoint="auto", returns=dict[str, str])
