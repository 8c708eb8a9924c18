"""From a URL to a store that can be trusted."""

import uuid
from pathlib import Path
from urllib.parse import unquote

from lazaretto.errors import ConfigError
from lazaretto.storage.backends.base import Store
from lazaretto.storage.backends.directory import DirectoryStore


def open_store(url: str) -> Store:
    """Makes no request yet."""
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    if scheme == "s3" and host and "@" not in host:
        from lazaretto.storage.backends.s3 import S3Store  # boto3 is slow to import

        return S3Store(host, path.strip("/"))
    if scheme == "file" and not host and path:
        return DirectoryStore(Path("/", unquote(path)))
    if scheme.partition("+")[0] in ("postgresql", "postgres"):
        from lazaretto.storage.backends.postgres import PostgresStore  # which is an extra

        return PostgresStore(url)
    shown = f"{scheme}://...@{rest.rpartition('@')[2]}" if "@" in rest else url
    raise ConfigError(
        f"The store {shown} is not understood. Use s3://bucket/prefix, file:///absolute/folder "
        "or postgresql://host/database."
    )


def probe(store: Store) -> None:
    """Refuse a store that lets a second write replace the first: it cannot fence anyone."""
    key = f"probes/{uuid.uuid4().hex}"
    store.create(key, b"first")
    try:
        replaced = store.create(key, b"second") or store.get(key) != b"first"
        store.names("probes", limit=1)
    finally:
        store.delete(key)
    if replaced:
        raise ConfigError(
            f"The store {store.url} ignores conditional writes (If-None-Match), so two workers "
            "could both run a job. Use AWS S3 or a server that honours them, such as SeaweedFS."
        )
