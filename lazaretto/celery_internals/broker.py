"""Kombu's connections and channels."""

from typing import Any


def is_empty(connection: Any, queue: str) -> bool:
    """Whether no message waits in `queue`."""
    # On Redis a passive declaration asks whether a key exists, and leaves `global_keyprefix` out
    # of that key. An active one creates nothing there.
    passive = connection.transport.driver_type != "redis"
    try:
        found = connection.default_channel.queue_declare(queue, passive=passive)
    except connection.channel_errors as error:
        return "NOT_FOUND" in str(error)
    return not found.message_count


def survive_lost_connection(channel: Any) -> None:
    """Kombu hands prefetched messages back through the connection that it has just torn down.

    While Redis is away that ends the worker, and one that is busy with jobs always has some.
    """
    restore = channel.qos.restore_unacked

    def restore_if_connected(*args: Any, **kwargs: Any) -> Any:
        return restore(*args, **kwargs) if channel.connection.client else None

    channel.qos.restore_unacked = restore_if_connected
