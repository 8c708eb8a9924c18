"""Changing a key in Redis on the strength of what it holds."""

from collections.abc import Callable
from typing import Any, TypeVar

from redis import WatchError

T = TypeVar("T")


def transaction(client: Any, change: Callable[[Any], T], key: str) -> T:
    """As redis-py's own, which takes a closed connection for a conflict and tries again at once.

    That would never end for a value so large that Redis closes the connection over it.
    """
    was_cut_off = False
    while True:
        try:
            with client.pipeline() as batch:
                batch.watch(key)
                result = change(batch)
                batch.execute()
                return result
        except WatchError as error:
            if "while watching" in str(error):
                if was_cut_off:
                    raise
                was_cut_off = True
