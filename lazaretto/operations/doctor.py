"""Checks of a deployment. Each finding says what to do."""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

import psutil
from redis import ResponseError

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import LazarettoError
from lazaretto.model.state import JobState
from lazaretto.model.summary import Derived
from lazaretto.operations.stalls import find_stalls
from lazaretto.storage.backends.base import Store
from lazaretto.storage.backends.urls import probe
from lazaretto.storage.cache.fleet import Fleet
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions

_NAMED = 10
_SHARED_DISKS = ("nfs", "cifs", "smb", "ceph", "lustre", "gpfs", "glusterfs", "beegfs")


class Finding(Derived):
    """The result of one check, as `lazaretto doctor --json` prints it.

    Attributes:
        check: the check's name, such as `"store"`.
        level: `"ok"`, `"warning"` or `"problem"`.
        detail: what was found.
        advice: what to do about it.
        jobs: the ids of the jobs that it concerns.
    """

    check: str
    level: Literal["ok", "warning", "problem"]
    detail: str
    advice: str = ""
    jobs: list[str] = []


def fine(check: str, detail: str) -> Finding:
    return Finding(check=check, level="ok", detail=detail)


def problem(check: str, detail: str, advice: str) -> Finding:
    return Finding(check=check, level="problem", detail=detail, advice=advice)


def warning(check: str, detail: str, advice: str) -> Finding:
    return Finding(check=check, level="warning", detail=detail, advice=advice)


def check_store(store: Store) -> Iterator[Finding]:
    key = f"probes/{uuid.uuid4().hex}"
    try:
        store.create(key, b"")
        store.get(key)
        store.names("probes", limit=1)
        store.delete(key)
    except LazarettoError as error:
        yield problem("store", str(error), "Fix that first: no worker can start without the store.")
        return
    yield fine("store", f"{store.url} can be written, read, listed and deleted from.")
    try:
        probe(store)
        yield fine("conditional_writes", "A second write of a key is refused.")
    except LazarettoError as error:
        yield problem(
            "conditional_writes", str(error), "Use a store that supports conditional writes."
        )
    if store.url.startswith("file:") and not _is_shared(Path(unquote(store.url[len("file://") :]))):
        yield problem(
            "store_on_own_disk",
            "The store is on this machine's own disk, and is lost with the machine.",
            "Outside development, set LAZARETTO_STORE to s3://bucket/prefix or postgresql://....",
        )
    else:
        yield fine("store_on_own_disk", "The store is not a folder on this machine's own disk.")


def _is_shared(folder: Path) -> bool:
    holding = [
        disk for disk in psutil.disk_partitions(all=True) if folder.is_relative_to(disk.mountpoint)
    ]
    disk = max(holding, key=lambda each: len(each.mountpoint), default=None)
    return disk is not None and disk.fstype.removeprefix("fuse.").startswith(_SHARED_DISKS)


def workers_unchecked() -> Finding:
    """What takes the place of `check_workers` where there is only the store."""
    advice = "To check them, set a store and name your app: lazaretto -A tasks doctor."
    return warning("redis", "Redis, the workers and the queues were not checked.", advice)


def check_workers(dispatcher: Dispatcher) -> Iterator[Finding]:
    try:
        yield _eviction(dispatcher)
        fleet = dispatcher.statuses.fleet()
        yield from _supervisors(fleet)
        yield _result_backend(dispatcher)
        live = [*dispatcher.catalog.views(dispatcher.catalog.ids("live"))]
        yield _consumers(dispatcher, fleet, [log.state for log in live])
        yield _stuck(dispatcher, live)
    except LazarettoError as error:
        yield problem("redis", str(error), "Jobs wait until it is back. Then run this again.")


