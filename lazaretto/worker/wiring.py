"""One app's connections, made from its settings."""

import logging
import time
from dataclasses import dataclass
from functools import partial

from celery import Celery

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import ConfigError, Unavailable
from lazaretto.settings import Settings
from lazaretto.storage.backends.base import Patience, Store
from lazaretto.storage.backends.urls import probe
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.connecting import RedisAddress, address_of_broker, address_of_url
from lazaretto.storage.catalog import Catalog

_START_UP_PATIENCE = 3

logger = logging.getLogger("lazaretto")


@dataclass(frozen=True)
class Wiring:
    """What an app's `Lazaretto` gives to the entry point of each of a worker's processes."""

    settings: Settings
    dispatcher: Dispatcher


def connect(app: Celery, settings: Settings, store: Store, only_queue: str | None = None) -> Wiring:
    """Makes no request yet. See `Dispatcher` for `only_queue`."""
    cache = Cache(partial(_redis_address, app, settings), store)
    dispatcher = Dispatcher(app, Catalog(store), cache, settings.lease_seconds, only_queue)
    return Wiring(settings, dispatcher)


def check_servers(dispatcher: Dispatcher) -> None:
    """Wait for servers that are starting too, but not for long unless Celery was told to."""
    forever = dispatcher.app.conf.broker_connection_retry_on_startup
    deadline = time.monotonic() + _START_UP_PATIENCE
    Patience.as_a_worker()
    while True:
        try:
            probe(dispatcher.catalog.store)
            dispatcher.cache.now()
        except Unavailable as error:
            if isinstance(error, ConfigError) or (time.monotonic() > deadline and not forever):
                raise
            if forever:
                logger.warning("Lazaretto waits to start. %s", error)
            time.sleep(2 if forever else 0.5)
        else:
            return


def _redis_address(app: Celery, settings: Settings) -> RedisAddress:
    if settings.redis_url and settings.redis_url != app.conf.broker_write_url:
        return address_of_url(settings.redis_url, app.conf.broker_transport_options)
    return address_of_broker(app.connection_for_write())
