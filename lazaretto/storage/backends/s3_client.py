"""A connection to S3 that is safe across forks, with its errors in our words."""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import boto3
import urllib3
from botocore import exceptions, handlers
from botocore.config import Config

from lazaretto.errors import LazarettoError, Misconfigured, Unavailable, Unreadable
from lazaretto.storage.backends.base import Patience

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
    """`Expect: 100-continue` would cost every checkpoint a second round trip."""
    if len(getattr(params.get("body"), "getvalue", bytes)()) >= LARGE_BYTES:
        handlers.add_expect_header(params=params, **others)


def _time_out_only_twice(attempts: int, caught_exception: Exception | None, **_: Any) -> None:
    """The first time, it may be an idle connection that a gateway has forgotten."""
    timeouts = exceptions.ReadTimeoutError | exceptions.ConnectTimeoutError
    if attempts > 1 and isinstance(caught_exception, timeouts):
        raise caught_exception


class Bucket:
    """One bucket's boto3 clients, made anew in each process, and after trouble with the keys."""

    def __init__(self, name: str, subject: str, *, is_input: bool = False) -> None:
        """`subject` is how errors name it. An input is only ever read."""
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