def _eviction(dispatcher: Dispatcher) -> Finding:
    advice = "Set maxmemory-policy to noeviction."
    with dispatcher.cache.redis() as client:
        try:
            memory = client.info("memory")
        except ResponseError:
            memory = {}
    if (policy := memory.get("maxmemory_policy")) == "noeviction":
        return fine("redis_eviction", "Redis is reachable, and evicts nothing.")
    if policy is None:
        return warning("redis_eviction", "Redis does not report its eviction policy.", advice)
    detail = f"Redis's eviction policy is {policy}: it may drop leases, and live workers look dead."
    return problem("redis_eviction", detail, advice)


def _supervisors(fleet: Fleet) -> Iterator[Finding]:
    if not (living := [lease for lease, _ in fleet.members]):
        advice = "Start a `celery worker` of this app with this store, or `lazaretto supervise`."
        yield problem("supervisor", "No supervisor is alive, so no job would be resumed.", advice)
        return
    if troubled := [f"{name}: {each.trouble}" for name, each in fleet.statuses if each.trouble]:
        detail = f"A supervisor keeps failing, so jobs may not be resumed. {troubled[0]}"
        yield problem("supervisor", detail, "See that worker's log.")
    else:
        yield fine("supervisor", f"Supervisors alive: {len(living)}.")
    yield _cut_off(fleet)
    if others := [
        f"{each.worker} ({each.pool})" for each in living if each.pool not in (None, "prefork")
    ]:
        detail = f"A crash ends the worker, and memory is not limited, on {', '.join(others[:10])}."
        yield warning("pool", detail, "Where units may crash or hang, use --pool=prefork.")
    else:
        yield fine("pool", "No worker has a pool other than prefork.")


def _cut_off(fleet: Fleet) -> Finding:
    if not (leases := fleet.cut_off()):
        return fine("cut_off_workers", "Every worker reaches both Redis and the store.")
    detail = " ".join(f"{each.worker} cannot reach {each.cut_off_from}." for each in leases[:10])
    advice = "Check its network and credentials. Jobs that need that server move to other workers."
    jobs = [job_id for each in leases for job_id in each.held]
    return problem("cut_off_workers", detail, advice).model_copy(update={"jobs": jobs})


def _result_backend(dispatcher: Dispatcher) -> Finding:
    try:
        is_there = dispatcher.results.probe()
    except LazarettoError as error:
        return problem("result_backend", str(error), "Jobs wait until it is back.")
    return fine(
        "result_backend",
        "The result backend can be read." if is_there else "No result backend keeps jobs' states.",
    )


def _stuck(dispatcher: Dispatcher, live: list[Log]) -> Finding:
    if not (stalls := find_stalls(dispatcher, live)):
        return fine("stuck_jobs", "Every unfinished job advances, or has a reason to wait.")
    definitions = Definitions(dispatcher.app)
    more = [f"There are {len(stalls) - _NAMED} more."] * (len(stalls) > _NAMED)
    detail = " ".join([*(each.sentence(definitions) for each in stalls[:_NAMED]), *more])
    found = (problem if stalls[0].is_certain else warning)(
        "stuck_jobs",
        detail,
        "See `lazaretto show ID`, and its worker's log. Kill a worker whose unit hangs, and the "
        "job goes on elsewhere. Start a worker for a task or a queue that has none.",
    )
    return found.model_copy(update={"jobs": [each.log.state.id for each in stalls]})


def _consumers(dispatcher: Dispatcher, fleet: Fleet, live: list[JobState]) -> Finding:
    app = dispatcher.app
    needed = {job.queue for job in live}
    for name, task in app.tasks.items():
        if definition := Definitions(app).get(name):
            options = {"queue": task.queue} if getattr(task, "queue", None) else {}
            needed |= {
                app.amqp.router.route(options, name)["queue"].name,
                definition.options.escalate_to,
            }
    served = {queue for _, status in fleet.statuses for queue in status.queues}
    if not (idle := ", ".join(sorted(filter(None, needed - served)))):
        return fine("queues", "Every queue that jobs use has a worker.")
    advice = f"Start one: celery worker -Q {idle.replace(', ', ',')}."
    return problem("queues", f"No worker takes jobs from: {idle}.", advice)
