"""Keeps a store on S3, or on any server that honours `If-None-Match: *`.

`Bucket` is a connection that is safe across forks, and raises our own errors. `lifecycle_of` tells
what a bucket does to the store's objects by itself: versions, locks and lifecycle rules.
"""

import base64
import hashlib
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import boto3
import urllib3
from botocore import exceptions, handlers
from botocore.config import Config
from botocore.exceptions import ClientError

from lazaretto.errors import LazarettoError, Misconfigured, Unavailable, Unreadable
from lazaretto.storage.backends.base import PAGE, Patience

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
T = TypeVar("T")

# From this size, a body waits for the server's leave. An early refusal could cut its upload off.
LARGE_BYTES = 2**18
_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_KEYS_HINT = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the machine's role."
# S3 gives some passing troubles a status that otherwise means that the request itself is at fault.
_PASSING_STATUSES = (408, 409, 429)
_PASSING_CODES = re.compile(
    "Throttl|SlowDown|Timeout|Skewed|Expired|LimitExceeded|BadDigest|IncompleteBody|TokenRefresh"
)


class _BadKeys(Misconfigured):
    """The keys are missing or rejected. They may have been replaced since they were read."""


# An input raises the second for a HEAD, whose answer has no code that could blame the keys.
_KEYS_IN_DOUBT = (_BadKeys, PermissionError)


def _expect_if_large(params: dict[str, Any], **others: Any) -> None:
    """Send `Expect: 100-continue` only with a large body, since it costs a second round trip."""
    if len(getattr(params.get("body"), "getvalue", bytes)()) >= LARGE_BYTES:
        handlers.add_expect_header(params=params, **others)


def _time_out_only_twice(attempts: int, caught_exception: Exception | None, **_: Any) -> None:
    """Give up at a request's second timeout.

    The first may be an idle connection that a gateway has forgotten.
    """
    timeouts = exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError
    if attempts > 1 and isinstance(caught_exception, timeouts):
        raise caught_exception


