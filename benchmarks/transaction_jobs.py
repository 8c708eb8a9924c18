"""What the worker of `transactions.py` runs: backfills, and the plain loops beside them."""

import time
from functools import cache

import sqlalchemy as sa
from bank import use_in_django
from shop_app import app

from lazaretto import sources

ONE = sa.text("UPDATE accounts SET balance = balance + 1 WHERE id = :id")
MANY = sa.text("UPDATE accounts SET balance = balance + 1 WHERE id = ANY(:ids)")
PAGE = sa.text("SELECT id FROM accounts WHERE id > :id AND id <= :last ORDER BY id LIMIT 1000")
engine_for = cache(sa.create_engine)


def credit(number: int, connection) -> None:
    connection.execute(ONE, {"id": number})


def credit_all(numbers: list[int], connection) -> None:
    connection.execute(MANY, {"ids": numbers})


def credit_rows(rows: list[dict], connection) -> None:
    credit_all([row["id"] for row in rows], connection)


@cache
def model():
    from django.db import models

    meta = type("Meta", (), {"app_label": "bank", "db_table": "accounts"})
    fields = {"balance": models.IntegerField(), "Meta": meta, "__module__": __name__}
    return type("Account", (models.Model,), fields)


def credit_in_django(number: int) -> None:
    from django.db.models import F

    model().objects.filter(pk=number).update(balance=F("balance") + 1)


@app.lazaretto.job(name="backfill")
def backfill(job, url, how, count, **options):
    engine, items = engine_for(url), range(1, count + 1)
    if how == "credit_rows":
        query = f"SELECT id FROM accounts WHERE id <= {count}"
        items = sources.sql(engine, query, order_by="id", page_size=1000)
    database = bool(use_in_django(url)) if how == "credit_in_django" else engine
    began = time.perf_counter()
    job.map("credit", globals()[how], items, transaction=database, **options)
    return (time.perf_counter() - began) * 1000 / count


@app.task(name="plain_loop")
def plain_loop(url, how, count):
    engine = engine_for(url)
    began = time.perf_counter()
    if how == "credit_in_django":
        from django.db.transaction import atomic

        use_in_django(url)
        for number in range(1, count + 1):
            with atomic():
                credit_in_django(number)
    for first in range(0, count * (how != "credit_in_django"), 1 if how == "credit" else 1000):
        with engine.begin() as connection:
            if how == "credit":
                credit(first + 1, connection)
            elif how == "credit_all":
                credit_all([*range(first + 1, first + 1001)], connection)
            else:
                rows = connection.execute(PAGE, {"id": first, "last": count}).mappings()
                credit_rows([*map(dict, rows)], connection)
    return (time.perf_counter() - began) * 1000 / count
