"""Which prefix a store's keys have in Redis."""

from lazaretto.errors import Misconfigured
from lazaretto.storage.backends.base import Store
from lazaretto.storage.naming import short_hash

PREFIX_KEY = "settings/redis-prefix"


def prefix_of(store: Store) -> str:
    """Return the prefix of a store's keys, which is made from its URL.

    A database has many addresses, and a folder may be mounted at many paths. So the first process
    to use one keeps its own prefix there, or workers would not see each other's leases.
    """
    own = f"lazaretto:{short_hash(store.url)[:12]}:"
    if not store.url.startswith(("postgresql:", "file:")):
        return own
    if stored := store.get(PREFIX_KEY):
        return stored.decode()
    try:
        store.create(PREFIX_KEY, own.encode())
    except Misconfigured:  # an operator who may only read
        return own
    return (store.get(PREFIX_KEY) or own.encode()).decode()
