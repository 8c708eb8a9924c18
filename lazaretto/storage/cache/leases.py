"""Which workers are alive, and what each has in hand."""

from lazaretto.model.summary import Derived
from lazaretto.storage.cache.client import Cache


class Lease(Derived):
    """One boot of one worker. `held` lists the jobs that it runs or has prefetched."""

    id: str
    worker: str
    held: list[str] = []
    stopping: bool = False
    # None for a supervisor that runs alone.
    pool: str | None = None


class Leases:
    """Each monitor renews its own lease, and supervisors read them all."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # A lease's content outlives its sign of life: it is needed after the worker's death.
        self._contents = cache.key("leases")

    def renew(self, lease: Lease, seconds: float) -> None:
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.hset(self._contents, lease.id, lease.model_dump_json())
            if seconds:
                batch.set(self._cache.key("alive", lease.id), 1, px=int(seconds * 1000))
            else:
                batch.delete(self._cache.key("alive", lease.id))
            batch.execute()

    def alive(self, lease_id: str) -> bool:
        with self._cache.redis() as client:
            return bool(client.exists(self._cache.key("alive", lease_id)))

    def find(self, lease_id: str) -> Lease | None:
        with self._cache.redis() as client:
            found = client.hget(self._contents, lease_id)
        return Lease.model_validate_json(found) if found else None

    def census(self) -> tuple[list[Lease], list[Lease]]:
        """The living and the dead."""
        with self._cache.redis() as client:
            leases = [Lease.model_validate_json(each) for each in client.hvals(self._contents)]
            signs = client.mget([self._cache.key("alive", lease.id) for lease in leases] or [""])
        living = [lease for lease, sign in zip(leases, signs, strict=False) if sign]
        return living, [lease for lease in leases if lease not in living]

    def forget(self, lease: Lease) -> None:
        with self._cache.redis() as client:
            client.hdel(self._contents, lease.id)
