"""What Celery's result backend is told of a job that has not ended."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import redis
from celery import Celery, states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import BackendError, TaskRevokedError

from lazaretto import django_db
from lazaretto.celery_internals.broker import met_closed_channel, says_too_large
from lazaretto.celery_internals.results import chord_lifetime, encoded_state
from lazaretto.dispatch.producer import SMALL, size_of
from lazaretto.errors import CorruptLog, Unavailable
from lazaretto.evidence.masking import Masker
from lazaretto.model.parts import Ending
from lazaretto.model.summary import Progress, Summary
from lazaretto.storage.backends.base import Store
from lazaretto.storage.cache.client import transaction
from lazaretto.storage.log.writer import Log
from lazaretto.values.arguments import from_data

PROGRESS = "PROGRESS"
QUARANTINED = "QUARANTINED"
PAUSED = "PAUSED"
_CHORD_KEYS = ("", ".j", ".t", ".s", ".d")


# Drivers that we do not import: DB-API and Django, kombu, MongoDB, and botocore's and redis's.
_OUTAGES = {"OperationalError", "InterfaceError", "ConnectionFailure", "ConnectionError"}


class Outage(Unavailable):
    """Of the broker or the result backend, and not of the store."""


class TooLarge(Outage):
    """The broker has refused a message for its size. Only some callers can park the job for it."""


def reason_of(error: BaseException) -> str:
    """Return an error's text without the command or statement, which a driver quotes with data."""
    text = str(error).rpartition(" of pipeline caused error: ")[2].partition("[SQL:")[0]
    return " ".join(text[:1000].split())[:160]


