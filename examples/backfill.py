"""Add a bonus to every account, exactly once. Needs lazaretto[sql] and the database's driver.

    export DATABASE_URL=postgresql+psycopg://localhost/shop
    lazaretto run examples/backfill.py:add_bonus 10 --pilot 100

The table is `accounts (id PRIMARY KEY, balance)`.
"""

import os
from typing import Any

from celery import Celery
from sqlalchemy import Connection, text

from lazaretto import Job, Lazaretto, sources

lz = Lazaretto(Celery("backfill"))


@lz.job
def add_bonus(job: Job, bonus: int) -> int:
    def credit(account: dict[str, Any], connection: Connection) -> None:
        change = text("UPDATE accounts SET balance = balance + :bonus WHERE id = :id")
        connection.execute(change, {"bonus": bonus, "id": account["id"]})

    url = os.environ["DATABASE_URL"]
    accounts = sources.sql(url, "SELECT id FROM accounts", order_by="id")
    return len(job.map("credit", credit, accounts, transaction=url))