class Bucket:
    """One bucket's boto3 clients, made anew in each process, and after trouble with the keys."""

    def __init__(self, name: str, subject: str, *, is_input: bool = False) -> None:
        """Make no request yet.

        `subject` is how errors name the bucket, and an input is only ever read.
        """
        self.name = name
        self._is_input = is_input
        self._subject = subject
        self._session: boto3.Session | None = None
        # By process, and by the seconds for which they wait.
        self._clients: dict[tuple[int, float], S3Client] = {}
        self._locks: dict[int, threading.Lock] = {}

    @property
    def client(self) -> "S3Client":
        return self._client(is_slow=False)

    def _client(self, *, is_slow: bool) -> "S3Client":
        is_slow = is_slow or self._is_input
        # A forked process must use neither its parent's sockets nor its locks.
        key = os.getpid(), Patience.OF_A_WORKER if is_slow else Patience.seconds
        if not (client := self._clients.get(key)):
            with self._locks.setdefault(key[0], threading.Lock()):
                client = self._clients[key] = self._clients.get(key) or self._connect(key[1])
        return client

    def _connect(self, patience: float) -> "S3Client":
        # Few retries, so that a person hears of an outage quickly. Workers add their own.
        config = Config(
            connect_timeout=min(3, patience),
            read_timeout=patience,
            retries={"mode": "standard", "total_max_attempts": 3},
            max_pool_connections=80,
            # Each takes a share of every checkpoint's time, and our objects have checksums inside.
            parameter_validation=False,
            request_checksum_calculation="when_required",
        )
        # Kept across forks, since loading S3's model again would slow down every resume.
        session = self._session = self._session or boto3.Session()
        try:
            client = session.client("s3", config=config)
        except ValueError as error:
            raise Misconfigured(f"{error}. Check AWS_ENDPOINT_URL.") from error
        events = client.meta.events
        events.unregister("before-call.s3", handlers.add_expect_header)
        events.register("before-call.s3.PutObject", _expect_if_large)
        events.register_first("needs-retry.s3", _time_out_only_twice)
        return client

    def call(self, request: Callable[["S3Client"], T], *, is_slow: bool = False) -> T:
        """Make a request. If the keys are at fault, read them again and make it once more."""
        with suppress(*_KEYS_IN_DOUBT), self.errors():
            return request(self._client(is_slow=is_slow))
        with self.errors():
            return request(self._client(is_slow=is_slow))

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            with self._in_our_words():
                yield
        except _KEYS_IN_DOUBT:
            self._session = None
            self._clients = {}
            raise

    @contextmanager
    def _in_our_words(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise self._explain(error) from error
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise _BadKeys(f"{self._subject} needs AWS keys. {_KEYS_HINT}") from error
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
            problem = " ".join(str(error).split())[:120]
            kind = _BadKeys if isinstance(error, exceptions.ProfileNotFound) else Misconfigured
            raise kind(f"{self._subject} cannot be used: {problem}") from error
        # botocore lets some errors of a response's body through, such as those of TLS.
        except (exceptions.BotoCoreError, urllib3.exceptions.HTTPError) as error:
            raise Unavailable(
                f"{self._subject} is unreachable ({type(error).__name__}). "
                "Check the network and AWS_ENDPOINT_URL."
            ) from error

    def _explain(self, error: exceptions.ClientError) -> LazarettoError:
        answer = error.response.get("Error", {})
        code = answer.get("Code", "an error")
        if code == "NoSuchBucket":
            return Misconfigured(
                f"The bucket {self.name} does not exist. Create it, or correct its name."
            )
        if code in _BAD_KEYS:
            return _BadKeys(f"{self._subject} rejects the keys ({code}). {_KEYS_HINT}")
        # It names the policy or the KMS key that is at fault.
        message = " ".join(answer.get("Message", "").split())[:600].rstrip(".")
        said = f"{error.operation_name} ({message})" if message else error.operation_name
        if code == "AccessDenied":
            return _BadKeys(f"{self._subject} denies access to {said}. {self._rights()}")
        told = f"{self._subject} answered {code} to {said}."
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        is_lasting = status == 501 or (status < 500 and status not in _PASSING_STATUSES)
        # With no code of its own, the answer may be a proxy's, or a HEAD's with expired keys.
        is_vague = code.isdecimal() and status != 501
        if not is_lasting or is_vague or _PASSING_CODES.search(code):
            return Unavailable(told)
        if not self._is_input:
            return Misconfigured(told)
        is_archived = code == "InvalidObjectState"
        return Unreadable(f"{told} Restore the object, and retry." if is_archived else told)

    def _rights(self) -> str:
        if self._is_input:
            return "The keys need s3:GetObject and s3:ListBucket, and kms:Decrypt for a KMS key."
        return (
            "The keys need s3:GetObject, s3:PutObject, s3:DeleteObject and s3:ListBucket, and "
            "kms:GenerateDataKey and kms:Decrypt for a KMS key. If the bucket demands encryption, "
            "end the store's URL with ?sse=aws:kms or ?kms_key_id=KEY."
        )


class S3Store:
    """The `Store` for `s3://`.

    Attributes:
        bucket, prefix: where its objects are. The prefix is empty, or ends with a slash.
    """

    overlap = 8
    burst = 65
    packs = True

    def __init__(self, bucket: str, prefix: str, encryption: Mapping[str, str] = {}) -> None:
        """Make no request yet. `encryption` has arguments for each PutObject."""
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
        """Create an object if it is absent, and return whether it was, or None in a race.

        AWS says to retry a race that is not yet decided, and boto3 does not.
        """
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
        """Return a page of `names`, each with the time at which it was written."""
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


_NOT_READABLE_AT_ONCE = ("GLACIER", "DEEP_ARCHIVE")


@dataclass(frozen=True)
class Lifecycle:
    """What a bucket does to its objects by itself, as far as our keys may see it.

    Attributes:
        is_versioned: whether a deleted object stays, as an old version.
        is_locked: whether Object Lock keeps each new version for a time.
        rules_are_known: whether the rules could be read. The rest is empty without them.
        version_days: how long a rule lets an old version stay, if one removes them all.
        removes_markers: whether a rule removes the delete markers that are then left.
        harmful_rules: the names of those that delete or archive current objects.
    """

    is_versioned: bool
    is_locked: bool
    rules_are_known: bool
    version_days: int | None
    removes_markers: bool
    harmful_rules: list[str]


def lifecycle_of(store: S3Store) -> Lifecycle:
    """Read a bucket's versioning, locks and lifecycle rules. Nothing is written."""
    client = store.bucket.client
    lock = _ask(store, client.get_object_lock_configuration) or {}
    found = _ask(store, client.get_bucket_lifecycle_configuration)
    rules = [rule for rule in (found or {}).get("Rules", []) if rule["Status"] == "Enabled"]
    whole = [rule for rule in rules if _takes_in_all(rule, store.prefix)]
    expiries = (rule.get("NoncurrentVersionExpiration", {}) for rule in whole)
    days = [e["NoncurrentDays"] for e in expiries if e and not e.get("NewerNoncurrentVersions")]
    return Lifecycle(
        is_versioned=_is_versioned(store),
        is_locked="Rule" in lock.get("ObjectLockConfiguration", {}),
        rules_are_known=found is not None,
        version_days=min(days, default=None),
        removes_markers=any(
            rule.get("Expiration", {}).get("ExpiredObjectDeleteMarker") for rule in whole
        ),
        harmful_rules=[rule.get("ID", "") for rule in rules if _harms(rule, store.prefix)],
    )


def _ask(store: S3Store, call: Callable[..., Any], **more: str) -> Mapping[str, Any] | None:
    """Return one of the bucket's settings: empty if it has none, and None if we may not know."""
    with store.bucket.errors():
        try:
            answer: Mapping[str, Any] = call(Bucket=store.bucket.name, **more)
        except ClientError as error:
            return {} if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404 else None
    return answer


def _is_versioned(store: S3Store) -> bool:
    client = store.bucket.client
    if (found := _ask(store, client.get_bucket_versioning)) is not None:
        # While it is suspended, the versions from before stay.
        return found.get("Status") in ("Enabled", "Suspended")
    # Keys that may not ask are still told an object's version.
    keys = (f"{store.prefix}jobs/{name}" for name in store.names("jobs", limit=3))
    heads = (_ask(store, client.head_object, Key=key) or {} for key in keys)
    return any(head.get("VersionId", "null") != "null" for head in heads)


def _conditions(rule: Mapping[str, Any]) -> dict[str, Any]:
    given = rule.get("Filter", {})
    return {"Prefix": rule.get("Prefix", ""), **given.get("And", given)}


def _takes_in_all(rule: Mapping[str, Any], prefix: str) -> bool:
    conditions = _conditions(rule)
    return prefix.startswith(conditions.pop("Prefix")) and not any(conditions.values())


def _harms(rule: Mapping[str, Any], prefix: str) -> bool:
    conditions = _conditions(rule)
    theirs = conditions["Prefix"]
    folders = [prefix + name for name in ("logs/", "jobs/", "live/", "parked/")]
    meets = any(ours.startswith(theirs) or theirs.startswith(ours) for ours in folders)
    expiry = rule.get("Expiration", {})
    archives = any(
        t.get("StorageClass") in _NOT_READABLE_AT_ONCE for t in rule.get("Transitions", [])
    )
    needs_tags = conditions.get("Tag") or conditions.get("Tags")  # and our objects have none
    return meets and not needs_tags and bool(expiry.get("Days") or expiry.get("Date") or archives)
