"""Reading all leases: taking jobs from workers that are lost, or that are cut off and wait."""

import math
import random
from collections.abc import Callable

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.storage.cache.client import LONGEST_REST
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.cache.task_runs import LongRuns
from lazaretto.storage.cache.workers import CENSUS, REDIS, Lease
from lazaretto.storage.signs_of_life import SignsOfLife
from lazaretto.worker.supervisor.heartbeat import RENEWALS_A_LEASE, Heartbeat, StoreContact

# With this share of a lease left, the store is asked. A worker that is cut off from Redis then
# never drops out of the fleet that `doctor` and the metrics show.
_NEARLY_OUT = 0.3
_SOON = 0.2
# A run tries again every two seconds, so after an outage of all it is given this long at least.
_SHORTEST_PATIENCE = 4.0
# Each worker that joins frees the census's lock. It cannot free this one, which lasts so many
# seconds for each lease that was read: or a fleet that starts would read all leases once for each
# worker.
_BREATHER = "leases-breather"
_BREATHER_A_LEASE = 0.001


class Census:
    """The part of a supervisor that judges workers. It rests until a lease could run out."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        heartbeat: Heartbeat,
        contact: StoreContact,
        examine: Callable[[str], bool],
    ) -> None:
        self._dispatcher = dispatcher
        self._leases = dispatcher.leases
        self._lease = dispatcher.lease_seconds
        self._heartbeat = heartbeat
        self._contact = contact
        self._examine = examine

    def verdict(self, state: JobState) -> ev.Event | None:
        """Return the record that takes a running job from its owner, if there is cause."""
        assert state.owner
        lease_id = state.owner.lease
        is_alive = self._leases.alive(lease_id)
        last = self._leases.find(lease_id)
        if is_alive:
            return self._verdict_on_living(state, last) if last else None
        if self._renew_from_store(lease_id, last) or not self._may_judge():
            return None
        return rules.worker_lost(state, random.random(), was_stopping=bool(last and last.stopping))

    def _verdict_on_living(self, state: JobState, lease: Lease) -> ev.Event | None:
        assert state.owner
        is_forgotten = state.id not in lease.held
        if not (is_forgotten or lease.waiting.get(state.id) == state.owner.run):
            return None
        patience = max(self._lease / 2, _SHORTEST_PATIENCE)
        waited = self._leases.seconds_seen_waiting(state.owner.run, 3 * patience)
        if waited < patience or not self._may_judge():
            return None
        return rules.forgotten(state) if is_forgotten else rules.held_up(state, lease.cut_off_from)

    def _may_judge(self) -> bool:
        is_steady = self._heartbeat.steady() and self._contact.steady()
        return is_steady and not self._dispatcher.rebuild.in_grace()

    def _renew_from_store(self, lease_id: str, last: Lease | None) -> Lease | None:
        """Renew a lease for a worker that has left a new sign of life there."""
        signs = SignsOfLife(self._dispatcher.catalog.store, lease_id)
        while new := {*(names := signs.names())} - {*(last.signs if last else ())}:
            # Or else the next has just taken its place.
            if data := signs.read(new.pop()):
                lease = Lease.model_validate_json(data).model_copy(update={"signs": names})
                self._leases.renew(lease, self._lease, is_news=False)
                self._dispatcher.statuses.keep(lease_id)
                return lease
        return None

    def take(self) -> float | None:
        """Read all leases, and return the seconds until that is due again."""
        cache = self._dispatcher.cache
        longest = self._lease / RENEWALS_A_LEASE
        if not (self._heartbeat.steady() and cache.try_lock(_BREATHER, longest)):
            return None
        if not cache.try_lock(CENSUS, longest):
            cache.unlock(_BREATHER)
            return None
        # Owners first: a lease is always older than the claims under it.
        owned: dict[str, set[str]] = {}
        for job_id, lease_id in self._dispatcher.index.owners().items():
            owned.setdefault(lease_id, set()).add(job_id)
        leases = self._leases.all()
        own_id = self._heartbeat.current().id
        others = [lease for lease in leases if lease.id != own_id]
        left = dict(zip((e.id for e in others), self._leases.seconds_left(others), strict=True))
        rests: list[float] = [LONGEST_REST]
        for lease in leases:
            jobs = owned.pop(lease.id, set())
            rests.append(self._see_to(lease, left.get(lease.id, math.inf), jobs))
        # Not in our list: Redis has lost it, or it was forgotten before its jobs were taken.
        for lease_id in owned.keys() - {own_id}:
            if not self._leases.alive(lease_id):
                self._see_to(Lease(id=lease_id, worker=""), 0, owned[lease_id])
            rests.append(_SOON)
        breather = min(len(leases) * _BREATHER_A_LEASE, longest)
        cache.keep_lock(CENSUS, min(rests))
        cache.keep_lock(_BREATHER, breather)
        self._leases.note_fleet_size(len(leases), 3 * LONGEST_REST)
        return max(min(rests), breather)

    def _see_to(self, lease: Lease, left: float, owned: set[str]) -> float:
        """Act on one lease, and return the seconds until it needs another look."""
        nearly_out = _NEARLY_OUT * self._lease
        if left <= nearly_out or lease.cut_off_from == REDIS:
            if renewed := self._renew_from_store(lease.id, lease):
                # It can tell nobody of the records that it writes, and start none of its messages.
                self._look_at(owned, set() if lease.signs else {*renewed.held})
                return self._lease / RENEWALS_A_LEASE
            if not left:
                return self._see_to_lost(lease, owned)
        if lease.cut_off_from or owned - {*lease.held}:
            self._look_at({*lease.waiting} | owned - {*lease.held}, set())
            return min(left, self._lease / RENEWALS_A_LEASE)
        return left - nearly_out if left > nearly_out else left

    def _see_to_lost(self, lease: Lease, owned: set[str]) -> float:
        if not self._may_judge():
            return _SOON
        self._look_at(owned, {*lease.held})
        if self._leases.alive(lease.id):
            return _SOON
        LongRuns(self._dispatcher.cache, lease.id).hand_over()
        if lease.signs:
            SignsOfLife(self._dispatcher.catalog.store, lease.id).remove(lease.signs)
        self._leases.forget(lease.id)
        return _SOON

    def _look_at(self, owned: set[str], held: set[str]) -> None:
        """Examine a worker's jobs. Those that it only holds are sent again."""
        for job_id in [*owned, *held - owned]:
            if job_id not in owned:
                self._dispatcher.sent.forget(job_id)
            if not self._examine(job_id):
                self._dispatcher.schedule.add(Due("later", job_id), self._lease)
                self._dispatcher.index.disown(job_id)
