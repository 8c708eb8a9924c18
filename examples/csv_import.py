"""Import orders from a CSV file into SQLite, 500 rows to a transaction.

    lazaretto run examples/csv_import.py:import_orders examples/orders.csv orders.db

Bad rows are set aside until the others are in. Then patch or skip them, and run this again.
"""

import sqlite3
from contextlib import closing
from datetime import date
from decimal import Decimal
from functools import partial

from celery import Celery
from pydantic import BaseModel

from lazaretto import Job, Lazaretto, sources

app = Celery("csv_import")
lz = Lazaretto(app)


class Order(BaseModel):
    id: int
    product: str
    day: date
    total: Decimal


def insert(database: str, orders: list[Order]) -> None:
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(
            "CREATE TABLE IF NOT EXISTS orders (id PRIMARY KEY, product, day, total)"
        )
        rows = [(each.id, each.product, str(each.day), str(each.total)) for each in orders]
        # OR REPLACE, because the batch that was running at a crash runs again.
        connection.executemany("INSERT OR REPLACE INTO orders VALUES (?, ?, ?, ?)", rows)


@lz.job(on_poison="defer")
def import_orders(job: Job, path: str, database: str) -> int:
    orders = sources.csv(path, model=Order)
    return len(job.map("insert", partial(insert, database), orders, batch_size=500))
