"""Which workers are alive, and what each has in hand."""

from lazaretto.model.summary import Derived
from lazaretto.storage.cache.client import Cache, Key
from lazaretto.storage.cache.neighbours import Neighbours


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

    # A lease's content outlives its sign of life: it is needed after the worker's death.
    _contents = Key("leases")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._neighbours = Neighbours(cache)

    def renew(self, lease: Lease, seconds: float) -> None:
        signs = self._signs_of_life(lease.id)
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.hset(self._contents, lease.id, lease.model_dump_json())
            for sign in signs:
                if seconds:
                    batch.set(sign, 1, px=int(seconds * 1000))
                else:
                    batch.delete(sign)
            batch.execute()

    def alive(self, lease_id: str) -> bool:
        with self._cache.redis() as client:
            return bool(client.exists(*self._signs_of_life(lease_id)))

    def _signs_of_life(self, lease_id: str) -> list[str]:
        prefixes = (self._cache.key(), *self._neighbours.prefixes())
        return [f"{prefix}alive:{lease_id}" for prefix in prefixes]

    def find(self, lease_id: str) -> Lease | None:
        with self._cache.redis() as client:
            found = client.hget(self._contents, lease_id)
        return Lease.model_validate_json(found) if found else None

    def census(self) -> tuple[list[Lease], list[Lease]]:
        """The living and the dead."""
        with self._cache.redis() as client:
            leases = [Lease.model_validate_json(each) for each in client.hvals(self._contents)]
            signs = client.mget([self._cache.key("alive", e.id) for e in leases]) if leases else []
        living = [lease for lease, sign in zip(leases, signs, strict=False) if sign]
        return living, [lease for lease in leases if lease not in living]

    def forget(self, lease: Lease) -> None:
        with self._cache.redis() as client:
            client.hdel(self._contents, lease.id)
