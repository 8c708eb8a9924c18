"""The base of pages whose reading may take long, and that can answer with a file."""

import logging
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import IO, TypeVar
from urllib.parse import quote

from tornado import ioloop, iostream

from lazaretto import errors
from lazaretto.web.base import Problem
from lazaretto.web.pages.base import Page

T = TypeVar("T")

_CHUNK = 256 * 2**10
_TYPES = {
    "csv": "text/csv; charset=utf-8",
    "jsonl": "application/x-ndjson; charset=utf-8",
    "json": "application/json; charset=utf-8",
    "txt": "text/plain; charset=utf-8",
    "parquet": "application/vnd.apache.parquet",
}
_BROKEN = b"\nTHIS FILE IS NOT COMPLETE. The download broke off here. Download it again.\n"

logger = logging.getLogger("lazaretto")


class DownloadingPage(Page):
    """Each request has a thread of its own, so that a long one keeps no other page waiting.

    That thread has no time limit. So a request begins with `with_client`, which finds a store that
    hangs.
    """

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "lazaretto-reading")

    def on_finish(self) -> None:
        self._thread.shutdown(wait=False)

    async def at_length(self, work: Callable[[], T]) -> T:
        try:
            return await ioloop.IOLoop.current().run_in_executor(self._thread, work)
        except errors.Refused as error:
            raise Problem(404, str(error)) from None
        except errors.LazarettoError as error:
            raise Problem(
                400 if isinstance(error, errors.UsageError) else 503, str(error)
            ) from None

    def format(self, *allowed: str) -> str | None:
        """Return the format of the file that is asked for, if one is."""
        if (form := self.text("format")) not in (None, *allowed):
            raise Problem(400, f"format must be {' or '.join(allowed)}.")
        return form

    def show_problem(self, text: str) -> None:
        is_download = bool(self.text("format") or self.text("rows"))
        self.render("lazaretto_problem.html", problem=text, is_download=is_download)

    async def download(self, name: str, form: str, lines: Iterable[str | bytes]) -> None:
        """Send a file. `lines` is read off the event loop, no faster than the client takes it."""
        chunks = _chunks(lines)
        if self.request.version != "HTTP/1.0":
            await self._send(name, form, partial(next, chunks, b""))
            return
        # nginx asks in HTTP/1.0 by default, where only a length tells the end from a break.
        with tempfile.TemporaryFile() as file:
            while await self.at_length(partial(_copy_one, chunks, file)):
                if self.request.connection.stream.closed():
                    return
            self.set_header("Content-Length", file.tell())
            file.seek(0)
            await self._send(name, form, partial(file.read, _CHUNK))

    async def _send(self, name: str, form: str, read: Callable[[], bytes]) -> None:
        # Before any header, so that a failure here is still a page that says why.
        chunk = await self.at_length(read)
        self.set_header("Content-Type", _TYPES[form])
        self.set_header("Content-Disposition", _attachment(name, form))
        try:
            while chunk:
                self.write(chunk)
                await self.flush()
                chunk = await self.at_length(read)
        except iostream.StreamClosedError:
            return
        except Exception as error:
            why = error.text if isinstance(error, Problem) else repr(error)
            logger.warning("The download %r broke off. %s", self.request.uri, why)
            await self._break_off()

    async def _break_off(self) -> None:
        """End a download so that clients report a failure, and mark the file too."""
        try:
            self.write(_BROKEN)
            await self.flush()
        except iostream.StreamClosedError:
            return
        finally:
            self.request.connection.close()


def _chunks(lines: Iterable[str | bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for line in lines:
        chunk += line if isinstance(line, bytes) else line.encode(errors="backslashreplace")
        if len(chunk) >= _CHUNK:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _copy_one(chunks: Iterator[bytes], file: IO[bytes]) -> int:
    return file.write(next(chunks, b""))


def _attachment(name: str, form: str) -> str:
    """Return the header that names a file, with only the letters and digits of `name`."""
    whole = re.sub(r"[^\w-]+", "_", name)[:120].strip("_-")
    simple = re.sub(r"[^\w-]+", "_", whole, flags=re.ASCII)
    header = f'attachment; filename="{simple}.{form}"'
    return header if whole == simple else f"{header}; filename*=UTF-8''{quote(whole)}.{form}"
