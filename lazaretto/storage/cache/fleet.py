"""What each living worker can do, and what troubles it."""

from dataclasses import dataclass

from lazaretto.model.summary import Derived
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.leases import Lease, Leases

# Well over the time after which a monitor writes it again.
_KEPT_SECONDS = 120


class WorkerStatus(Derived):
    """Kept beside a lease and not in it, because supervisors read all leases."""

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
        """Whether a worker says that it has `task`, and that it takes from `queue`."""
        return any(
            task in each.tasks and queue in (None, *each.queues) for _, each in self.statuses
        )

    def obstacle(self, task: str, queue: str | None) -> str:
        """Why none of the workers would start such a job. Empty if one may, or there are none."""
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
    """Each monitor writes its own. Operators and supervisors read them all."""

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
