"""Keeps in Redis which workers are alive, what each has in hand, and what each can do.

It also tells a running job's worker, sooner than the store would, that the job is to stop.
"""

from dataclasses import dataclass
from typing import Literal, get_args

from lazaretto.model.summary import Derived
from lazaretto.storage.cache.client import Cache, Key

# The lock of the supervisor that reads all leases.
CENSUS = "leases"
# The key with the number of leases that it last found.
FLEET_SIZE = "fleet-size"
REDIS = "Redis"
STORE = "the store"

_FORGET = """
if redis.call('EXISTS', KEYS[2]) == 0 then redis.call('HDEL', KEYS[1], ARGV[1]) end
"""


class Lease(Derived):
    """One boot of one worker. `held` lists the jobs that it runs or has prefetched."""

    id: str
    worker: str
    held: list[str] = []
    stopping: bool = False
    # None for a supervisor that runs alone.
    pool: str | None = None
    # `REDIS` or `STORE`, and the runs that do nothing but wait meanwhile, by their jobs' ids.
    cut_off_from: str = ""
    waiting: dict[str, str] = {}
    # The signs of life in the store for which a supervisor has renewed it.
    signs: list[str] = []


class Leases:
    """Keeps the workers' leases.

    Each monitor renews its own, and one supervisor at a time reads them all.
    """

    # A lease's content outlives its sign of life: it is needed after the worker's death.
    _contents = Key("leases")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def renew(self, lease: Lease, seconds: float, *, is_news: bool = True) -> None:
        """Write a lease, or give it up if `seconds` is 0.

        With `is_news`, a supervisor looks at once.
        """
        sign = self._cache.key("alive", lease.id)
        with self._cache.redis() as client, client.pipeline(transaction=False) as batch:
            if seconds:
                batch.set(sign, 1, px=int(seconds * 1000))
            else:
                batch.delete(sign)
            batch.hset(self._contents, lease.id, lease.model_dump_json())
            if is_news:
                batch.delete(self._cache.lock_key(CENSUS))
            batch.execute()

    def extend(self, lease_id: str, seconds: float) -> bool:
        """Renew an unchanged lease cheaply. Returns False if Redis no longer has it."""
        with self._cache.redis() as client:
            return bool(client.pexpire(self._cache.key("alive", lease_id), int(seconds * 1000)))

    def alive(self, lease_id: str) -> bool:
        with self._cache.redis() as client:
            return bool(client.exists(self._cache.key("alive", lease_id)))

    def find(self, lease_id: str) -> Lease | None:
        with self._cache.redis() as client:
            found = client.hget(self._contents, lease_id)
        return Lease.model_validate_json(found) if found else None

    def all(self) -> list[Lease]:
        with self._cache.redis() as client:
            return [Lease.model_validate_json(each) for each in client.hvals(self._contents)]

    def note_fleet_size(self, size: int, seconds: float) -> None:
        with self._cache.redis() as client:
            client.set(self._cache.key(FLEET_SIZE), size, px=int(seconds * 1000))

    def living(self) -> list[Lease]:
        leases = self.all()
        signs = self._cache.values(self._cache.key("alive", lease.id) for lease in leases)
        return [lease for lease, sign in zip(leases, signs, strict=True) if sign]

    def held_jobs(self) -> set[str]:
        """Return the jobs that are in the hands of living workers which are not cut off."""
        return {job for lease in self.living() if not lease.cut_off_from for job in lease.held}

    def seconds_left(self, leases: list[Lease]) -> list[float]:
        """Return the seconds that each lease has left, which is 0 for one that has run out."""
        with self._cache.redis() as client, client.pipeline(transaction=False) as batch:
            for lease in leases:
                batch.pttl(self._cache.key("alive", lease.id))
            return [max(0, left) / 1000 for left in batch.execute()]

    def forget(self, lease_id: str) -> None:
        """Delete a lease, unless it has just been renewed."""
        with self._cache.redis() as client:
            client.eval(_FORGET, 2, self._contents, self._cache.key("alive", lease_id), lease_id)

    def seconds_seen_waiting(self, run: str, kept: float) -> float:
        """Return the seconds since a supervisor first asked about this run.

        That is remembered for `kept` seconds.
        """
        key = self._cache.key("seen-waiting", run)
        with self._cache.redis() as client:
            client.set(key, 1, nx=True, px=int(kept * 1000))
            return kept - float(client.pttl(key)) / 1000


