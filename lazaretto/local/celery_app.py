"""What the local worker and Flower are given as `-A`: the user's app, pointed at the stack."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from celery import Celery

from lazaretto.app import Lazaretto
from lazaretto.local import targets
from lazaretto.local.drill_worker import Trace, observer
from lazaretto.local.home import LEASE_SECONDS
from lazaretto.local.stack import VARIABLE
from lazaretto.signals import job_quarantined
from lazaretto.storage.backends.base import PAGE, Store
from lazaretto.storage.backends.prefixed import PrefixedStore
from lazaretto.storage.backends.urls import open_store
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.naming import job_key
from lazaretto.worker.pool.execution import Execution
from lazaretto.worker.wiring import connect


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


def _local_app(given: dict[str, Any]) -> Celery:
    lz = targets.load(given["target"]) if given["target"] else Lazaretto(Celery("local"))
    app = lz.app
    redis = given["redis"]
    app.conf.task_always_eager = False
    ours = {"lease_seconds": LEASE_SECONDS, "webhook_url": None, "retention": None}
    if redis:
        # Whatever the app itself says: with its real store and our Redis, this worker would take
        # every real worker for dead.
        for name in ("broker_url", "broker_read_url", "broker_write_url", "result_backend"):
            app.conf[name] = redis
        app.conf.update(broker_use_ssl=None, redis_backend_use_ssl=None)
        ours |= {"store": given["store"], "redis_url": redis}
    settings = lz._settings.model_copy(update=ours)
    store: Any = open_store(settings.store_url())
    if drill := given["drill"]:
        queue = app.amqp.queues.add(drill).name
        lz._wiring = connect(app, settings, PrefixedStore(store, f"drills/{drill}"), queue)
        Execution.recorder_class = observer(Trace(Path(given["home"])))
        job_quarantined.receivers.clear()  # nobody is to be paged for a drill
        return app
    lz._wiring = connect(app, settings, _OneJob(store, given["only"]) if given["only"] else store)

    queues = {app.conf.task_default_queue, *given["queues"]}
    for task in app.tasks.values():
        options = {"queue": task.queue} if getattr(task, "queue", None) else {}
        queues.add(app.amqp.router.route(options, task.name)["queue"].name)
        queues.add(task._definition.options.escalate_to if hasattr(task, "_definition") else None)
    app.amqp.queues.select([name for name in {*queues, *app.amqp.queues} if name])
    return app


app = _local_app(json.loads(os.environ[VARIABLE]))