@contextmanager
def outages(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if says_too_large(error) and not isinstance(error, TooLarge):
            raise TooLarge(reason_of(error)) from error
        # Celery's result consumer raises RuntimeError when it gives up reconnecting.
        cause = error.__cause__ if type(error) is RuntimeError else error
        is_named = any(kind.__name__ in _OUTAGES for kind in type(cause).__mro__)
        is_known = isinstance(cause, BackendError | redis.RedisError | OSError)
        if not (is_named or is_known or met_closed_channel(error)):
            raise
        django_db.drop_dead_connections()
        reason = reason_of(cause or error)
        raise Outage(f"The {what} is unreachable ({reason}). Check its URL.") from error


class Results:
    """Writes `PROGRESS`, `QUARANTINED` and the like, and keeps them from expiring."""

    def __init__(self, app: Celery, store: Store) -> None:
        self._app = app
        self._store = store
        self._call_of = lru_cache(100)(self._read_call)

    def show(self, job: Summary, ending: Ending | None = None, worker: str | None = None) -> None:
        """Make `AsyncResult.state` agree with the log."""
        meta = job.progress.model_dump() | {"state": job.state}
        if job.is_shard:
            return
        write = partial(self._set, job.task_id or job.id, job.task, worker)
        if job.state == "cancelled" and ending:
            write(states.REVOKED, TaskRevokedError(ending.why))
        elif job.state == "quarantined":
            parked = job.entries[0].model_dump(mode="json")
            parked["key"] = parked["key"] and Masker().text(parked["key"])
            write(QUARANTINED, meta | parked)
        elif job.state == "paused":
            write(PAUSED, meta)
        elif not ending and job.seq > 1:
            write(PROGRESS if job.claimed else states.PENDING, meta, is_first=job.seq == 2)

    def show_progress(self, job_id: str, task: str, worker: str, now: Progress) -> None:
        """Store a watcher's news, which may be stale, and so replaces only earlier progress."""
        meta = now.model_dump() | {"state": "running"}
        self._set(job_id, task, worker, PROGRESS, meta, keep={QUARANTINED, PAUSED})

    def _set(
        self,
        job_id: str,
        name: str,
        worker: str | None,
        status: str,
        result: Any,
        keep: Iterable[str] = (),
        is_first: bool = False,
    ) -> None:
        if not (backend := self.backend_of(name)):
            return
        kept = {*states.READY_STATES, *keep}
        request = self.extended(job_id, worker)
        try:
            if not (is_first and _store_if_absent(backend, job_id, status, result, request)):
                _store(backend, job_id, status, result, request, kept)
        except Outage:
            if not request or size_of([request.args, request.kwargs]) <= SMALL:
                raise
            # The arguments may be what does not fit, and no job is to wait for ever to show them.
            request.update(args=None, kwargs=None)
            _store(backend, job_id, status, result, request, kept)

    def backend_of(self, name: str) -> Any:
        """Return the backend that has this task's states, or None if nobody could read them."""
        task = self._app.tasks.get(name)
        backend = _backend_of(task or self._app)
        is_read = _can_be_read(backend) and not (task or self._app.Task).ignore_result
        return backend if is_read else None

    def extended(self, job_id: str, worker: str | None) -> Context | None:
        """Return the request to store with a state, if `result_extended` is set."""
        if not self._app.conf.result_extended:
            return None
        return Context(self._call_of(job_id), hostname=worker)

    def _read_call(self, job_id: str) -> dict[str, Any]:
        """Return what `result_extended` takes from a task's request."""
        with suppress(CorruptLog):
            created = Log(self._store, job_id, by="").created()
            call = created.call
            args, kwargs, options = from_data([call.args, call.kwargs, call.options])
            shown = {name: options.get(name) for name in ("argsrepr", "kwargsrepr")}
            message = self._app.amqp.as_task_v2(job_id, created.task, (*args,), kwargs, **shown)
            return {
                **options.get("headers", {}),
                **{name: message.headers[name] for name in ("id", "task", *shown)},
                "args": args,
                "kwargs": kwargs,
                "delivery_info": {"routing_key": options.get("routing_key") or created.queue},
            }
        return {}

    def probe(self) -> bool:
        """Say whether there is a backend to read. Raises `Unavailable` if it cannot be read."""
        if is_there := _can_be_read(_backend_of(self._app)):
            with outages("result backend"):
                self._app.backend.get_state(str(uuid.uuid4()))
        return is_there

    def lifetime(self) -> float | None:
        """Return how long the backend keeps a result or a chord's count, if we can extend that."""
        backend = _backend_of(self._app)
        if not isinstance(backend, RedisBackend):
            return None
        return min(filter(None, (backend.expires, chord_lifetime(backend))), default=None)

    def keep_alive(self, jobs: Iterable[Summary]) -> None:
        """Stop these jobs' states, and the chords and groups that wait for them, from expiring."""
        backend = self._app.backend
        groups = set()
        with outages("result backend"), backend.client.pipeline(transaction=False) as batch:
            keys = []
            for job in jobs:
                if any(entry.dead_letter for entry in job.entries):
                    continue
                keys.append(backend.get_key_for_task(job.task_id or job.id))
                groups.update(job.groups)
            for group in groups:
                keys += [backend.get_key_for_group(group, suffix) for suffix in _CHORD_KEYS]
                # A chord over nested groups is joined from its members' own results.
                members = _members(self._app.GroupResult.restore(group, app=self._app))
                keys += map(backend.get_key_for_task, members)
            for key in keys:
                batch.expire(key, int(max(backend.expires or 0, chord_lifetime(backend) or 0)))
            batch.execute()


def _members(result: Any) -> Iterator[str]:
    for member in getattr(result, "results", ()):
        yield member.id
        yield from _members(member)


def _backend_of(holder: Any) -> Any:
    """Return the result backend, which may connect as it is made, once for each thread."""
    with outages("result backend"):
        return holder.backend


def _can_be_read(backend: Any) -> bool:
    # The rpc backend can only be read by the process that sent the task.
    return not isinstance(backend, DisabledBackend | RPCBackend)


def _stays(old: Mapping[str, Any], kept: set[str]) -> bool:
    # A worker whose app has no Lazaretto yet stores that for a job, which is then sent again.
    is_mistaken = old["status"] == states.FAILURE and "NotRegistered" in repr(old["result"])[:40]
    return old["status"] in kept and not is_mistaken


def _store(
    backend: Any, job_id: str, status: str, result: Any, request: Context | None, kept: set[str]
) -> None:
    with outages("result backend"):
        django_db.drop_dead_connections()
        if isinstance(backend, RedisBackend):
            _set_in_redis(backend, job_id, status, result, request, kept)
        elif not _stays(backend.get_task_meta(job_id), kept):
            backend.store_result(job_id, result, status, request=request)


def _store_if_absent(
    backend: Any, job_id: str, status: str, result: Any, request: Context | None
) -> bool:
    """Store a job's first state in one round trip, and return whether that could be done."""
    if not isinstance(backend, RedisBackend):
        return False
    key = backend.get_key_for_task(job_id)
    value = encoded_state(backend, job_id, status, result, request)
    with outages("result backend"), backend.client.pipeline() as batch:
        batch.set(key, value, ex=backend.expires or None, nx=True).publish(key, value)
        return bool(batch.execute()[0])


def _set_in_redis(
    backend: Any, job_id: str, status: str, result: Any, request: Context | None, kept: set[str]
) -> None:
    """Store a state atomically. `store_result` could overwrite an ending that came meanwhile."""
    key = backend.get_key_for_task(job_id)
    value = encoded_state(backend, job_id, status, result, request)

    def change(batch: Any) -> None:
        if (old := batch.get(key)) and _stays(backend.decode(old), kept):
            return
        batch.multi()
        batch.set(key, value, ex=backend.expires or None).publish(key, value)

    transaction(backend.client, change, key)
