"""Which prefix a store's keys have in Redis."""

from lazaretto.errors import Misconfigured
from lazaretto.storage.backends.base import Store
from lazaretto.storage.naming import short_hash

PREFIX_KEY = "settings/redis-prefix"


def prefix_of_url(url: str) -> str:
    """The one that release 0.1 uses, whatever is stored."""
    return f"lazaretto:{short_hash(url)[:12]}:"


def prefix_of(store: Store) -> str:
    """A database has many addresses, so the first process to use it keeps its prefix there.

    That is the prefix of its own spelling, which a fleet with workers of release 0.1 already has.
    """
    own = prefix_of_url(store.url)
    if not store.url.startswith("postgresql:"):
        return own
    if stored := store.get(PREFIX_KEY):
        return stored.decode()
    try:
        store.create(PREFIX_KEY, own.encode())
    except Misconfigured:  # an operator who may only read
        return own
    return (store.get(PREFIX_KEY) or own.encode()).decode()
