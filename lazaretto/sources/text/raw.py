"""A file's bytes, local or in S3, gzipped or not, with a stamp that changes when they do."""

import builtins
import gzip
import io
import os
import stat
import time
from functools import cached_property
from typing import Any, BinaryIO, cast

from lazaretto.errors import UsageError
from lazaretto.sources._s3 import open_bucket, split_url

_BLOCK = 2**20
# In seconds: the kernel may give the same times to all writes within one tick of its clock.
_TICK = 0.01
_SAMPLES = 32
_SAMPLE = 2**16
_GZIP_SAMPLE = 2**25


class Touched(Exception):
    """The file was written to while it was being read."""


class _Local:
    """A local file, read by offset."""

    def __init__(self, path: str) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise UsageError(
                f"{path} is not a plain file, so a resume could not read it again. Save its "
                "content to a file, or use sources.files for a folder."
            )
        self._file = io.FileIO(path)
        self.size = os.fstat(self._file.fileno()).st_size
        self.stamp = self._stamp()

    def _stamp(self) -> str:
        # With ctime, which unlike mtime cannot be set back.
        found = os.fstat(self._file.fileno())
        return f"{found.st_size}-{found.st_mtime_ns}-{found.st_ctime_ns}"

    def block(self, offset: int, length: int, *, watched: bool) -> bytes:
        data = os.pread(self._file.fileno(), length, offset)
        if watched and self._stamp() != self.stamp:
            raise Touched
        return data

    def settle(self) -> None:
        if 0 <= time.time() - os.fstat(self._file.fileno()).st_ctime < 2 * _TICK:
            time.sleep(_TICK)

    def close(self) -> None:
        self._file.close()


class _Remote:
    """Read by ranges, since one open stream would time out while slow units run."""

    def __init__(self, url: str) -> None:
        name, self._key = split_url(url)
        self._bucket = open_bucket(name)

        def head(client: Any) -> Any:
            try:
                return client.head_object(Bucket=name, Key=self._key)
            except client.exceptions.ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                # The answer to a HEAD has no code that could tell us more.
                if status == 404:
                    raise FileNotFoundError(f"There is no object {url}.") from None
                if status == 403:
                    raise PermissionError(f"Access to {url} is denied, or it is missing.") from None
                if status == 400:  # The answer to a GET says whether that will pass.
                    client.get_object(Bucket=name, Key=self._key, Range="bytes=0-0")
                raise

        found = self._bucket.call(head)
        self.size = found["ContentLength"]
        self.stamp = found["ETag"]

    def block(self, offset: int, length: int, *, watched: bool) -> bytes:
        if offset >= self.size:
            return b""
        client = self._bucket.client
        span = f"bytes={offset}-{offset + length - 1}"
        with self._bucket.errors():
            try:
                return client.get_object(
                    Bucket=self._bucket.name, Key=self._key, Range=span, IfMatch=self.stamp
                )["Body"].read()
            except client.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] in (404, 412):
                    raise Touched from None
                raise

    def settle(self) -> None:
        """An ETag does not depend on a clock."""

    def close(self) -> None:
        """There is nothing open."""


class _Blocks(io.RawIOBase):
    """Keeps a block itself: a text reader goes round a `BufferedReader` 8 KiB at a time."""

    def __init__(self, origin: _Local | _Remote, least: int = _BLOCK) -> None:
        self._origin = origin
        self._least = least
        self.watched = False
        self._at = 0
        self._start = 0
        self._block = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._origin.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        if not self._start <= self._at < self._start + len(self._block):
            length = max(len(buffer), self._least)
            self._block = self._origin.block(self._at, length, watched=self.watched)
            self._start = self._at
        data = self._block[self._at - self._start : self._at - self._start + len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class _Recent(io.BufferedIOBase):
    """A stream in which a short seek backwards is cheap. In a gzip file it would begin again."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._at = 0
        # The bytes that were read last, which end where the stream stands.
        self._kept = bytearray()
        self._end = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if not self._end - len(self._kept) <= offset <= self._end:
            self._kept.clear()
            self._end = self._stream.seek(offset)
        self._at = min(offset, self._end)
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        assert size is not None and size >= 0
        if (missing := self._at + size - self._end) > 0:
            self._kept += (more := self._stream.read(missing))
            self._end += len(more)
        start = len(self._kept) - (self._end - self._at)
        data = bytes(self._kept[start : start + size])
        self._at += len(data)
        del self._kept[: max(0, start - 2 * _BLOCK)]
        return data

    read1 = read

    def close(self) -> None:
        """Stay open, since one reader after another wraps this."""


class RawFile:
    """An open file, local or in S3. `bytes` reads it, unzipped if its content is gzip."""

    def __init__(self, path: str) -> None:
        self.is_remote = path.startswith("s3://")
        self._origin = _Remote(path) if self.is_remote else _Local(os.path.expanduser(path))
        self.size = self._origin.size
        self.stamp = self._origin.stamp
        self._blocks = _Blocks(self._origin)
        self._buffered = io.BufferedReader(self._blocks)

    @cached_property
    def is_gzipped(self) -> bool:
        return self._buffered.peek(2)[:2] == b"\x1f\x8b"

    @cached_property
    def bytes(self) -> BinaryIO:
        stream = gzip.GzipFile(fileobj=self._buffered) if self.is_gzipped else self._buffered
        return cast(BinaryIO, _Recent(cast(BinaryIO, stream)))

    def start(self, length: int) -> builtins.bytes:
        self.bytes.seek(0)
        return self.bytes.read(length)

    def ranges(self) -> BinaryIO:
        """The bytes as they are stored, for a reader that jumps about. They are always watched."""
        # Only in S3 does a request cost more than some bytes that nobody wants.
        blocks = _Blocks(self._origin, _BLOCK if self.is_remote else 0)
        blocks.watched = True
        # It joins short reads, and with so small a buffer it reads nothing ahead.
        return io.BufferedReader(blocks, buffer_size=1)

    def estimated_lines(self) -> float:
        """Count the lines in samples from all over the file or, under gzip, from its start."""
        if self.is_gzipped:
            packed = self.ranges()
            sample = gzip.GzipFile(fileobj=packed).read(_GZIP_SAMPLE)
            size = packed.tell()
        else:
            starts = range(0, self.size, max(_SAMPLE, self.size // _SAMPLES))
            sample = b"".join(self._origin.block(at, _SAMPLE, watched=False) for at in starts)
            size = len(sample)
        return max(sample.count(b"\n"), sample.count(b"\r")) * self.size / size

    def settle(self) -> None:
        """Wait until a write could no longer leave the stamp as it is."""
        self._origin.settle()

    def watch(self) -> None:
        """From now on, a read raises `Touched` if the file is not as it was when opened."""
        self._blocks.watched = True

    def __enter__(self) -> "RawFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._origin.close()
