"""A store on S3, or on any server that honours `If-None-Match: *`."""

import base64
import hashlib
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from botocore import exceptions

from lazaretto.errors import Unavailable
from lazaretto.storage.backends.base import PAGE
from lazaretto.storage.backends.s3_client import LARGE_BYTES, Bucket

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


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
        put = partial(self._put, self.prefix + key, data, md5)
        for attempt in range(6):
            if (is_new := self.bucket.call(put, is_slow=len(data) >= LARGE_BYTES)) is not None:
                return is_new
            time.sleep(random.uniform(0, 0.02 * 2**attempt))
        raise Unavailable(f"The store {self.url} keeps answering 409 Conflict. Try again.")

    def _put(self, key: str, data: bytes, md5: str, client: "S3Client") -> bool | None:
        """None for a race that is not yet decided. AWS says to retry that; boto3 does not."""
        try:
            client.put_object(
                Bucket=self.bucket.name,
                Key=key,
                Body=data,
                IfNoneMatch="*",
                ContentMD5=md5,
                **self._encryption,
            )
        except exceptions.ClientError as error:
            if (status := error.response["ResponseMetadata"]["HTTPStatusCode"]) not in (409, 412):
                raise
            return None if status == 409 else False
        return True

    def get(self, key: str) -> bytes | None:
        def read(client: "S3Client") -> bytes | None:
            with suppress(client.exceptions.NoSuchKey):
                found = client.get_object(Bucket=self.bucket.name, Key=self.prefix + key)
                return found["Body"].read()
            return None

        return self.bucket.call(read)

    def delete(self, *keys: str) -> None:
        for start in range(0, len(keys), PAGE):
            page = [self.prefix + key for key in keys[start : start + PAGE]]
            self.bucket.call(partial(self._delete, page), is_slow=len(page) > 1)

    def _delete(self, keys: list[str], client: "S3Client") -> None:
        # Not every server takes the checksum that boto3 sends with several keys.
        with suppress(exceptions.ClientError):
            if len(keys) > 1:
                reply = client.delete_objects(
                    Bucket=self.bucket.name,
                    Delete={"Objects": [{"Key": key} for key in keys], "Quiet": True},
                )
                keys = [failed["Key"] for failed in reply.get("Errors", [])]
        for key in keys:
            client.delete_object(Bucket=self.bucket.name, Key=key)

    def clear(self, folder: str) -> None:
        def read(client: "S3Client") -> list[str]:
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket.name, Prefix=f"{self.prefix}{folder}/"
            )
            return [each["Key"] for page in pages for each in page.get("Contents", [])]

        self.delete(*(key.removeprefix(self.prefix) for key in self.bucket.call(read)))

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        return [*self._listing(folder, after, limit)]

    def times(self, folder: str, *, after: str = "") -> dict[str, datetime]:
        """A page of `names`, each with the time at which it was written."""
        return self._listing(folder, after, PAGE)

    def _listing(self, folder: str, after: str, limit: int) -> dict[str, datetime]:
        prefix = f"{self.prefix}{folder}/"

        def read(client: "S3Client") -> dict[str, datetime]:
            # A server may return fewer keys than asked for and still have more.
            pages = client.get_paginator("list_objects_v2").paginate(
                Bucket=self.bucket.name,
                Prefix=prefix,
                Delimiter="/",
                StartAfter=prefix + after if after else "",
                PaginationConfig={"PageSize": min(limit, PAGE)},
            )
            found = islice((each for page in pages for each in page.get("Contents", [])), limit)
            return {each["Key"][len(prefix) :]: each["LastModified"] for each in found}

        return self.bucket.call(read)
