"""Accounts in a real database, and the app whose job credits them under `transaction=`.

The database is the oracle: an account that was credited once has a balance of 1.
"""

import uuid
from functools import cache

import shop
import sqlalchemy as sa
from faults import misbehave
from sqlalchemy.orm import sessionmaker

from lazaretto import current_unit, sources


@cache
def engine_for(url):
    plain = {"prepare_threshold": None} if "psycopg" in url else {}
    return sa.create_engine(url, connect_args=plain)


class Bank:
    """A new database on the server at `server_url`, or in that folder for SQLite."""

    def __init__(self, server_url):
        name = f"bank{uuid.uuid4().hex}"
        if "://" in server_url:
            server = sa.create_engine(
                server_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool
            )
            with server.connect() as connection:
                connection.exec_driver_sql(f"CREATE DATABASE {name}")
            self.url = str(sa.make_url(server_url).set(database=name))
        else:
            self.url = f"sqlite:///{server_url}/{name}"
        self.engine = engine_for(self.url)

    def at_port(self, port):
        return str(sa.make_url(self.url).set(port=port))

    def sql(self, statement):
        with self.engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return [*map(tuple, result)] if result.returns_rows else None

    def open_accounts(self, count, table="accounts"):
        self.sql(f"CREATE TABLE {table} (id INT PRIMARY KEY, balance INT NOT NULL)")
        rows = ", ".join(f"({number}, 0)" for number in range(1, count + 1))
        self.sql(f"INSERT INTO {table} VALUES {rows}")

    def balances(self, table="accounts"):
        return [balance for (balance,) in self.sql(f"SELECT balance FROM {table} ORDER BY id")]

    def our_rows(self):
        return self.sql("SELECT count(*) FROM lazaretto_commits")[0][0]


def add_one(account, connection=None, table="accounts"):
    """Credit an account by its id or its row, or a list of them. Returns the id, or the ids."""
    if isinstance(account, list):
        return [add_one(each, connection, table) for each in account]
    number = account["id"] if isinstance(account, dict) else account
    change = f"UPDATE {table} SET balance = balance + 1 WHERE id = {number}"
    if isinstance(connection, str):
        from django.db import connections

        connections[connection].cursor().execute(change)
    else:
        connection.execute(sa.text(change))
    return number


def use_in_django(url):
    """Return an alias for the database, which is the default one if it is the first."""
    import django
    import pymysql
    from django.conf import settings
    from django.db import connections

    pymysql.install_as_MySQLdb()
    url = sa.make_url(url)
    engine = url.get_backend_name().replace("sqlite", "sqlite3")
    database = {"ENGINE": f"django.db.backends.{engine}", "NAME": url.database}
    database |= {"USER": url.username, "HOST": url.host, "PORT": url.port}
    if not settings.configured:
        settings.configure(DATABASES={"default": database})
        django.setup()
    alias = f"{url.database}-{url.port}"
    connections.settings[alias] = connections.settings["default"] | database
    return alias


def credit(job, url, count, faults=None, via="engine", table="accounts", where=None, **options):
    """Credit the first `count` accounts or, with `where`, those that a query finds."""
    database = use_in_django(url) if via == "django" else url if via == "url" else engine_for(url)
    if via == "session":
        database = sessionmaker(database)

    def unit(account, connection=database):
        credited = add_one(account, connection, table)
        for each in current_unit().batch if faults is not None else ():
            misbehave(faults.get(str(each.number)), "unit", job=job.id, n=each.number)
        return credited

    accounts = range(1, count + 1)
    if where:
        query = f"SELECT id FROM {table} WHERE {where}"
        accounts = sources.sql(url, query, order_by="id", page_size=100)
    return list(job.map("credit", unit, accounts, transaction=database, **options))


def build(**given):
    built = shop.build(**given)
    built.credit = built.lz.job(name="credit")(credit)
    return built
