"""Opens transactions in the database that `transaction=` names, through SQLAlchemy or Django."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

from lazaretto.errors import UsageError, WrongForStage
from lazaretto.values.annotations import type_name

logger = logging.getLogger("lazaretto")

SWALLOWED = (
    "This unit has caught a database error and gone on, but its transaction can then only be "
    "rolled back. Put the statement that may fail inside a savepoint: transaction.atomic() in "
    "Django, or begin_nested() in SQLAlchemy."
)


def refuse_to_end(*_: object) -> NoReturn:
    raise WrongForStage(
        "Under transaction=, a unit must not begin, commit, roll back or close its transaction: "
        "Lazaretto commits it, together with the unit's checkpoint. Remove that call. To undo a "
        "part of the work, use transaction.atomic() in Django, or begin_nested() in SQLAlchemy."
    )


class Transaction(ABC):
    """One open transaction, on the thread that has begun it.

    Attributes:
        hooks: what its units want to be called after the commit.
        is_by_hand: whether it was begun by a statement of ours, and so may be committed by one.
    """

    is_by_hand = False

    def __init__(self) -> None:
        self.hooks: list[Callable[[], object]] = []
        self._cursor: Any = None

    @property
    @abstractmethod
    def driver(self) -> Any:
        """The driver's own connection, on which our statements cost least."""

    def execute(self, statement: str) -> Any:
        """Run one of our statements, and return its cursor."""
        self._cursor = self._cursor or self.driver.cursor()
        self._cursor.execute(statement)
        return self._cursor

    def execute_first(self, statement: str) -> None:
        """Run the first statement: with psycopg 3, in the same round trip as the `BEGIN`."""
        driver = self.driver
        if hasattr(driver, "pgconn") and not (driver.pgconn.transaction_status or driver.read_only):
            level = driver.isolation_level
            how = f" ISOLATION LEVEL {level.name.replace('_', ' ')}" if level else ""
            statement = f"BEGIN{how}; {statement}"
            self.is_by_hand = driver.autocommit = True
        self.execute(statement)

    @abstractmethod
    def unit(self) -> AbstractContextManager[tuple[Any, ...]]:
        """Give a unit its last arguments, and then send the database what it has left unsent."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Roll back what is not committed, and give the connection back. It never raises."""

    def run_hooks(self) -> None:
        for hook in self.hooks:
            try:
                hook()
            except Exception:
                logger.exception("A hook has failed after a commit. Its unit is done all the same.")


class Database(NamedTuple):
    """A stage's database: its kind, such as "postgresql", and the ways to use and to leave it."""

    kind: str
    begin: Callable[[], Transaction]
    close: Callable[[], object] = lambda: None


def open_database(stage: str, given: Any, connections: int) -> Database:
    """Return the database for a value of `transaction=`. Nothing is connected yet."""
    subject = f'Stage "{stage}" has a wrong transaction='
    if given is True or (isinstance(given, str) and "://" not in given):
        return _of_django(subject, "default" if given is True else given)
    try:
        import sqlalchemy as sa
    except ImportError:
        raise UsageError(f"{subject}: it needs the extra lazaretto[sql].") from None
    if isinstance(given, str | sa.URL):
        try:
            url = sa.make_url(given)
            # A pooler in transaction mode would lose prepared statements.
            plain = {"prepare_threshold": None} if url.get_driver_name() == "psycopg" else {}
            engine = sa.create_engine(url, pool_size=connections, connect_args=plain)
        except (ImportError, sa.exc.ArgumentError) as error:
            raise UsageError(f"{subject}: {error}.") from None
        return Database(engine.dialect.name, partial(_OfConnection, engine), engine.dispose)
    if isinstance(given, sa.Engine):
        return Database(given.dialect.name, partial(_OfConnection, given))
    from sqlalchemy.orm import sessionmaker

    if not isinstance(given, sessionmaker):
        raise UsageError(
            f"{subject}: it is a {type_name(given)}. Give a SQLAlchemy Engine, URL or sessionmaker "
            "or, in Django, True or a database's alias."
        )
    if given.kw.get("binds") or not isinstance(bind := given.kw.get("bind"), sa.Engine):
        raise UsageError(f"{subject}: a sessionmaker must be bound to exactly one Engine.")
    return Database(bind.dialect.name, partial(_OfSession, bind, given))


