"""Has all the SQL for our table in the user's database, and tells the database's errors apart.

A run makes its own rows before its first unit, and each commit overwrites one of them. So one
`UPDATE` both stores the receipt and proves that nobody has closed the rows, and the table does not
grow. No value in a statement is the user's text: each is a number, a name of ours or base64.
"""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from lazaretto.errors import LookBeforeRetry, RetryLater, UsageError, WrongForStage
from lazaretto.storage.naming import job_key
from lazaretto.tasks.transactions.databases import SWALLOWED, Database, Transaction

TABLE = "lazaretto_commits"
_SAVEPOINT = "SAVEPOINT lazaretto"
# What differs in the table's definition: the type of a receipt, and what follows the columns.
_DIALECTS = {
    "postgresql": ("TEXT", ""),
    "mysql": ("LONGTEXT", " ENGINE=InnoDB"),
    "mariadb": ("LONGTEXT", " ENGINE=InnoDB"),
    "sqlite": ("TEXT", ""),
}
# Deadlocks, failures to serialize and locks that were not had in time.
_CONFLICTS = {"40001", "40P01", "55P03", 1020, 1205, 1213, "SQLITE_BUSY", "SQLITE_LOCKED"}
_NO_SAVEPOINT = {"3B001", "25P01", 1305, "SQLITE_ERROR"}
_ABORTED = "25P02"
_DIVISION_BY_ZERO = "22012"
# How the codes begin of errors that are about the server, and not about the transaction.
_OF_THE_SERVER = ("08", "40003", "53", "57", "58", "XX", "SQLITE_IOERR", "SQLITE_FULL")
# An error on connecting has no code.
_NO_OUTAGE = re.compile(r"authentication|does not exist|Access denied|Unknown data|unable to open")
_CLOSED = "its rows in the database have been closed or deleted"
_ENDED_BY_UNIT = (
    "Under transaction=, a unit must not commit or roll back by itself, but its transaction has "
    "ended, as by a COMMIT or, in MySQL, by DDL. So this unit, and up to 30 after it that shared "
    "the transaction, may have changed the database. Check that, remove the statement, and retry."
)


