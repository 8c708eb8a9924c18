"""Add a bonus to every account in PostgreSQL, exactly once. Needs lazaretto[sql] and psycopg.

    export DATABASE_URL=postgresql+psycopg://localhost/shop
    lazaretto run examples/backfill.py:add_bonus 10

The table is `accounts (id PRIMARY KEY, balance)`. A crash between a commit and its checkpoint runs
that unit again, so each one notes its idempotency key in the same transaction as its change.
"""

import os
from functools import partial
from typing import Any

from celery import Celery
from sqlalchemy import Engine, create_engine, text

from lazaretto import Job, Lazaretto, current_unit, sources

app = Celery("backfill")
lz = Lazaretto(app)


def connect() -> Engine:
    return create_engine(os.environ["DATABASE_URL"], pool_pre_ping=True)


def prepare(engine: Engine) -> None:
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE IF NOT EXISTS applied (key text PRIMARY KEY)"))


def credit(bonus: int, account: dict[str, Any], engine: Engine) -> None:
    with engine.begin() as connection:
        note = text("INSERT INTO applied VALUES (:key) ON CONFLICT DO NOTHING RETURNING key")
        if connection.execute(note, {"key": current_unit().idempotency_key}).first():
            change = text("UPDATE accounts SET balance = balance + :bonus WHERE id = :id")
            connection.execute(change, {"bonus": bonus, "id": account["id"]})


@lz.job
def add_bonus(job: Job, bonus: int) -> int:
    job.step("prepare", prepare, setup=connect)
    accounts = sources.sql(os.environ["DATABASE_URL"], "SELECT id FROM accounts", order_by="id")
    return len(job.map("credit", partial(credit, bonus), accounts, setup=connect))
