"""A store in one table of PostgreSQL."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlencode

from lazaretto.errors import ConfigError, Misconfigured, Unavailable
from lazaretto.storage.backends.base import PAGE

try:
    import psycopg
    from psycopg import errors, sql
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise ConfigError("A PostgreSQL store needs: pip install 'lazaretto[postgres]'") from None

# Each has a connection of its own. A new cursor for each statement would add a tenth to a write.
Cursor = psycopg.Cursor[tuple[Any, ...]]

_TABLE = """
CREATE TABLE IF NOT EXISTS {} (
    folder text COLLATE "C", name text COLLATE "C", data bytea NOT NULL, PRIMARY KEY (folder, name)
)"""
# A commit that is acknowledged before it is on disk would be no checkpoint.
_DURABLY = """
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off'"""
_INSERT = "INSERT INTO {} VALUES (%s, %s, %s) ON CONFLICT DO NOTHING"
_PATIENCE = {"connect_timeout": 3, "tcp_user_timeout": 10_000, "keepalives_idle": 10}


class PostgresStore:
    """The `Store` for `postgresql://`."""

    # Records stay as rows, where SQL can read them.
    overlap = 4
    burst = 4
    packs = False

    def __init__(self, url: str) -> None:
        address, _, query = url.partition("://")[2].partition("?")
        options = dict(parse_qsl(query))
        table = options.pop("table", "lazaretto")
        try:
            self._given: dict[str, Any] = (
                _PATIENCE | conninfo_to_dict(f"postgresql://{address}") | options
            )
            conninfo_to_dict(f"postgresql://?{urlencode(dict.fromkeys(options, 1))}")
        except psycopg.Error:  # whose text may hold the password
            raise ConfigError(
                "The PostgreSQL store's URL is not understood. Use "
                "postgresql://user:password@host:5432/database?table=lazaretto."
            ) from None
        if not re.fullmatch(r"\w{1,63}(\.\w{1,63})?", table):
            raise ConfigError(f"The store's table must be a name or schema.name, not {table!r}.")
        self._table = sql.Identifier(*table.split(".")).as_string()
        host = self._given.get("host", "")
        port = self._given.get("port", 5432)
        self.url = f"postgresql://{host}:{port}/{self._given.get('dbname', '')}?table={table}"
        # By process. A fork must neither use its parent's connections nor close them.
        self._idle: dict[int, list[Cursor]] = {}

    def create(self, key: str, data: bytes) -> bool:
        return bool(self._run(_INSERT, (*_split(key), data)))

    def get(self, key: str) -> bytes | None:
        found = self._run("SELECT data FROM {} WHERE folder = %s AND name = %s", _split(key))
        return found[0][0] if found else None

    def delete(self, *keys: str) -> None:
        if keys:
            pairs = "SELECT * FROM unnest(%s::text[], %s::text[])"
            columns = [*map(list, zip(*map(_split, keys), strict=True))]
            self._run(f"DELETE FROM {{}} WHERE (folder, name) IN ({pairs})", columns)

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        select = "SELECT name FROM {} WHERE folder = %s AND name > %s ORDER BY name LIMIT %s"
        return [name for (name,) in self._run(select, (folder, after, limit))]

    def _run(self, statement: str, values: Sequence[Any]) -> list[tuple[Any, ...]]:
        """The rows that were selected, or an empty one for each that was inserted."""
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            # One that has lain idle may have been closed by the server meanwhile.
            with suppress(IndexError, psycopg.OperationalError):
                return self._execute(idle.pop(), idle, statement, values)
            return self._execute(self._connect(), idle, statement, values)
        except psycopg.Error as error:
            reason = str(error).splitlines()[0].rpartition("failed: ")[2]
            refused = isinstance(error, psycopg.ProgrammingError) or re.search(
                "authentication|does not exist|no password", reason
            )
            kind = Misconfigured if refused else Unavailable
            raise kind(f"The store {self.url} cannot be used: {reason}.") from error

    def _connect(self) -> Cursor:
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **self._given)
        connection.execute(_DURABLY)
        # A pooler in transaction mode would lose prepared statements. It makes up a process id.
        backend = connection.execute("SELECT pg_backend_pid()").fetchone()
        if backend == (connection.info.backend_pid,):
            connection.prepare_threshold = 0
        return connection.cursor(binary=True)

    def _execute(
        self, cursor: Cursor, idle: list[Cursor], statement: str, values: Sequence[Any]
    ) -> list[tuple[Any, ...]]:
        query = statement.format(self._table).encode()
        is_insert = statement is _INSERT
        connection = cursor.connection
        try:
            try:
                cursor.execute(query, values, prepare=is_insert)
            except errors.UndefinedTable:
                # IF NOT EXISTS is no help against another process doing the same just now.
                with suppress(
                    errors.UniqueViolation, errors.DuplicateTable, errors.DuplicateObject
                ):
                    connection.execute(_TABLE.format(self._table).encode())
                cursor.execute(query, values, prepare=False)
            if is_insert:
                found: list[tuple[Any, ...]] = [()] * cursor.rowcount
            else:
                found = cursor.fetchall() if cursor.description else []
        except BaseException:
            connection.close()
            raise
        if len(idle) < self.overlap:
            idle.append(cursor)
        else:
            connection.close()
        return found


def _split(key: str) -> tuple[str, str]:
    folder, _, name = key.rpartition("/")
    return folder, name
