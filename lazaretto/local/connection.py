"""Pointing an app at a running local stack, for the stack's worker and for other commands."""

import os
import sys
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from typing import Any

from celery import Celery

from lazaretto.app import Lazaretto
from lazaretto.dispatch.channel import Channel, RedisChannel
from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.reader import JobReader
from lazaretto.local import targets
from lazaretto.local.home import LEASE_SECONDS, RunningStack
from lazaretto.model.events import Created
from lazaretto.operations.client import Client
from lazaretto.storage.backends.base import PAGE, Store
from lazaretto.storage.backends.urls import open_store
from lazaretto.storage.backends.wrappers import PrefixedStore
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import job_key
from lazaretto.tasks.definition import Definitions
from lazaretto.worker.wiring import connect


def app_on(stack: RunningStack) -> Lazaretto:
    """Import the app that a stack runs, and have it use the stack's Redis and store."""
    lz = targets.load(stack.target) if stack.target else Lazaretto(Celery("local"))
    app = lz.app
    app.conf.task_always_eager = False
    ours: dict[str, Any] = {"lease_seconds": LEASE_SECONDS, "webhook_url": None, "retention": None}
    if stack.redis:
        # Whatever the app itself says: with its real store and our Redis, this worker would take
        # every real worker for dead.
        for name in ("broker_url", "broker_read_url", "broker_write_url", "result_backend"):
            app.conf[name] = stack.redis
        app.conf.update(broker_use_ssl=None, redis_backend_use_ssl=None)
        ours |= {"store": stack.store, "redis_url": stack.redis}
    settings = lz._settings.model_copy(update=ours)
    store: Any = open_store(settings.store_url())
    queue = None
    if stack.drill:
        store = PrefixedStore(store, f"drills/{stack.drill}")
        queue = app.amqp.queues.add(stack.drill).name
    elif stack.only:
        store = _OneJob(store, stack.only)
    lz._wiring = connect(app, settings, store, queue)
    return lz


def client_of(stack: RunningStack) -> Client:
    """Return the client of a stack's app, which is what `-A` gives in production."""
    os.environ.update(stack.celery_variables)
    # Whatever the app prints as it is imported is no part of the command's answer.
    with chdir(stack.folder), redirect_stdout(sys.stderr):
        lz = app_on(stack)
    if not stack.only:
        return lz._client
    catalog = Catalog(open_store(stack.store))
    channel = _OneJobChannel(lz._wiring.dispatcher, catalog, stack.only)
    return Client(catalog, channel, Definitions(lz.app))


class _OneJob:
    """Hides other jobs from the supervisor, or `run` would resume all that was ever stopped."""

    def __init__(self, store: Store, job_id: str) -> None:
        self._store = store
        self._job_id = job_id

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        if folder not in ("live", "parked", "inbox"):
            return self._store.names(folder, after=after, limit=limit)
        found = self._store.names(folder, after=after, limit=10**6)
        family = {*self._family([self._job_id])}
        return [name for name in found if name.partition(".")[0] in family][:limit]

    def _family(self, job_ids: list[str]) -> Iterator[str]:
        yield from map(job_key, job_ids)
        for log in Catalog(self._store).views(job_ids):
            yield from self._family(log.state.open_children)


class _OneJobChannel(RedisChannel):
    """Keeps other jobs out of the Redis of a `run`, whose worker would otherwise take them on."""

    def __init__(self, dispatcher: Dispatcher, catalog: Catalog, job_id: str) -> None:
        super().__init__(dispatcher)
        self._catalog = catalog
        self._by_store = Channel(catalog)
        self._job_id = job_id

    def _is_ours(self, job_id: str) -> bool:
        if job_id == self._job_id:
            return True
        parents = (log.state.parent for log in self._catalog.views([job_id]))
        return any(parent and self._is_ours(parent.id) for parent in parents)

    def enqueue(self, created: Created, by: str, version: str | None) -> None:
        self._by_store.enqueue(created, by, version)

    def sync(self, log: Log, *, paced: bool = False) -> bool:
        if self._is_ours(log.state.id):
            return super().sync(log, paced=paced)
        return self._by_store.sync(log)

    def hurry(self, job_id: str) -> None:
        if self._is_ours(job_id):
            super().hurry(job_id)

    def reader(self, catalog: Catalog | None = None) -> JobReader:
        return JobReader(catalog or self._catalog, self.cache(), has_all_jobs=False)
