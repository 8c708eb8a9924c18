"""What a worker does for its jobs while it has only one of Redis and the store."""

from collections.abc import Callable

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.storage.cache.leases import REDIS, Lease
from lazaretto.storage.signs_of_life import SignsOfLife
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.watchdog import Watchdog
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.store_contact import StoreContact

# In leases: a renewal that is this late has failed, and a run that waits this long is held up.
_LATE = 0.3
_HELD_UP = 0.5
_SLOW_REQUEST_SECONDS = 1.0


def as_cut_off(lease: Lease, server: str, watchdog: Watchdog, lease_seconds: float) -> Lease:
    """With the runs that supervisors may take, since they do nothing but wait."""
    waiting = {
        watch.ticket.job_id: watch.ticket.token
        for watch in watchdog.watches.values()
        if watch.seconds_waiting > _HELD_UP * lease_seconds
    }
    return lease.model_copy(update={"cut_off_from": server, "waiting": waiting})


class WithoutRedis:
    """Leaves the lease in the store while it cannot be renewed, for a supervisor to renew."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        heartbeat: Heartbeat,
        watchdog: Watchdog,
        may_speak: Callable[[], bool],
    ) -> None:
        self._signs = SignsOfLife(dispatcher.catalog.store, heartbeat.current().id)
        self._may_speak = may_speak
        self._lease = dispatcher.lease_seconds
        self._heartbeat = heartbeat
        self._watchdog = watchdog
        self._last: list[str] = []
        self._may_have_left_some = False
        self._shown_at_silence = 0.0

    def show_life(self) -> None:
        silence = self._heartbeat.silence()
        if silence < _LATE * self._lease or not self._watchdog.watches:
            self.withdraw()
        elif (
            not 0 <= silence - self._shown_at_silence < _LATE * self._lease / 2
            and self._may_speak()
        ):
            lease = as_cut_off(self._heartbeat.current(), REDIS, self._watchdog, self._lease)
            self._may_have_left_some = True
            before, self._last = self._last, [self._signs.add(lease.model_dump_json().encode())]
            self._shown_at_silence = silence
            self._signs.remove(before)

    def withdraw(self) -> None:
        """A sign that stayed would delay the verdict on this worker's death by a lease."""
        if self._may_have_left_some:
            self._signs.remove(self._signs.names())
            self._may_have_left_some = False
            self._last = []
            self._shown_at_silence = 0


class WithoutStore:
    """Notices that runs wait for the store, and has the messages in hand sent to other workers."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        folder: WorkerFolder,
        watchdog: Watchdog,
        contact: StoreContact,
    ) -> None:
        self._sent = dispatcher.sent
        self._folder = folder
        self._watchdog = watchdog
        self._contact = contact
        # By their tickets' tokens. One is passed on at the second look, when its sender is done.
        self._seen: set[str] = set()
        self._passed_on: set[str] = set()

    def look(self) -> None:
        watches = self._watchdog.watches.values()
        if any(watch.seconds_in_request > _SLOW_REQUEST_SECONDS for watch in watches):
            self._contact.doubt()
        held = {*self._folder.tokens("held")} if self._contact.is_lost() else set()
        for token in held & self._seen - self._passed_on:
            if ticket := self._folder.read("held", token):
                self._sent.note_refusal(ticket.job_id)
            self._passed_on.add(token)
        self._passed_on &= held
        self._seen = held
