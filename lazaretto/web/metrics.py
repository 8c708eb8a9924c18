"""Our metrics on Flower's own `/metrics`, which is open to anyone, as Flower has it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import prometheus_client
from celery import Celery
from flower.views import monitor

from lazaretto.operations.client import Client
from lazaretto.operations.upkeep.metrics import Metrics

_WAIT_FOR_FRESH = 2

_metrics = Metrics()
_thread = ThreadPoolExecutor(1, "lazaretto-metrics")


class Scrape(monitor.Metrics):  # type: ignore[misc]
    """Takes the place of Flower's handler, and adds to its answer."""

    _reading: "asyncio.Future[None] | None" = None

    def initialize(self, client: Callable[[Celery], Client]) -> None:
        self._client = client

    async def get(self) -> None:
        if not Scrape._reading:
            prometheus_client.REGISTRY.register(_metrics)
        if not Scrape._reading or Scrape._reading.done():
            Scrape._reading = asyncio.wrap_future(_thread.submit(self._refresh))
        # If the servers are slow or away, the last reading is served.
        await asyncio.wait([Scrape._reading], timeout=_WAIT_FOR_FRESH)
        await super().get()

    def _refresh(self) -> None:
        _metrics.refresh(self._client(self.capp).channel)
