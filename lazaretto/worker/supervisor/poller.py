"""Finding out, with one request to Redis, which of a supervisor's duties need doing."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lazaretto.errors import Unavailable
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.leases import FLEET_SIZE
from lazaretto.worker.periodic import repeat
from lazaretto.worker.supervisor.store_contact import StoreContact

# Between two looks of a supervisor whose worker starts or ends runs, and of any other.
_BUSY_SECONDS = 0.1
_IDLE_SECONDS = 0.4
# In a fleet larger than this, each looks less often, since another will soon.
_FEW_SUPERVISORS = 8
_LONGEST_SECONDS = 2.0

# It may return the seconds after which it is to be called again, whatever Redis says.
Work = Callable[[], float | None]


@dataclass
class _Duty:
    work: Work
    # Given the values of the keys that were read, by their names.
    is_wanted: Callable[[dict[str, str | None]], bool]
    needs_store: bool
    called: threading.Event = field(default_factory=threading.Event)
    timer: float | None = None


class Poller:
    """Runs each duty on a thread of its own, whenever its turn in Redis is free.

    A duty takes its turn for as long as it has nothing to do, and whoever makes work for it ends
    that turn. So the load on Redis is one request for each supervisor, a few times a second.
    """

    def __init__(self, cache: Cache, contact: StoreContact, busy: threading.Event) -> None:
        """`busy` is set while this supervisor's worker starts or ends runs."""
        self._cache = cache
        self._contact = contact
        self._busy = busy
        self._duties: list[_Duty] = []
        self._names = [FLEET_SIZE]
        self._has_failed = False

    def when_free(
        self,
        turn: str,
        work: Work,
        pause: float,
        *,
        needs_store: bool = True,
        or_while: tuple[str, ...] = (),
        or_without: tuple[str, ...] = (),
    ) -> None:
        """`work` takes the turn itself. It is also done while those keys are there, or missing."""
        missing = (f"turn:{turn}", *or_without)

        def is_wanted(found: dict[str, str | None]) -> bool:
            return any(found[name] for name in or_while) or not all(found[n] for n in missing)

        self._names += [*missing, *or_while]
        self._duties.append(duty := _Duty(work, is_wanted, needs_store))
        repeat(partial(self._serve, duty), pause)

    def when_due(
        self, name: str, work: Callable[[], object], pause: float, *, needs_store: bool = True
    ) -> None:
        """`work` takes the members of the sorted set `name` whose time has come."""

        def work_or_rest() -> float:
            if not (rest := self._cache.rest_until_due(name)):
                work()
            return rest

        self.when_free(name, work_or_rest, pause, needs_store=needs_store)

    def start(self) -> None:
        repeat(self._look, 0)

    def _look(self) -> None:
        has_failed, self._has_failed = self._has_failed, True
        found = self._cache.read(self._names)
        self._has_failed = False
        for duty in self._duties:
            # After an outage this may be another server, whose turns say nothing.
            if has_failed or duty.is_wanted(found):
                duty.called.set()
        crowd = max(1, int(found[FLEET_SIZE] or 1) / _FEW_SUPERVISORS)
        if self._busy.is_set():
            time.sleep(min(_BUSY_SECONDS * crowd, _LONGEST_SECONDS))
        else:
            self._busy.wait(min(_IDLE_SECONDS * crowd, _LONGEST_SECONDS))

    def _serve(self, duty: _Duty) -> None:
        duty.called.wait(duty.timer)
        duty.called.clear()
        duty.timer = None
        # It would only keep the work from a supervisor that can do it.
        if duty.needs_store and self._contact.is_lost():
            return
        try:
            duty.timer = duty.work()
        except Unavailable:
            self._contact.doubt()
            raise
