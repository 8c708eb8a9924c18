"""A store on S3, or on any server that honours `If-None-Match: *`."""

import base64
import hashlib
import random
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import islice
from typing import Any

from botocore import exceptions

from lazaretto.errors import Unavailable
from lazaretto.storage.backends.base import PAGE
from lazaretto.storage.backends.s3_client import Bucket


class S3Store:
    """The `Store` for `s3://`.

    Attributes:
        bucket, prefix: where its objects are. The prefix is empty, or ends with a slash.
    """

    overlap = 8
    burst = 65
    packs = True

    def __init__(self, bucket: str, prefix: str, encryption: Mapping[str, str] = {}) -> None:
        """`encryption` has arguments for each PutObject."""
        self._encryption: Mapping[str, Any] = encryption
        self.prefix = f"{prefix}/" if prefix else ""
        self.url = f"s3://{bucket}/{prefix}".rstrip("/")
        self.bucket = Bucket(bucket, f"The store {self.url}")

    def create(self, key: str, data: bytes) -> bool:
        # Object Lock refuses a write with no checksum, and MD5 is the one that all servers take.
        md5 = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        for attempt in range(6):
            with self.bucket.errors():
                try:
                    self.bucket.client.put_object(
                        Bucket=self.bucket.name,
                        Key=self.prefix + key,
                        Body=data,
                        IfNoneMatch="*",
                        ContentMD5=md5,
                        **self._encryption,
                    )
                except exceptions.ClientError as error:
                    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                    if status == 412:
                        return False
                    # A race that is not yet decided. AWS says to retry it; boto3 does not.
                    if status != 409:
                        raise
                else:
                    return True
            time.sleep(random.uniform(0, 0.02 * 2**attempt))
        raise Unavailable(f"The store {self.url} keeps answering 409 Conflict. Try again.")

    def get(self, key: str) -> bytes | None:
        with self.bucket.errors():
            try:
                found = self.bucket.client.get_object(
                    Bucket=self.bucket.name, Key=self.prefix + key
                )
            except self.bucket.client.exceptions.NoSuchKey:
                return None
            return found["Body"].read()

    def delete(self, *keys: str) -> None:
        for start in range(0, len(keys), PAGE):
            page = [self.prefix + key for key in keys[start : start + PAGE]]
            with self.bucket.errors():
                for key in self._delete_together(page) if len(page) > 1 else page:
                    self.bucket.client.delete_object(Bucket=self.bucket.name, Key=key)

    def _delete_together(self, keys: list[str]) -> list[str]:
        """Returns those that are left: not every server takes the checksum that boto3 sends."""
        try:
            reply = self.bucket.client.delete_objects(
                Bucket=self.bucket.name,
                Delete={"Objects": [{"Key": key} for key in keys], "Quiet": True},
            )
        except exceptions.ClientError:
            return keys
        return [failed["Key"] for failed in reply.get("Errors", [])]

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        return [name for name, _ in islice(self._listing(folder, after, limit), limit)]

    def times(self, folder: str, *, after: str = "") -> dict[str, datetime]:
        """A page of `names`, each with the time at which it was written."""
        return dict(islice(self._listing(folder, after, PAGE), PAGE))

    def _listing(self, folder: str, after: str, limit: int) -> Iterator[tuple[str, datetime]]:
        prefix = f"{self.prefix}{folder}/"
        with self.bucket.errors():
            # A server may return fewer keys than asked for and still have more.
            pages = self.bucket.client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket.name,
                Prefix=prefix,
                Delimiter="/",
                StartAfter=prefix + after if after else "",
                PaginationConfig={"PageSize": min(limit, PAGE)},
            )
            for page in pages:
                for found in page.get("Contents", []):
                    yield found["Key"][len(prefix) :], found["LastModified"]
