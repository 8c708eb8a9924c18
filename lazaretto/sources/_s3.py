"""The objects under a prefix in S3."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from lazaretto.errors import UsageError
from lazaretto.sources.base import Entry, Source

if TYPE_CHECKING:
    from lazaretto.storage.backends.s3 import Bucket


def s3(url: str) -> "Source[S3Object]":
    """List the objects under an S3 prefix, as `S3Object` items in the order of their keys.

    A unit's key is the object's key. A resume continues after the last finished key, so it does not
    see a new object that sorts before that one. Credentials and the endpoint come from boto3's
    usual settings.

    Args:
        url: `s3://bucket/prefix`. The prefix is matched as text, so end it with `/` to list only
            one folder and its subfolders.

    Example:
        ```python
        scans = sources.s3("s3://scans/2024/")
        job.map("ocr", lambda scan: ocr(scan.read()), scans)
        ```
    """
    return Objects(url)


# A forecast lists no more objects than this.
_MOST_COUNTED = 100_000


@dataclass(frozen=True)
class S3Object:
    """An object listed by `sources.s3`. Its content is downloaded only when you call `read()`.

    Attributes:
        bucket: The name of its bucket.
        key: Its full key in the bucket.
        size: Its size in bytes, when it was listed.
        etag: Its ETag without quotes, when it was listed.
    """

    bucket: str
    key: str
    size: int = 0
    etag: str = ""

    @property
    def url(self) -> str:
        """The object's URL, `s3://bucket/key`."""
        return f"s3://{self.bucket}/{self.key}"

    def read(self) -> bytes:
        """Download the whole object, and return its content.

        Raises:
            FileNotFoundError: The object no longer exists.
        """
        bucket = open_bucket(self.bucket)
        with bucket.errors():
            try:
                return bucket.client.get_object(Bucket=self.bucket, Key=self.key)["Body"].read()
            except bucket.client.exceptions.NoSuchKey:
                raise FileNotFoundError(f"There is no object {self.url}.") from None


@functools.cache
def open_bucket(name: str) -> "Bucket":
    from lazaretto.storage.backends.s3 import Bucket  # boto3 is slow to import

    return Bucket(name, f"The input s3://{name}", is_input=True)


def split_url(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    if not url.startswith("s3://") or not bucket:
        raise UsageError(f"{url!r} is not of the form s3://bucket/prefix.")
    return bucket, key


class Objects(Source[S3Object]):
    """What `s3` returns."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._bucket, self._prefix = split_url(url)

    @property
    def reference(self) -> str:
        return f"s3 {self._url}"

    def total(self) -> int | None:
        """If one listing holds them all."""
        found, last = self._page("")
        return None if last else len(found)

    def _estimated_total(self, cursor: object) -> int | None:
        count = sum(1 for _ in islice(self.read(None), _MOST_COUNTED))
        return count if count < _MOST_COUNTED else None

    def read(self, cursor: str | None) -> Iterator[Entry[S3Object]]:
        # Within the prefix, so that it still means something if a moved one is accepted.
        after: str | None = "" if cursor is None else self._prefix + cursor
        while after is not None:
            asked = after
            found, after = self._page(after)
            if asked and (after == asked or any(each.key == asked for each in found)):
                raise UsageError(
                    f"The listing of {self._url} does not continue after {asked!r}, so its pages "
                    "would never end. Use an S3 server that supports StartAfter."
                )
            yield from (Entry(each.key, each, each.key[len(self._prefix) :]) for each in found)

    def _page(self, after: str) -> tuple[list[S3Object], str | None]:
        """Some objects, and the name to go on from if there are more."""
        bucket = open_bucket(self._bucket)
        with bucket.errors():
            pages = bucket.client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix, StartAfter=after
            )
            page = next((each for each in pages if each.get("Contents")), None)
        listed = page["Contents"] if page else []
        found = [
            S3Object(self._bucket, each["Key"], each["Size"], each["ETag"].strip('"'))
            for each in listed
            if each["Size"] or not each["Key"].endswith("/")  # a console's marker of a folder
        ]
        return found, listed[-1]["Key"] if page and page["IsTruncated"] else None
