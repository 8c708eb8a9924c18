"""What every route of ours must do, and does not inherit from Flower: login, read-only, XSRF."""

import asyncio
import base64
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

from celery import Celery
from flower.views import BaseHandler
from tornado import web

from lazaretto import errors
from lazaretto.formatting.text import as_json
from lazaretto.operations.client import Client
from lazaretto.storage.backends.wrappers import RememberingStore
from lazaretto.storage.catalog import Catalog
from lazaretto.web.health import Health

T = TypeVar("T")

ALLOW_CHANGES = "LAZARETTO_FLOWER_ALLOW_CHANGES"
FILTERS = ("task", "stage", "cause", "fingerprint")
_LOOPBACK = ("127.0.0.1", "localhost", "::1", "[::1]")
_SECONDS_TO_READ = 25
_IN_DOUBT = "The change may have been recorded, or may yet be: check before you try again."
_STATUSES = (
    (errors.UnknownJob, 404),
    (errors.Refused, 409),
    (errors.UsageError, 400),
    (errors.LazarettoError, 503),
)


class Problem(web.HTTPError):
    """An error whose text is for the user."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(status)
        self.text = text


class Handler(BaseHandler):  # type: ignore[misc]
    """The base of our pages and JSON routes. It runs in Flower's process.

    Attributes:
        redis_trouble: why this request was served from the store alone, if it was.
    """

    redis_trouble = ""

    def initialize(self, client: Callable[[Celery], Client]) -> None:
        self._client = client

    def set_default_headers(self) -> None:
        """Set our headers in place of Flower's, which can open every response to other sites."""
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Content-Security-Policy", "frame-ancestors 'self'")
        self.set_header("Cache-Control", "no-store")

    def check_xsrf_cookie(self) -> None:
        """Done in `prepare`, after the checks whose answers say more."""

    def prepare(self) -> None:
        if not self.current_user:
            if self.request.method != "GET" or "/api/" in self.request.path:
                raise Problem(403, "Log in to Flower first.")
            self.redirect(f"{self.get_login_url()}?{urlencode({'next': self.request.uri})}")
        elif self.request.method == "GET":
            self.xsrf_token  # noqa: B018  (reading it sets the cookie)
        else:
            self._check_change()

    def _check_change(self) -> None:
        if why_not := self.changes_refused():
            raise Problem(403, why_not)
        try:
            web.RequestHandler.check_xsrf_cookie(self)
        except web.HTTPError:
            advice = "Send the _xsrf cookie of any GET back, and its value as X-XSRFToken."
            raise Problem(403, f"The XSRF check failed. {advice}") from None

    def changes_refused(self) -> str | None:
        options = self.application.options
        if options.read_only:
            return "Flower is read-only (--read-only), so changes are refused."
        if options.basic_auth or options.auth:
            return None
        if not self.unauthenticated_api and os.environ.get(ALLOW_CHANGES) not in ("true", "1"):
            return (
                "Flower has no login, so changes are refused. Start it with "
                f"--basic-auth=USER:PASSWORD or --auth, or, on a private machine, set "
                f"{ALLOW_CHANGES}=true."
            )
        # Another site can point its own name at loopback, and then read our XSRF token.
        if options.address in _LOOPBACK and self.request.host_name not in _LOOPBACK:
            return "Flower has no login, so changes are taken only at http://127.0.0.1."
        return None

    def _who(self) -> str:
        if isinstance(self.current_user, str):
            return f"{self.current_user} (Flower)"
        if self.application.options.basic_auth:  # under which `current_user` is just True
            credentials = base64.b64decode(self.request.headers["Authorization"].split()[1])
            return f"{credentials.decode().partition(':')[0]} (Flower)"
        return f"{self.request.remote_ip} (Flower, no login)"

    async def with_client(self, work: Callable[[Client], T], *, looking: bool = False) -> T:
        """Do work that touches the store or Redis, off Flower's event loop.

        With `looking`, records that were read for an earlier page are not fetched again.
        """
        try:
            shared = _shared(self._client, self.capp)
            client = shared.client.acting_as(self._who())
            client = replace(client, catalog=shared.remembering) if looking else client
            if trouble := await shared.health.store.trouble(ask_anew=not self._only_reads):
                raise Problem(503, trouble + ("" if self._only_reads else " Nothing was changed."))
            if shared.health.redis:
                self.redis_trouble = await shared.health.redis.trouble()
            call = partial(work, client.without_redis() if self.redis_trouble else client)
            return await self._unless_store_hangs(_in_thread(call), shared.health)
        except errors.LazarettoError as error:
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            is_in_doubt = isinstance(error, errors.Unavailable) and not self._only_reads
            raise Problem(status, f"{error} {_IN_DOUBT}" if is_in_doubt else str(error)) from None

    @property
    def _only_reads(self) -> bool:
        return bool(self.request.method == "GET")

    async def _unless_store_hangs(self, call: asyncio.Future[T], health: Health) -> T:
        """Work that is only slow is waited for: a change to its end, and a page for a while."""
        deadline = time.monotonic() + _SECONDS_TO_READ
        while not (await asyncio.wait([call], timeout=0.5))[0]:
            trouble = await health.store.trouble()
            if not trouble and self._only_reads and time.monotonic() > deadline:
                trouble = f"The store has not returned all the data in {_SECONDS_TO_READ} seconds."
            if trouble and not call.done():
                call.cancel()
                raise errors.Unavailable(trouble)
        return call.result()

    def text(self, name: str) -> str | None:
        """Return an argument with its control characters, which a stage's name may have."""
        found: str = self.decode_argument(self.request.arguments.get(name, [b""])[-1], name)
        return found or None

    def number(self, name: str) -> int | None:
        if (found := self.text(name)) and not (found.isdecimal() and len(found) < 10):
            raise Problem(400, f"{name} must be a whole number.")
        return int(found) if found else None

    def choice(self) -> dict[str, Any]:
        """Return the arguments that pick one of a job's entries."""
        return {"unit": self.number("unit"), **{n: self.text(n) for n in ("stage", "token")}}

    def filters(self, *more: str) -> dict[str, Any]:
        return {name: found for name in (*FILTERS, *more) if (found := self.text(name))}

    def flag(self, name: str) -> bool:
        return self.text(name) not in (None, "0", "false")

    def send_json(self, value: Any) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(as_json(value).replace("<", "\\u003c"))

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, None))[1]
        if isinstance(error, Problem):
            self.show_problem(error.text)
        else:
            super().write_error(status_code, **kwargs)

    def show_problem(self, text: str) -> None:
        self.send_json({"error": text})


class _Shared(NamedTuple):
    """What all requests use."""

    client: Client
    health: Health
    remembering: Catalog


@cache
def _shared(client_of: Callable[[Celery], Client], app: Celery) -> _Shared:
    client = client_of(app)
    return _Shared(client, Health(client), Catalog(RememberingStore(client.catalog.store)))


def _in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_THREADS, call)


# Our own, so that a store that hangs cannot use up the threads of Flower's other pages.
_THREADS = ThreadPoolExecutor(32, "lazaretto")
