"""The checks of `lazaretto doctor`: of the store, of the workers, and of recent jobs' logs.

Each finding says what to do.
"""

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote

import psutil
from redis import ResponseError

from lazaretto.dispatch.channel import Channel
from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import CorruptLog, LazarettoError
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model.records import Record
from lazaretto.model.state import JobState
from lazaretto.model.summary import Derived
from lazaretto.operations.upkeep.stalls import find_stalls
from lazaretto.storage.backends.base import Store
from lazaretto.storage.backends.urls import probe
from lazaretto.storage.cache.workers import Fleet
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import short_hash
from lazaretto.tasks.definition import Definitions, queues_of

if TYPE_CHECKING:
    from lazaretto.storage.backends.s3 import Lifecycle

_NAMED = 10
_SHARED_DISKS = ("nfs", "cifs", "smb", "ceph", "lustre", "gpfs", "glusterfs", "beegfs")
_CURE = (
    "Give the bucket a lifecycle rule with NoncurrentVersionExpiration and "
    "ExpiredObjectDeleteMarker."
)
# Less than this, before a resume's first unit, is start-up and not the job's work.
_NOTICEABLE_SECONDS = 1.0
_CRASHES = ("signal", "exit", "out_of_memory", "timeout", "worker_lost")
_SIGNS = {
    "resumes_from_zero": (
        "No resume started from zero.",
        "Put the work into job.map, job.step or job.loop, under names that are the same on every "
        "run. `lazaretto drill` shows whether that has worked.",
    ),
    "costly_resumes": (
        "No resume cost nearly as much as the work before it.",
        "Move slow code between stages into a step, and read large inputs with lazaretto.sources.",
    ),
    "repeated_crashes": (
        "No unit has crashed again and again.",
        "See `lazaretto quarantine show ID` or `lazaretto log ID`, and replay the unit.",
    ),
    "never_resumed": (
        "Every task that writes checkpoints has resumed from one, or passed a drill.",
        "Check that it can resume: lazaretto drill TASK ARG...",
    ),
}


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
    """Check that the store can be used, refuses a second write, and outlives this machine."""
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


def check_bucket(store: Store) -> Iterator[Finding]:
    """Check the versioning and the lifecycle rules of the store's bucket, if it has one."""
    if not (found := _lifecycle(store)):
        return
    if not found.is_versioned:
        yield fine("versioning", "The bucket is not versioned, so what is deleted is gone.")
    elif found.version_days is None:
        yield warning("versioning", _what_stays(found), _CURE)
    elif not found.removes_markers:
        detail = f"{_what_stays(found)} Its delete markers stay, and slow listings down."
        yield warning("versioning", detail, _CURE)
    else:
        yield fine("versioning", _what_stays(found))
    if found.harmful_rules:
        names = ", ".join(map(repr, found.harmful_rules))
        detail = f"The lifecycle rule {names} deletes or archives records that jobs still need."
        yield problem("lifecycle", detail, "Keep the store out of that rule, and set retention.")
    elif found.rules_are_known:
        yield fine("lifecycle", "No lifecycle rule deletes or archives the store's records.")


def what_deleting_leaves(store: Store) -> str:
    """Say what the bucket keeps of a deleted job, or return "" if it keeps nothing."""
    if not (found := _lifecycle(store)) or not found.is_versioned:
        return ""
    return _what_stays(found) + (f" {_CURE}" if found.version_days is None else "")


def _lifecycle(store: Store) -> "Lifecycle | None":
    if not store.url.startswith("s3:"):
        return None
    from lazaretto.storage.backends.s3 import (
        S3Store,  # boto3 is slow to import
        lifecycle_of,
    )

    return lifecycle_of(store) if isinstance(store, S3Store) else None


def _what_stays(found: "Lifecycle") -> str:
    if found.version_days is not None:
        until = f"for {found.version_days} more {'day' if found.version_days == 1 else 'days'}"
    elif found.rules_are_known:
        until = "permanently"
    else:
        until = "unless a lifecycle rule removes them (these credentials cannot read the rules)"
    locked = " Object Lock keeps them for its own period in any case." if found.is_locked else ""
    return (
        f"The bucket is versioned: a deleted job's data stays readable as old versions, {until}."
        f"{locked}"
    )


def workers_unchecked() -> Finding:
    """Return what takes the place of `check_workers` where there is only the store."""
    advice = "To check them, set a store and name your app: lazaretto -A tasks doctor."
    return warning("redis", "Redis, the workers and the queues were not checked.", advice)


def check_workers(dispatcher: Dispatcher) -> Iterator[Finding]:
    """Check Redis, the workers, the queues and the result backend, and look for stuck jobs."""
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
    tasks = (task for name, task in app.tasks.items() if Definitions(app).get(name))
    needed = {job.queue for job in live}.union(*map(queues_of, tasks))
    served = {queue for _, status in fleet.statuses for queue in status.queues}
    if not (idle := ", ".join(sorted(filter(None, needed - served)))):
        return fine("queues", "Every queue that jobs use has a worker.")
    advice = f"Start one: celery worker -Q {idle.replace(', ', ',')}."
    return problem("queues", f"No worker takes jobs from: {idle}.", advice)


def drill_key(task: str) -> str:
    """Return the key at which it is noted that a drill of `task` has passed."""
    return f"drilled/{short_hash(task)}"


