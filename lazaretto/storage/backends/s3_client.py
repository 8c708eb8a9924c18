"""A connection to S3 that is safe across forks, with its errors in our words."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import boto3
from botocore import exceptions, handlers
from botocore.config import Config

from lazaretto.errors import LazarettoError, Misconfigured, Unavailable, Unreadable

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_KEYS_HINT = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the machine's role."
# S3 gives some passing troubles a status that otherwise means that the request itself is at fault.
_PASSING_STATUSES = (408, 409, 429)
_PASSING_CODES = re.compile(
    "Throttl|SlowDown|Timeout|Skewed|Expired|LimitExceeded|BadDigest|IncompleteBody|TokenRefresh"
)


class Bucket:
    """One bucket's boto3 client, made anew in each process."""

    def __init__(self, name: str, subject: str, *, is_input: bool = False) -> None:
        """`subject` is how errors name it. An input is only ever read."""
        self.name = name
        self._is_input = is_input
        self._subject = subject
        self._session: boto3.Session | None = None
        self._clients: dict[int, S3Client] = {}
        self._locks: dict[int, threading.Lock] = {}

    @property
    def client(self) -> "S3Client":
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
            max_pool_connections=80,
            # Each takes a share of every checkpoint's time, and our objects have checksums inside.
            parameter_validation=False,
            request_checksum_calculation="when_required",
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

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise self._explain(error) from error
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise Misconfigured(f"{self._subject} needs AWS keys. {_KEYS_HINT}") from error
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
            problem = " ".join(str(error).split())[:120]
            raise Misconfigured(f"{self._subject} cannot be used: {problem}") from error
        except exceptions.BotoCoreError as error:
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
            return Misconfigured(f"{self._subject} rejects the keys ({code}). {_KEYS_HINT}")
        # It names the policy or the KMS key that is at fault.
        message = " ".join(answer.get("Message", "").split())[:600].rstrip(".")
        said = f"{error.operation_name} ({message})" if message else error.operation_name
        if code == "AccessDenied":
            return Misconfigured(f"{self._subject} denies access to {said}. {self._rights()}")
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
