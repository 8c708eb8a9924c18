"""Which workers are alive, and what each has in hand."""

from lazaretto.model.summary import Derived
from lazaretto.storage.cache.client import Cache, Key

# The turn of the supervisor that reads all leases.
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
    """Each monitor renews its own lease, and one supervisor at a time reads them all."""

    # A lease's content outlives its sign of life: it is needed after the worker's death.
    _contents = Key("leases")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def renew(self, lease: Lease, seconds: float, *, is_news: bool = True) -> None:
        """With `is_news`, a supervisor looks at once. With no `seconds`, the lease is given up."""
        sign = self._cache.key("alive", lease.id)
        with self._cache.redis() as client, client.pipeline(transaction=False) as batch:
            if seconds:
                batch.set(sign, 1, px=int(seconds * 1000))
            else:
                batch.delete(sign)
            batch.hset(self._contents, lease.id, lease.model_dump_json())
            if is_news:
                batch.delete(self._cache.turn_key(CENSUS))
            batch.execute()

    def extend(self, lease_id: str, seconds: float) -> bool:
        """The cheap way to renew one that is unchanged. False if Redis no longer has it."""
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
        """0 for one that has run out."""
        with self._cache.redis() as client, client.pipeline(transaction=False) as batch:
            for lease in leases:
                batch.pttl(self._cache.key("alive", lease.id))
            return [max(0, left) / 1000 for left in batch.execute()]

    def forget(self, lease_id: str) -> None:
        """Unless it has just been renewed."""
        with self._cache.redis() as client:
            client.eval(_FORGET, 2, self._contents, self._cache.key("alive", lease_id), lease_id)

    def seconds_seen_waiting(self, run: str, kept: float) -> float:
        """Since a supervisor first asked about this run, which is remembered for `kept` seconds."""
        key = self._cache.key("seen-waiting", run)
        with self._cache.redis() as client:
            client.set(key, 1, nx=True, px=int(kept * 1000))
            return kept - float(client.pttl(key)) / 1000
