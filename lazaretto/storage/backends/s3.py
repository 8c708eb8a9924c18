"""A store on S3, or on any server that honours `If-None-Match: *`."""

import random
import time

from botocore import exceptions

from lazaretto.errors import Unavailable
from lazaretto.storage.backends.base import PAGE
from lazaretto.storage.backends.s3_client import Bucket


class S3Store:
    """The `Store` for `s3://`."""

    overlap = 8
    burst = 65
    packs = True

    def __init__(self, bucket: str, prefix: str) -> None:
        self._prefix = f"{prefix}/" if prefix else ""
        self.url = f"s3://{bucket}/{prefix}".rstrip("/")
        self._bucket = Bucket(bucket, f"The store {self.url}")

    def create(self, key: str, data: bytes) -> bool:
        for attempt in range(6):
            with self._bucket.errors():
                try:
                    self._bucket.client.put_object(
                        Bucket=self._bucket.name, Key=self._prefix + key, Body=data, IfNoneMatch="*"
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
        with self._bucket.errors():
            try:
                found = self._bucket.client.get_object(
                    Bucket=self._bucket.name, Key=self._prefix + key
                )
            except self._bucket.client.exceptions.NoSuchKey:
                return None
            return found["Body"].read()

    def delete(self, *keys: str) -> None:
        for start in range(0, len(keys), PAGE):
            page = [self._prefix + key for key in keys[start : start + PAGE]]
            with self._bucket.errors():
                for key in self._delete_together(page) if len(page) > 1 else page:
                    self._bucket.client.delete_object(Bucket=self._bucket.name, Key=key)

    def _delete_together(self, keys: list[str]) -> list[str]:
        """Returns those that are left: not every server takes the checksum that boto3 sends."""
        try:
            reply = self._bucket.client.delete_objects(
                Bucket=self._bucket.name,
                Delete={"Objects": [{"Key": key} for key in keys], "Quiet": True},
            )
        except exceptions.ClientError:
            return keys
        return [failed["Key"] for failed in reply.get("Errors", [])]

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        prefix = f"{self._prefix}{folder}/"
        names: list[str] = []
        with self._bucket.errors():
            # A server may return fewer keys than asked for and still have more.
            pages = self._bucket.client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket.name,
                Prefix=prefix,
                Delimiter="/",
                StartAfter=prefix + after if after else "",
                PaginationConfig={"PageSize": min(limit, PAGE)},
            )
            for page in pages:
                names += [found["Key"][len(prefix) :] for found in page.get("Contents", [])]
                if len(names) >= limit:
                    break
        return names[:limit]
