"""From a URL to a store that can be trusted."""

import re
import uuid
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from lazaretto.errors import ConfigError
from lazaretto.storage.backends.base import Backend, Store
from lazaretto.storage.backends.directory import DirectoryStore


def open_store(url: str) -> Backend:
    """Makes no request yet."""
    scheme, _, rest = url.partition("://")
    options = ""
    # Any other question mark is part of the prefix.
    if scheme == "s3" and re.search(r"\?.*(sse|kms|encrypt).*=", rest, re.IGNORECASE):
        rest, _, options = rest.partition("?")
    host, _, path = rest.partition("/")
    if scheme == "s3" and host and "@" not in host:
        from lazaretto.storage.backends.s3 import S3Store  # boto3 is slow to import

        return S3Store(host, path.strip("/"), _encryption(options))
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


def _encryption(query: str) -> dict[str, str]:
    """The arguments for PutObject that `?sse=` and `?kms_key_id=` stand for."""
    given = dict(parse_qsl(query, keep_blank_values=True))
    key = given.pop("kms_key_id", None)
    kind = given.pop("sse", "aws:kms" if key else None)
    kinds = ("aws:kms", "aws:kms:dsse") if key else (None, "aws:kms", "aws:kms:dsse", "AES256")
    if given or key == "" or kind not in kinds:
        raise ConfigError(
            f"The store's options ?{query} are not understood. Use ?kms_key_id=KEY for your own "
            "KMS key, ?sse=aws:kms for the account's, or ?sse=AES256."
        )
    arguments = {"ServerSideEncryption": kind, "SSEKMSKeyId": key}
    return {name: value for name, value in arguments.items() if value}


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
