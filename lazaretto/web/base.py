"""What every route of ours must do, and does not inherit from Flower: login, read-only, XSRF."""

import base64
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlencode

from celery import Celery
from flower.views import BaseHandler
from tornado import ioloop, web

from lazaretto import errors
from lazaretto.formatting.text import as_json
from lazaretto.operations.client import Client
from lazaretto.operations.jobs import Jobs
from lazaretto.operations.reviews import Reviews
from lazaretto.quarantine.queue import Quarantine

T = TypeVar("T")

ALLOW_CHANGES = "LAZARETTO_FLOWER_ALLOW_CHANGES"
FILTERS = ("task", "stage", "cause", "fingerprint")
_LOOPBACK = ("127.0.0.1", "localhost", "::1", "[::1]")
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
    """The base of our pages and JSON routes. It runs in Flower's process."""

    def initialize(self, client: Callable[[Celery], Client]) -> None:
        self._client = client

    def set_default_headers(self) -> None:
        """Not Flower's, which can open every response to other sites."""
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

    async def call(self, work: Callable[[Quarantine, Jobs], T]) -> T:
        return await self._off_the_loop(lambda client: work(client.quarantine, client.jobs))

    async def call_reviews(self, work: Callable[[Reviews], T]) -> T:
        return await self._off_the_loop(lambda client: work(client.reviews))

    async def _off_the_loop(self, work: Callable[[Client], T]) -> T:
        """All that touches the store or Redis goes through here."""
        who = self._who()

        def blocking() -> T:
            return work(self._client(self.capp).acting_as(who))

        try:
            return await ioloop.IOLoop.current().run_in_executor(_THREADS, blocking)
        except errors.LazarettoError as error:
            status = next(status for kind, status in _STATUSES if isinstance(error, kind))
            raise Problem(status, str(error)) from None

    def text(self, name: str) -> str | None:
        """Unlike `get_argument`, this keeps control characters, which a stage's name may have."""
        found: str = self.decode_argument(self.request.arguments.get(name, [b""])[-1], name)
        return found or None

    def number(self, name: str) -> int | None:
        if (found := self.text(name)) and not (found.isdecimal() and len(found) < 10):
            raise Problem(400, f"{name} must be a whole number.")
        return int(found) if found else None

    def choice(self) -> dict[str, Any]:
        """What picks one of a job's entries."""
        return {"unit": self.number("unit"), **{n: self.text(n) for n in ("stage", "token")}}

    def filters(self) -> dict[str, Any]:
        return {name: found for name in FILTERS if (found := self.text(name))}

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


# Our own, so that a store that hangs cannot use up the threads of Flower's other pages.
_THREADS = ThreadPoolExecutor(8, "lazaretto")
