"""Care of Django's database connections, in a process that has any. Django is never imported."""

import sys
from contextlib import suppress
from typing import Any

from lazaretto.errors import UsageError

_inherited: list[object] = []


def _connections() -> list[Any]:
    """This thread's."""
    handler = getattr(sys.modules.get("django.db"), "connections", None)
    if handler is None or not sys.modules["django.conf"].settings.configured:
        return []
    return [each for each in handler.all(initialized_only=True) if each.connection is not None]


def refuse_transaction(stage: str) -> None:
    for connection in _connections():
        # Django's own TestCase wraps each test in one.
        if any(not block._from_testcase for block in connection.atomic_blocks):
            raise UsageError(
                f'Stage "{stage}" was started inside transaction.atomic(). A rollback would undo '
                "work that is checkpointed as done. Open the transaction inside the unit instead."
            )


def leave_connections_to_parent() -> None:
    """In a forked process. They are not closed, which would end the parent's sessions too."""
    for connection in _connections():
        # A test's own transaction, or its database in memory, is all the data that there is.
        if connection.vendor != "sqlite" and not connection.in_atomic_block:
            _inherited.append(connection.connection)
            connection.connection = None


def drop_dead_connections() -> None:
    """So that one which the server has closed is opened again, and costs no unit an attempt."""
    for connection in _connections():
        if not connection.in_atomic_block and not connection.is_usable():
            connection.close()


def close_connections() -> None:
    """This thread's. They are opened again when they are needed."""
    for connection in _connections():
        with suppress(Exception):  # the driver's, if the server has gone
            connection.close()


class ThreadConnections:
    """Those that a pool of our threads has opened. Django closes none when a thread ends."""

    def __init__(self) -> None:
        self._opened: set[Any] = set()

    def note(self) -> None:
        """On each thread, after each piece of work."""
        self._opened.update(_connections())

    def close(self) -> None:
        """Once the threads have ended."""
        while self._opened:
            connection = self._opened.pop()
            connection.inc_thread_sharing()
            with suppress(Exception):
                connection.close()