def _of_django(subject: str, alias: str) -> Database:
    if not ((conf := sys.modules.get("django.conf")) and conf.settings.configured):
        raise UsageError(
            f"{subject}: True and aliases are for Django, which is not set up here. Give a "
            "SQLAlchemy Engine, URL or sessionmaker."
        )
    from django.db import connections

    if alias not in connections:
        raise UsageError(f"{subject}: Django's DATABASES has only {', '.join(connections)}.")
    return Database(connections[alias].vendor, partial(_OfDjango, alias))


class _OfConnection(Transaction):
    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._connection = engine.connect()
        self._root = self._connection.begin()
        ends = "begin", "commit", "rollback", "close"
        vars(self._connection).update(dict.fromkeys(ends, refuse_to_end))

    @property
    def driver(self) -> Any:
        return self._connection.connection.dbapi_connection

    def unit(self) -> AbstractContextManager[tuple[Any, ...]]:
        return nullcontext((self._connection,))

    def commit(self) -> None:
        self._root.commit()

    def close(self) -> None:
        close = partial(type(self._connection).close, self._connection)
        try:
            if self.is_by_hand:
                if (driver := self.driver).pgconn.transaction_status:
                    driver.rollback()
                driver.autocommit = False
            close()
        except Exception:
            with suppress(Exception):
                self._connection.invalidate()
                close()


class _OfSession(_OfConnection):
    def __init__(self, engine: Any, maker: Any) -> None:
        super().__init__(engine)
        self._maker = maker

    @contextmanager
    def unit(self) -> Iterator[tuple[Any, ...]]:
        # Without a savepoint of its own, a session that cannot flush would roll everything back.
        session = self._maker(bind=self._connection, join_transaction_mode="create_savepoint")
        begin = session.begin
        session.begin = lambda nested=False: begin(nested=True) if nested else refuse_to_end()
        session.commit = session.rollback = session.close = refuse_to_end
        root = begin()
        yield (session,)
        if session.get_transaction() is not root:
            refuse_to_end()
        # Its own `commit` would tell its listeners too early.
        session.dispatch.before_commit(session)
        session.flush()
        if not session.is_active:
            raise UsageError(SWALLOWED)
        self.hooks.append(partial(session.dispatch.after_commit, session))


class _OfDjango(Transaction):
    def __init__(self, alias: str) -> None:
        from django.db import connections, transaction

        super().__init__()
        self._connection = connections[alias]
        self._is_in_test_case = self._connection.in_atomic_block
        if not self._connection.settings_dict["AUTOCOMMIT"]:
            raise WrongForStage(f'transaction= needs AUTOCOMMIT on, in the database "{alias}".')
        self._atomic = transaction.atomic(alias)
        try:
            self._atomic.__enter__()
        except Exception:
            self._connection.close()
            raise

    @property
    def driver(self) -> Any:
        return self._connection.connection

    @contextmanager
    def unit(self) -> Iterator[tuple[Any, ...]]:
        from django.db.transaction import TransactionManagementError

        connection = self._connection
        before = len(connection.run_on_commit)
        try:
            yield ()
        except TransactionManagementError as error:
            if "forbidden" not in str(error):
                raise
            refuse_to_end()
        finally:
            was_spoilt, connection.needs_rollback = connection.needs_rollback, False
            # Django would drop the other units' hooks after one that raises.
            hooks = connection.run_on_commit[before:]
            del connection.run_on_commit[before:]
        if connection.closed_in_transaction:
            refuse_to_end()
        if was_spoilt:
            raise UsageError(SWALLOWED)
        self.hooks += (hook for _, hook, _ in hooks)

    def commit(self) -> None:
        atomic, self._atomic = self._atomic, None
        atomic.__exit__(None, None, None)

    def close(self) -> None:
        if self._atomic:
            with suppress(Exception):
                self._atomic.__exit__(Exception, None, None)

    def run_hooks(self) -> None:
        if not self._is_in_test_case:
            super().run_hooks()
            return
        for hook in self.hooks:  # The test's own transaction runs them, or captures them.
            self._connection.on_commit(hook)
