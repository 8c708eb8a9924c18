"""What Celery's result backend is told of a job that has not ended."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import redis
from celery import Celery, states
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from celery.exceptions import BackendError, TaskRevokedError
from kombu.exceptions import OperationalError

from lazaretto.errors import Unavailable
from lazaretto.evidence.masking import Masker
from lazaretto.model.parts import Ending
from lazaretto.model.summary import Progress, Summary

PROGRESS = "PROGRESS"
QUARANTINED = "QUARANTINED"
PAUSED = "PAUSED"
_CHORD_KEYS = ("", ".j", ".t", ".s", ".d")


@contextmanager
def outages(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Celery's result consumer raises RuntimeError when it gives up reconnecting.
        cause = error.__cause__ if type(error) is RuntimeError else error
        if not isinstance(cause, OperationalError | BackendError | redis.RedisError | OSError):
            raise
        reason = " ".join(str(cause).split())[:160]
        raise Unavailable(f"The {what} is unreachable ({reason}). Check its URL.") from error


class Results:
    """Writes `PROGRESS`, `QUARANTINED` and the like, and keeps them from expiring."""

    def __init__(self, app: Celery) -> None:
        self._app = app

    def show(self, job: Summary, ending: Ending | None = None) -> None:
        """Make `AsyncResult.state` agree with the log."""
        meta = job.progress.model_dump() | {"state": job.state}
        if job.is_shard:
            return
        if job.state == "cancelled" and ending:
            self._set(job.id, job.task, states.REVOKED, TaskRevokedError(ending.why))
        elif job.state == "quarantined":
            parked = job.entries[0].model_dump(mode="json")
            parked["key"] = parked["key"] and Masker().text(parked["key"])
            self._set(job.id, job.task, QUARANTINED, meta | parked)
        elif job.state == "paused":
            self._set(job.id, job.task, PAUSED, meta)
        elif not ending and job.seq > 1:
            self._set(job.id, job.task, PROGRESS if job.claimed else states.PENDING, meta)

    def show_progress(self, job_id: str, task: str, now: Progress) -> None:
        """For a watcher, whose news may be stale: it replaces nothing but earlier progress."""
        meta = now.model_dump() | {"state": "running"}
        self._set(job_id, task, PROGRESS, meta, keep={QUARANTINED, PAUSED})

    def _set(
        self, job_id: str, name: str, status: str, result: Any, keep: Iterable[str] = ()
    ) -> None:
        task = self._app.tasks.get(name)
        backend = (task or self._app).backend
        if isinstance(backend, DisabledBackend) or (task or self._app.Task).ignore_result:
            return
        kept = {*states.READY_STATES, *keep}
        with outages("result backend"):
            if isinstance(backend, RedisBackend):
                _set_in_redis(backend, job_id, status, result, kept)
            # The rpc backend can only be read by the process that sent the task.
            elif backend.as_uri() != "rpc://" and backend.get_state(job_id) not in kept:
                backend.store_result(job_id, result, status)

    def lifetime(self) -> float | None:
        """How long the backend keeps a result or a chord's count, if we can extend that."""
        backend = self._app.backend
        if not isinstance(backend, RedisBackend):
            return None
        return min(filter(None, (backend.expires, backend.chord_expires)), default=None)

    def keep_alive(self, jobs: Iterable[Summary]) -> None:
        """Stop these jobs' states, and the chords and groups that wait for them, from expiring."""
        backend = self._app.backend
        groups = set()
        with outages("result backend"), backend.client.pipeline(transaction=False) as batch:
            keys = []
            for job in jobs:
                keys.append(backend.get_key_for_task(job.id))
                groups.update(job.groups)
            for group in groups:
                keys += [backend.get_key_for_group(group, suffix) for suffix in _CHORD_KEYS]
                # A chord over nested groups is joined from its members' own results.
                members = _members(self._app.GroupResult.restore(group, app=self._app))
                keys += map(backend.get_key_for_task, members)
            for key in keys:
                batch.expire(key, int(max(backend.expires or 0, backend.chord_expires or 0)))
            batch.execute()


def _members(result: Any) -> Iterator[str]:
    for member in getattr(result, "results", ()):
        yield member.id
        yield from _members(member)


def _set_in_redis(backend: Any, job_id: str, status: str, result: Any, kept: set[str]) -> None:
    """`store_result` reads and then writes, and between the two the job may end elsewhere."""
    key = backend.get_key_for_task(job_id)
    meta = backend._get_result_meta(backend.encode_result(result, status), status, None, None)
    value = backend.encode(meta | {"task_id": job_id})

    def change(batch: Any) -> None:
        if (old := batch.get(key)) and backend.decode(old)["status"] in kept:
            return
        batch.multi()
        batch.set(key, value, ex=backend.expires or None).publish(key, value)

    backend.client.transaction(change, key)