# Well over the time after which a monitor writes it again.
_KEPT_SECONDS = 120


class WorkerStatus(Derived):
    """What a living worker can do, and what troubles it.

    It is kept beside a lease and not in it, because supervisors read all leases.
    """

    # The jobs that its code has, and the queues that it takes from.
    tasks: list[str] = []
    queues: list[str] = []
    # An error that its supervisor keeps meeting.
    trouble: str = ""
    # By job id: a unit that is past its time limit, and that the pool cannot stop.
    overdue: dict[str, str] = {}


@dataclass(frozen=True)
class Fleet:
    """The workers and supervisors that are alive at one moment.

    One has no status if Redis has lost it while the worker is cut off. That worker starts no job.
    """

    members: list[tuple[Lease, WorkerStatus | None]]

    @property
    def statuses(self) -> list[tuple[str, WorkerStatus]]:
        return [(lease.worker, status) for lease, status in self.members if status]

    @property
    def has_workers(self) -> bool:
        return any(lease.pool for lease, _ in self.members)

    def may_serve(self, queue: str) -> bool:
        return any(queue in each.queues for _, each in self.statuses)

    def is_known(self, task: str, queue: str | None = None) -> bool:
        """Return whether a worker says that it has `task`, and that it takes from `queue`."""
        return any(
            task in each.tasks and queue in (None, *each.queues) for _, each in self.statuses
        )

    def obstacle(self, task: str, queue: str | None) -> str:
        """Return why no worker would start such a job, or "" if one may or there are none."""
        if not self.has_workers or self.is_known(task, queue):
            return ""
        if not self.is_known(task):
            return f"No worker knows the task {task}."
        if queue and not self.may_serve(queue):
            return f"No worker takes from the queue {queue}."
        return f"No worker that takes from the queue {queue} knows the task {task}."

    def cut_off(self) -> list[Lease]:
        return [lease for lease, _ in self.members if lease.cut_off_from]

    def overdue(self, job_id: str) -> str:
        return next((s.overdue[job_id] for _, s in self.statuses if job_id in s.overdue), "")


class Statuses:
    """Keeps the workers' statuses.

    Each monitor writes its own, and operators and supervisors read them all.
    """

    def __init__(self, cache: Cache, lease_seconds: float) -> None:
        self._cache = cache
        self._kept = int(max(_KEPT_SECONDS, 4 * lease_seconds))

    def put(self, lease_id: str, status: WorkerStatus) -> None:
        key = self._cache.key("status", lease_id)
        with self._cache.redis() as client:
            client.set(key, status.model_dump_json(), ex=self._kept)

    def keep(self, lease_id: str) -> None:
        with self._cache.redis() as client:
            client.expire(self._cache.key("status", lease_id), self._kept)

    def fleet(self) -> Fleet:
        living = Leases(self._cache).living()
        found = self._cache.values(self._cache.key("status", lease.id) for lease in living)
        statuses = (WorkerStatus.model_validate_json(each) if each else None for each in found)
        return Fleet([*zip(living, statuses, strict=True)])


# To give the job up after the current unit, or to kill that unit.
Stop = Literal["yield", "kill"]


class StopRequests:
    """Passes a supervisor's request to stop a job to the monitor of the job's worker.

    The inbox has the request too.
    """

    def __init__(self, cache: Cache, lease_seconds: float) -> None:
        self._cache = cache
        self._lease = lease_seconds

    def ask(self, job_id: str, action: Stop) -> None:
        with self._cache.redis() as client:
            client.set(self._cache.key("ask", action, job_id), 1, px=int(self._lease * 2000))

    def take(self, job_ids: list[str]) -> list[tuple[str, Stop]]:
        """Take what these jobs have been asked.

        That is one request to Redis while there is none.
        """
        possible = [(job_id, action) for job_id in job_ids for action in get_args(Stop)]
        keys = [self._cache.key("ask", action, job_id) for job_id, action in possible]
        found = zip(possible, keys, self._cache.values(keys), strict=True)
        with self._cache.redis() as client:
            return [each for each, key, is_there in found if is_there and client.delete(key)]
