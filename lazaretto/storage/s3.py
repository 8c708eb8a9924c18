"""A store on S3, or on any server that honours `If-None-Match: *`."""

import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import boto3
from botocore import exceptions, handlers
from botocore.config import Config

from lazaretto.errors import Misconfigured, Unavailable
from lazaretto.storage.store import PAGE

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_KEYS_HINT = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the machine's role."


class S3Store:
    overlap = 8

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self.url = f"s3://{bucket}/{prefix}".rstrip("/")
        self._session: boto3.Session | None = None
        self._clients: dict[int, S3Client] = {}
        self._locks: dict[int, threading.Lock] = {}

    @property
    def _client(self) -> "S3Client":
        # A forked process must use neither its parent's sockets nor its locks.
        pid = os.getpid()
        if pid not in self._clients:
            with self._locks.setdefault(pid, threading.Lock()):
                self._clients[pid] = self._clients.get(pid) or self._connect()
        return self._clients[pid]

    def _connect(self) -> "S3Client":
        # Few retries, so that a person hears of an outage quickly. Workers add their own.
        config = Config(
            connect_timeout=3,
            read_timeout=10,
            retries={"mode": "standard", "total_max_attempts": 3},
            max_pool_connections=4 * self.overlap,
        )
        # Kept across forks, since loading S3's model again would slow down every resume.
        self._session = self._session or boto3.Session()
        try:
            client = self._session.client("s3", config=config)
        except ValueError as error:
            raise Misconfigured(f"{error}. Check AWS_ENDPOINT_URL.") from error
        # `Expect: 100-continue` would cost every checkpoint a second round trip.
        client.meta.events.unregister("before-call.s3", handlers.add_expect_header)
        return client

    def create(self, key: str, data: bytes) -> bool:
        for attempt in range(6):
            with self._errors():
                try:
                    self._client.put_object(
                        Bucket=self._bucket, Key=self._prefix + key, Body=data, IfNoneMatch="*"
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
        with self._errors():
            try:
                found = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)
            except self._client.exceptions.NoSuchKey:
                return None
            return found["Body"].read()

    def delete(self, key: str) -> None:
        with self._errors():
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        prefix = f"{self._prefix}{folder}/"
        names: list[str] = []
        with self._errors():
            # A server may return fewer keys than asked for and still have more.
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket,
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

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise self._explain(error) from error
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise Misconfigured(f"No AWS keys were found for {self.url}. {_KEYS_HINT}") from error
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
            problem = " ".join(str(error).split())[:120]
            raise Misconfigured(f"The store {self.url} cannot be used: {problem}") from error
        except exceptions.BotoCoreError as error:
            raise Unavailable(
                f"The store {self.url} is unreachable ({type(error).__name__}). "
                "Check the network and AWS_ENDPOINT_URL."
            ) from error

    def _explain(self, error: exceptions.ClientError) -> Unavailable:
        code = error.response.get("Error", {}).get("Code", "an error")
        if code == "NoSuchBucket":
            return Misconfigured(
                f"The bucket {self._bucket} does not exist. Create it, or correct LAZARETTO_STORE."
            )
        if code in _BAD_KEYS:
            return Misconfigured(f"The store {self.url} rejects the keys ({code}). {_KEYS_HINT}")
        if code == "AccessDenied":
            return Misconfigured(
                f"The store {self.url} denies access. The keys need s3:GetObject, s3:PutObject, "
                "s3:DeleteObject and s3:ListBucket on it."
            )
        return Unavailable(f"The store {self.url} answered {code} to {error.operation_name}.")
