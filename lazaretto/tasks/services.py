"""The store and Redis of one app, each opened when it is first needed."""

import ssl
from functools import cached_property
from typing import Any

from celery import Celery

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import ConfigError
from lazaretto.settings import Settings
from lazaretto.storage.backends.base import Store
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.backends.urls import open_store
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.leases import Leases
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.inbox import Inbox
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definition


class Services:
    """Without an `app` there is only the store, and supervisors do the rest from its inbox."""

    def __init__(self, settings: Settings, app: Celery | None, store: Store | None = None) -> None:
        self.settings, self.app = settings, app
        # Where jobs' functions are looked up: a command may have those, yet no broker.
        self.code = app
        self.store = store or open_store(settings.store_url())
        self.catalog, self.inbox = Catalog(self.store), Inbox(self.store)

    @classmethod
    def in_memory(cls, code: Celery) -> "Services":
        services = cls(Settings.model_construct(), None, MemoryStore())
        services.code = code
        return services

    def log(self, job_id: str, by: str) -> Log:
        log = Log(self.store, job_id, by).load()
        log.version = self.version_of(log.state.task)
        return log

    def version_of(self, task: str) -> str | None:
        return definition.version if (definition := self.definition(task)) else None

    def definition(self, task: str) -> Definition | None:
        return getattr(self.code.tasks.get(task), "_definition", None) if self.code else None

    @cached_property
    def cache(self) -> Cache:
        assert self.app
        if self.settings.redis_url:
            return Cache(self.settings.redis_url, self.store.url)
        broker = self.app.conf.broker_write_url
        if not isinstance(broker, str) or not broker.startswith("redis") or ";" in broker:
            raise ConfigError(
                "Leases need Redis, and the broker is not one Redis server. Set "
                "LAZARETTO_REDIS_URL=redis://host:6379/0, or pass redis_url= to Lazaretto()."
            )
        options: dict[str, Any] = {}
        if isinstance(use_ssl := self.app.conf.broker_use_ssl, dict):
            broker = broker.replace("redis://", "rediss://", 1)
            options = {"ssl_cert_reqs": ssl.CERT_REQUIRED} | use_ssl
        return Cache(broker, self.store.url, **options)

    @cached_property
    def leases(self) -> Leases:
        return Leases(self.cache)

    @cached_property
    def dispatcher(self) -> Dispatcher:
        return Dispatcher(self.app, self.catalog, self.cache, self.settings.lease_seconds)