@dataclass
class _Run:
    """One run of a job on a worker, as its log has it."""

    claim: Record
    # Its checkpoints, as far as they were read, and its last record of any kind.
    saved: list[Record] = field(default_factory=list)
    end: Record | None = None
    has_unit_saves: bool = False

    @property
    def parts(self) -> list[ev.Checkpoint]:
        return [part for record in self.saved for part in _parts_in(record)]

    def seconds_of_catching_up(self) -> float | None:
        """Return the time before its first unit, or before its end if it had none."""
        ended = self.end if self.end and isinstance(self.end.event, ev.Ended) else None
        if not (first := self.saved[0] if self.saved else ended):
            return None
        if any(part.copied or part.reused.jobs or part.inputs for part in _parts_in(first)):
            return 0
        return self.seconds_until(first) - sum(p.ms + p.setup_ms for p in _parts_in(first)) / 1000

    def seconds_until(self, record: Record) -> float:
        return (record.at - self.claim.at).total_seconds()


def _parts_in(record: Record) -> list[ev.Checkpoint]:
    return record.event.parts if isinstance(record.event, ev.Checkpoint) else []


def check_logs(catalog: Catalog, channel: Channel, last: int) -> Iterator[Finding]:
    """Look in the logs of the `last` newest jobs for checkpoints that do not do their job."""
    logs = channel.reader().newest_logs(last)
    found: dict[str, dict[str, str]] = defaultdict(dict)
    saving = dict[str, str]()
    resumed = set()
    for log in logs:
        with suppress(CorruptLog):
            runs = _runs(log)
            for sign, detail in _signs(log, runs):
                found[sign].setdefault(log.state.public_id, detail)
            if any(run.saved for run in runs):
                saving[log.state.task] = log.state.public_id
            if (
                any(run.saved for run in runs[:-1])
                and log.state.public_id not in found["resumes_from_zero"]
            ):
                resumed.add(log.state.task)
    for task in sorted(saving.keys() - resumed):
        if catalog.store.get(drill_key(task)) is None:
            found["never_resumed"][saving[task]] = (
                f"{task} writes checkpoints, and nothing has resumed from one"
            )
    for sign, (all_well, advice) in _SIGNS.items():
        if not (jobs := found[sign]):
            yield fine(sign, f"{all_well} Jobs read: {len(logs)}.")
            continue
        shown = [f"{detail} (job {job_id})" for job_id, detail in [*jobs.items()][:3]]
        detail = "; ".join(shown + [f"and {len(jobs) - 3} more"] * (len(jobs) > 3)) + "."
        level = "warning" if sign == "never_resumed" else "problem"
        yield Finding.model_validate(
            {"check": sign, "level": level, "detail": detail, "advice": advice, "jobs": [*jobs]}
        )


def _runs(log: Log) -> list[_Run]:
    runs: list[_Run] = []
    for record in map(log.reader.read, log.reader.skim(1, log.state.seq)):
        if isinstance(record.event, ev.Claimed) and record.event.owner.pid:  # a fork's has none
            runs.append(_Run(record))
        elif (
            runs
            and not runs[-1].end
            and not isinstance(record.event, ev.Intent | ev.Spawned | ev.Commits)
        ):
            if isinstance(record.event, ev.Inner):
                runs[-1].has_unit_saves = True
            elif not isinstance(record.event, ev.Checkpoint):
                runs[-1].end = record
            elif not all(part.is_only_mid_run for part in record.event.parts):
                runs[-1].saved.append(record)
    return runs


def _signs(log: Log, runs: list[_Run]) -> Iterator[tuple[str, str]]:
    task = log.state.task
    worked = 0.0
    finished = dict[str, bool]()
    for before, run in pairwise(runs):
        finished |= {part.stage: part.sealed for part in before.parts}
        worked += before.seconds_until(before.saved[-1]) if before.saved else 0
        # It went on inside a unit, whose time before its checkpoint is no catching up.
        if (
            before.has_unit_saves
            or run.has_unit_saves
            or (idle := run.seconds_of_catching_up()) is None
        ):
            continue
        slow = idle > _NOTICEABLE_SECONDS
        left = {name for name in finished if not finished[name]} - {
            part.stage for part in run.parts
        }
        if not finished and (slow or not run.saved) and _was_cut_short(before):
            yield "resumes_from_zero", f"{task} had saved nothing, and did it all again"
        elif (
            left and run is runs[-1] and log.state.name == "succeeded" and not log.state.last_raised
        ):
            yield "resumes_from_zero", f'{task} never came back to its stage "{min(left)}"'
        if slow and idle > worked / 2:
            yield "costly_resumes", f"{task} took {idle:.1f} s to go on from {worked:.1f} s of work"
    endings = (run.end.event for run in runs if run.end)
    crashes = [
        each.place for each in endings if isinstance(each, ev.Failure) and each.cause in _CRASHES
    ]
    times = Counter(place.id for place in crashes)
    for place in (Masker().text(str(place)) for place in crashes if times[place.id] > 1):
        yield "repeated_crashes", f"{task} crashed more than once at {place}"


def _was_cut_short(run: _Run) -> bool:
    event = run.end.event if run.end else None
    if isinstance(event, ev.Failure):
        return event.verdict != "raise"
    return isinstance(event, ev.Requeued) and (event.died or event.lost)
