"""A store in one table of PostgreSQL."""

import os
import re
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast
from urllib.parse import parse_qsl, urlencode

from lazaretto.errors import ConfigError, Misconfigured, Unavailable
from lazaretto.storage.backends.base import PAGE, Patience, Preceding

try:
    import psycopg
    from psycopg import errors, sql
    from psycopg.conninfo import conninfo_to_dict
except ImportError:
    raise ConfigError("A PostgreSQL store needs: pip install 'lazaretto[postgres]'") from None

T = TypeVar("T")
# Each has a connection of its own. A new cursor for each statement would add a tenth to a write.
Cursor = psycopg.Cursor[tuple[Any, ...]]

_TABLE = """
CREATE TABLE IF NOT EXISTS {} (
    folder text COLLATE "C", name text COLLATE "C", data bytea NOT NULL, PRIMARY KEY (folder, name)
)"""
# A commit that is acknowledged before it is on disk would be no checkpoint. Each statement sets
# that for its own transaction, since a pooler gives the session to others in between.
_DURABLY = """CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'on', true) ELSE '' END IS NOT NULL"""
_INSERT = f"INSERT INTO {{0}} SELECT %s, %s, %s WHERE {_DURABLY}"
_AND_BEGINS = """ AND EXISTS (
    SELECT FROM {0} WHERE folder = %s AND name = %s AND substring(data FOR %s) = %s)"""
_KEYS = "(folder, name) IN (SELECT * FROM unnest(%s::text[], %s::text[]))"
_AND_ALL_EXIST = f" AND (SELECT count(*) FROM {{0}} WHERE {_KEYS}) = %s"
_GET = "SELECT data FROM {0} WHERE folder = %s AND name = %s"
_DELETE = f"DELETE FROM {{0}} WHERE folder = %s AND name = %s AND {_DURABLY}"
_UNLESS_TAKEN = " ON CONFLICT DO NOTHING"
_TIMEOUTS = {"connect_timeout": 3, "tcp_user_timeout": 10_000, "keepalives_idle": 10}
_MOST_CONNECTIONS = 8
# A server is given a second more for so many bytes that it has to write.
_BYTES_A_SECOND = 5 * 2**20


class _Connection(psycopg.Connection[tuple[Any, ...]]):
    """Gives up on a silent server. A `statement_timeout` would miss a frozen one, and a pooler."""

    patience = Patience.OF_A_WORKER

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(self._until_silent(gen), *args, **kwargs)
        except TimeoutError:
            # Or the server would go on waiting for a lock, with one more session for each try.
            with suppress(psycopg.Error):
                if psycopg.capabilities.has_cancel_safe():
                    self.cancel_safe(timeout=0.5)
            raise psycopg.OperationalError(
                f"it has not answered in {self.patience:.1f} s. Its table may be locked"
            ) from None

    def _until_silent(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        heard_at = time.monotonic()
        try:
            awaited = next(steps)
            while True:
                if is_ready := (yield awaited):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > self.patience:
                    raise TimeoutError
                awaited = steps.send(is_ready)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]


