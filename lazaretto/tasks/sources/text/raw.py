"""A file's bytes, local or in S3, gzipped or not, with a stamp that changes when they do."""

import gzip
import io
import os
import stat
from typing import Any, BinaryIO, cast

from lazaretto.errors import UsageError
from lazaretto.tasks.sources.objects import open_bucket, split_url

_BUFFER = 2**20


class Touched(Exception):
    """The file was written to while it was being read."""


class _Local(io.FileIO):
    def __init__(self, path: str) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UsageError(f"{path} is not a plain file, so it could not be read again.")
        super().__init__(path)
        self.size, self.stamp = os.fstat(self.fileno()).st_size, self._stamp()

    def _stamp(self) -> str:
        # With ctime, which unlike mtime cannot be set back.
        found = os.fstat(self.fileno())
        return f"{found.st_size}-{found.st_mtime_ns}-{found.st_ctime_ns}"

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if self.watched and self._stamp() != self.stamp:
            raise Touched
        return count

    watched = False


class _Remote(io.RawIOBase):
    """Read by ranges, since one open stream would time out while slow units run."""

    watched = True

    def __init__(self, url: str) -> None:
        name, self._key = split_url(url)
        self._bucket, self._at = open_bucket(name), 0
        with self._bucket.errors():
            listed = self._bucket.client.list_objects_v2(Bucket=name, Prefix=self._key, MaxKeys=1)
        if not (found := [each for each in listed.get("Contents", []) if each["Key"] == self._key]):
            raise FileNotFoundError(f"There is no object {url}.")
        self.size, self.stamp = found[0]["Size"], found[0]["ETag"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self.size:
            return 0
        client, span = self._bucket.client, f"bytes={self._at}-{self._at + len(buffer) - 1}"
        with self._bucket.errors():
            try:
                found = client.get_object(
                    Bucket=self._bucket.name, Key=self._key, Range=span, IfMatch=self.stamp
                )
            except client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] in (404, 412):
                    raise Touched from None
                raise
            data = found["Body"].read()
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class RawFile:
    """`bytes` is what is inside, whatever the file's name says."""

    def __init__(self, path: str) -> None:
        self._raw = _Remote(path) if path.startswith("s3://") else _Local(os.path.expanduser(path))
        self.size, self.stamp = self._raw.size, self._raw.stamp
        buffered = io.BufferedReader(self._raw, _BUFFER)
        self.packed = buffered.peek(2)[:2] == b"\x1f\x8b"
        self.bytes = cast(BinaryIO, gzip.GzipFile(fileobj=buffered) if self.packed else buffered)

    def watch(self) -> None:
        """From now on, a read raises `Touched` if the file is not as it was when opened."""
        self._raw.watched = True

    def __enter__(self) -> "RawFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._raw.close()