def _codes(error: BaseException | None) -> Iterator[Any]:
    """Yield the drivers' codes for an error, and for those that have led to it."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        if type(error).__module__.lower().startswith(("pymysql", "mysql", "mariadb")):
            yield getattr(error, "errno", None) or next(iter(error.args), None)
        elif name := getattr(error, "sqlite_errorname", None):
            yield "_".join(name.split("_")[:2])
        else:
            yield getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        error = error.__cause__ or error.__context__


def is_conflict(error: BaseException) -> bool:
    """Return whether another transaction has stood in the way, so that a later try may pass."""
    return any(code in _CONFLICTS for code in _codes(error))


def is_refusal(error: BaseException) -> bool:
    """Return whether an error is the database's own answer, and no sign of a lost connection.

    MySQL's do not count. It checks nothing at a commit, so an error there may mean anything.
    """
    codes = (code for code in _codes(error) if isinstance(code, str))
    return any(not code.startswith(_OF_THE_SERVER) for code in codes)


def first_line(error: BaseException) -> str:
    return str(getattr(error, "orig", None) or error).strip().partition("\n")[0]


class Table:
    """Our table in one stage's database. Any thread may use it, once `find` has returned."""

    def __init__(self, database: Database) -> None:
        if database.kind not in _DIALECTS:
            raise UsageError(
                f"transaction= works on PostgreSQL, MySQL, MariaDB and SQLite, not {database.kind}."
            )
        self._database = database
        self._is_postgres = database.kind == "postgresql"
        self._is_mysql = database.kind in ("mysql", "mariadb")
        self._name = TABLE
        self._settings = ""

    def connect(self) -> Transaction:
        """Begin a plain transaction. An outage raises `RetryLater`."""
        try:
            return self._database.begin()
        except UsageError:
            raise
        except Exception as error:
            why = first_line(error)
            if _NO_OUTAGE.search(why):
                raise WrongForStage(f"The database of transaction= refuses us: {why}") from error
            raise RetryLater(f"its database cannot be reached: {why}") from error

    @contextmanager
    def _briefly(self) -> Iterator[Transaction]:
        """Commit a few statements of ours. Whatever may go better later raises `RetryLater`."""
        with closing(self.connect()) as transaction:
            try:
                yield transaction
                transaction.commit()
            except Exception as error:
                if is_conflict(error) or not self._answers(transaction):
                    raise RetryLater(f"its database is not ready: {first_line(error)}") from error
                raise

    def _answers(self, transaction: Transaction) -> bool:
        try:
            transaction.execute("SELECT 1")
        except Exception as error:
            return is_refusal(error)
        return True

    def find(self) -> None:
        """Make sure that the table is there and may be used."""
        receipt, more = _DIALECTS[self._database.kind]
        create = (
            f"CREATE TABLE IF NOT EXISTS {TABLE} (name VARCHAR(32) NOT NULL, slot INT NOT NULL, "
            f"job VARCHAR(100) NOT NULL, is_open SMALLINT NOT NULL, receipt {receipt}, "
            f"PRIMARY KEY (name, slot)){more}"
        )
        if not self._fault_of_table():
            return
        # Another worker may be making it too, so only the next look tells.
        fault = self._fault_of(create)
        if still := self._fault_of_table():
            grant = f"GRANT SELECT, INSERT, UPDATE, DELETE ON {TABLE} TO the_workers_role;"
            raise UsageError(
                f"transaction= needs a table of its own, which this role cannot make or use "
                f"({fault or still}). Have the database's owner run this, and retry: {create}; "
                + (grant if self._database.kind != "sqlite" else "")
            )

    def _fault_of_table(self) -> str:
        return self._fault_of(f"SELECT name, slot, job, is_open, receipt FROM {TABLE} WHERE 1 = 0")

    def _fault_of(self, statement: str) -> str:
        try:
            with self._briefly() as transaction:
                transaction.execute(statement)
        except (RetryLater, UsageError):
            raise
        except Exception as error:
            return first_line(error)
        return ""

    def add_rows(self, name: str, job_id: str, count: int) -> None:
        """Make a run's rows. Refuse a connection that commits each statement by itself."""
        rows = ", ".join(f"('{name}', {slot}, '{job_key(job_id)}', 1)" for slot in range(count))
        with self._briefly() as transaction:
            try:
                self._enter(transaction, name, None)
                transaction.execute(f"RELEASE {_SAVEPOINT}")
                is_kept = getattr(transaction.driver, "in_transaction", True)
            except Exception as error:
                if _NO_SAVEPOINT.isdisjoint(_codes(error)):
                    raise
                is_kept = False
            if not is_kept:
                raise UsageError('transaction= needs an Engine that is not set to "AUTOCOMMIT".')
            transaction.execute(f"INSERT INTO {TABLE} (name, slot, job, is_open) VALUES {rows}")
            if self._is_postgres:
                schema, is_unsafe = transaction.execute(
                    "SELECT relnamespace::regnamespace::text, "
                    "current_setting('synchronous_commit') = 'off' "
                    f"FROM pg_class WHERE oid = '{TABLE}'::regclass"
                ).fetchone()
                self._name = f"{schema}.{TABLE}"  # A unit may change the search path.
                # The log must never have a unit that a crash of the database could undo.
                self._settings = "SET LOCAL synchronous_commit = local; " * is_unsafe

    def close_rows(self, name: str) -> list[str]:
        """Let the run that made these rows commit no more, and return all its receipts."""
        self._end_sessions(name)
        with self._briefly() as transaction:
            if self._is_postgres:
                transaction.execute("SET LOCAL lock_timeout = '2s'")
            # This waits for any commit that is under way.
            transaction.execute(f"UPDATE {TABLE} SET is_open = 0 WHERE name = '{name}'")
            select = f"SELECT receipt FROM {TABLE} WHERE name = '{name}' AND receipt IS NOT NULL"
            receipts = [receipt for (receipt,) in transaction.execute(select).fetchall()]
        self._end_sessions(name)  # It may have begun another transaction meanwhile.
        return receipts

    def _end_sessions(self, name: str) -> None:
        """End the transactions that a frozen or cut-off run has left open, with their locks."""
        if self._is_postgres:
            self._fault_of(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                f"WHERE application_name = '{_label(name)}' AND pid <> pg_backend_pid()"
            )
        elif self._is_mysql:
            holder = f"IS_USED_LOCK(CONCAT('{_label(name)} ', slot))"
            with self._briefly() as transaction:
                found = transaction.execute(f"SELECT {holder} FROM {TABLE} WHERE name = '{name}'")
                for session in {each for (each,) in found.fetchall()} - {None}:
                    with suppress(Exception):  # It has ended by itself.
                        transaction.execute(f"KILL {int(session)}")

    def delete_rows(self, name: str) -> None:
        with self._briefly() as transaction:
            transaction.execute(f"DELETE FROM {TABLE} WHERE name = '{name}'")

    # ---- The transactions of units.

    def begin(self, name: str | None, slot: int) -> Transaction:
        """Begin a transaction for units. With no `name`, it is not going to be committed."""
        transaction = self.connect()
        try:
            if name:
                self._enter(transaction, name, slot)
            else:
                transaction.execute(_SAVEPOINT)
        except Exception as error:
            transaction.close()
            raise RetryLater(f"its database is not ready: {first_line(error)}") from error
        return transaction

    def _enter(self, transaction: Transaction, name: str, slot: int | None) -> None:
        """Label the transaction for `_end_sessions`, and set the savepoint of its first unit."""
        if self._is_postgres:
            label = f"SET LOCAL application_name = '{_label(name)}'"
            execute = transaction.execute if slot is None else transaction.execute_first
            execute(f"{self._settings}{label}; {_SAVEPOINT}")
            return
        if not self._is_mysql:  # Taking the write lock later could fail at once, with no wait.
            transaction.execute(f"UPDATE {TABLE} SET slot = slot WHERE 1 = 0")
        elif slot is not None:
            transaction.execute(f"DO GET_LOCK('{_label(name)} {slot}', 0)")
        transaction.execute(_SAVEPOINT)

    def next_unit(self, transaction: Transaction) -> None:
        """Keep the changes so far, whatever becomes of the next unit."""
        if self._is_postgres:
            transaction.execute(f"RELEASE {_SAVEPOINT}; {_SAVEPOINT}")
        else:
            transaction.execute(f"RELEASE {_SAVEPOINT}")
            transaction.execute(_SAVEPOINT)

    def commit(self, transaction: Transaction, name: str, slot: int, receipt: str) -> None:
        """Store a receipt and commit, unless the rows are closed.

        An error that is neither a conflict nor a refusal leaves open whether that was done.
        """
        update = (
            f"UPDATE {self._name} SET receipt = '{receipt}' "
            f"WHERE name = '{name}' AND slot = {slot} AND is_open = 1"
        )
        try:
            if transaction.is_by_hand:  # With no row, the division keeps it from being committed.
                check = f"WITH done AS ({update} RETURNING 1) SELECT 1 / count(*) FROM done"
                transaction.execute(f"RELEASE {_SAVEPOINT}; {check}; COMMIT")
            else:
                transaction.execute(f"RELEASE {_SAVEPOINT}")
                if not transaction.execute(update).rowcount:
                    raise LookBeforeRetry(_CLOSED)
        except Exception as error:
            code = next(_codes(error))
            if code in _NO_SAVEPOINT and "savepoint" in str(error).lower():
                raise WrongForStage(_ENDED_BY_UNIT) from None
            if code == _DIVISION_BY_ZERO:
                raise LookBeforeRetry(_CLOSED) from None
            raise UsageError(SWALLOWED) if code == _ABORTED else error  # noqa: B904
        try:
            transaction.commit()
        except Exception as error:
            if transaction.is_by_hand:  # It is committed, and only a listener can have failed.
                raise LookBeforeRetry(first_line(error)) from None
            raise

    def undo_unit(self, transaction: Transaction) -> bool:
        """Take back the changes of the last unit. False if the connection is lost."""
        try:
            transaction.execute(f"ROLLBACK TO {_SAVEPOINT}")
        except Exception as error:
            error.__context__ = None
            if _NO_SAVEPOINT.isdisjoint(_codes(error)):
                return False
            raise WrongForStage(_ENDED_BY_UNIT) from None
        return True

    def end(self, transaction: Transaction, name: str | None, slot: int) -> None:
        """Close a transaction from `begin`, committed or not."""
        if self._is_mysql and name:
            with suppress(Exception):
                transaction.execute(f"DO RELEASE_LOCK('{_label(name)} {slot}')")
        transaction.close()


def _label(name: str) -> str:
    return f"lazaretto {name}"