class _Pool:
    """One process's connections."""

    def __init__(self) -> None:
        self.idle: list[Cursor] = []
        self.room = threading.Semaphore(_MOST_CONNECTIONS)
        self.answered_at = time.monotonic()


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
                _TIMEOUTS | conninfo_to_dict(f"postgresql://{address}") | options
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
        self._pools: dict[int, _Pool] = {}

    def create(self, key: str, data: bytes) -> bool:
        return bool(self._run(_INSERT + _UNLESS_TAKEN, (*_split(key), data), len(data)))

    def create_after(self, key: str, data: bytes, earlier: Preceding) -> bool:
        statement = _INSERT + _AND_BEGINS
        values = [*_split(key), data, *_split(earlier.key), len(earlier.head), earlier.head]
        if earlier.others:
            statement += _AND_ALL_EXIST
            values += [*_columns(earlier.others), len(earlier.others)]
        return bool(self._run(statement + _UNLESS_TAKEN, values, len(data)))

    def get(self, key: str) -> bytes | None:
        found = self._run(_GET, _split(key))
        return found[0][0] if found else None

    def delete(self, *keys: str) -> None:
        if len(keys) == 1:
            self._run(_DELETE, _split(keys[0]), _BYTES_A_SECOND // 100)
            return
        for start in range(0, len(keys), PAGE):
            columns = _columns(keys[start : start + PAGE])
            # The rows may be large values.
            size = len(columns[0]) * _BYTES_A_SECOND // 100
            self._run(f"DELETE FROM {{0}} WHERE {_KEYS} AND {_DURABLY}", columns, size)

    def clear(self, folder: str) -> None:
        # "0" is the character after "/".
        within = "folder = %s OR folder >= %s AND folder < %s"
        select = f"SELECT folder || '/' || name FROM {{0}} WHERE {within}"
        self.delete(*(key for (key,) in self._run(select, (folder, f"{folder}/", f"{folder}0"))))

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        select = "SELECT name FROM {0} WHERE folder = %s AND name > %s ORDER BY name LIMIT %s"
        return [name for (name,) in self._run(select, (folder, after, limit))]

    def _run(self, statement: str, values: Sequence[Any], size: int = 0) -> list[tuple[Any, ...]]:
        """The rows that were selected, or an empty one for each that was inserted."""
        pool = self._pools.get(os.getpid()) or self._pools.setdefault(os.getpid(), _Pool())
        while not pool.room.acquire(timeout=Patience.seconds):
            if time.monotonic() - pool.answered_at > Patience.seconds:
                raise Unavailable(f"The store {self.url} does not answer. Its table may be locked.")
        try:
            # One that has lain idle may have been closed or forgotten by the server meanwhile.
            with suppress(IndexError, psycopg.OperationalError):
                return self._execute(pool.idle.pop(), pool, statement, values, size)
            return self._execute(self._connect(), pool, statement, values, size)
        except psycopg.Error as error:
            reason = str(error).splitlines()[0].rpartition("failed: ")[2]
            refused = isinstance(error, psycopg.ProgrammingError) or re.search(
                "authentication|does not exist|no password", reason
            )
            kind = Misconfigured if refused else Unavailable
            raise kind(f"The store {self.url} cannot be used: {reason}.") from error
        finally:
            pool.room.release()

    def _connect(self) -> Cursor:
        connection = _Connection.connect(autocommit=True, prepare_threshold=None, **self._given)
        connection.patience = Patience.seconds
        try:
            backend = connection.execute("SELECT pg_backend_pid()").fetchone()
            # A pooler in transaction mode would lose prepared statements. It makes up a process id.
            if backend == (connection.info.backend_pid,):
                # A plan that is made while the table is small would go on reading all of it.
                connection.execute("SET enable_seqscan = off")
                connection.prepare_threshold = 0
        except BaseException:
            connection.close()
            raise
        return connection.cursor(binary=True)

    def _execute(
        self, cursor: Cursor, pool: _Pool, statement: str, values: Sequence[Any], size: int
    ) -> list[tuple[Any, ...]]:
        query = statement.format(self._table).encode()
        is_insert = statement.startswith("INSERT")
        connection = cast(_Connection, cursor.connection)
        connection.patience = Patience.seconds + size / _BYTES_A_SECOND
        try:
            try:
                cursor.execute(query, values, prepare=is_insert or statement in (_GET, _DELETE))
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
        pool.answered_at = time.monotonic()
        if len(pool.idle) < self.overlap:
            pool.idle.append(cursor)
        else:
            connection.close()
        return found


def _columns(keys: Sequence[str]) -> list[list[str]]:
    return [*map(list, zip(*map(_split, keys), strict=True))]


def _split(key: str) -> tuple[str, str]:
    folder, _, name = key.rpartition("/")
    return folder, name
