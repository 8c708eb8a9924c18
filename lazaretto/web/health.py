"""Whether the store and Redis answer, found out without waiting for one that hangs."""

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial

from lazaretto.errors import LazarettoError
from lazaretto.operations.client import Client

_SECONDS_BETWEEN = 2.0
# Silence for this long is an outage, though the client library would wait much longer.
_STORE_SECONDS = 5.0
_REDIS_SECONDS = 2.0
# The first question also makes the client and fetches its keys, while Flower is busy starting.
# The client's own timeouts still tell of a silent server.
_FIRST_SECONDS = 30.0


class Probe:
    """Asks one server now and then, each time on a new thread, while pages are being asked for."""

    def __init__(self, name: str, ask: Callable[[], object], patience: float) -> None:
        self._name = name
        self._ask = ask
        self._patience = patience
        self._asked_at = -_SECONDS_BETWEEN
        self._is_set_up = False
        # When the first question after the last answer is overdue, and the error if that was one.
        self._overdue_at: float | None = None
        self._error = ""

    async def trouble(self, *, ask_anew: bool = False) -> str:
        """Say what is wrong with the server, if anything. Waits unless it is known to be down."""
        if (now := time.monotonic()) - self._asked_at >= _SECONDS_BETWEEN or ask_anew:
            is_news = now - self._asked_at > self._patience + 2 * _SECONDS_BETWEEN
            overdue_at = now + (self._patience if self._is_set_up else _FIRST_SECONDS)
            self._overdue_at = overdue_at if is_news else self._overdue_at or overdue_at
            self._asked_at = now
            threading.Thread(target=self._run, daemon=True).start()
        while (deadline := self._overdue_at) is not None:
            # One that has just come back gets a moment to say so.
            if time.monotonic() > max(deadline, self._asked_at + 0.25):
                return f"{self._name} does not answer."
            await asyncio.sleep(0.005)
        return self._error

    def _run(self) -> None:
        began = time.monotonic()
        try:
            self._ask()
        except LazarettoError as error:
            if self._is_set_up and began < self._asked_at:  # A later question has been asked since.
                return
            self._error = str(error)
        else:
            self._error = ""
        self._is_set_up = True
        self._overdue_at = None


class Health:
    """One for Flower's process.

    Attributes:
        redis: None for a Flower that has only the store.
    """

    def __init__(self, client: Client) -> None:
        store = client.catalog.store
        cache = client.channel.cache()
        ask = partial(store.get, "settings/probe")
        self.store = Probe(f"The store {store.url}", ask, _STORE_SECONDS)
        self.redis = Probe("Redis", cache.ping, _REDIS_SECONDS) if cache else None
