"""Work that is repeated for as long as a process lives, through any error."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from lazaretto import django_db
from lazaretto.errors import Unavailable
from lazaretto.evidence.masking import Masker

# Django closes connections only around tasks, and these threads run none.
_KEEP_CONNECTIONS_SECONDS = 2

logger = logging.getLogger("lazaretto")


class _Spell(NamedTuple):
    """When one type of error began to come, when it last came, and what it said then."""

    began: float
    latest: float
    text: str


class Troubles:
    """Tells errors that keep coming in this process from those that pass."""

    def __init__(self) -> None:
        # By the type of the error. Any thread may replace one.
        self._spells: dict[type, _Spell] = {}
        self._lease = 10.0

    def note(self, error: Exception) -> None:
        now = time.monotonic()
        last = self._spells.get(type(error))
        began = last.began if last and self._goes_on(last) else now
        text = str(error) if isinstance(error, Unavailable) else f"{type(error).__name__}: {error}"
        self._spells[type(error)] = _Spell(began, now, Masker().text(text, 300))

    def lasting(self, lease_seconds: float) -> str:
        """One that has come again and again for longer than a lease, and still does."""
        self._lease = lease_seconds
        spells = filter(self._goes_on, [*self._spells.values()])
        return next((each.text for each in spells if each.latest - each.began > lease_seconds), "")

    def _goes_on(self, spell: _Spell) -> bool:
        # Work that has failed is taken up again after one lease.
        return time.monotonic() - spell.latest < 1.5 * self._lease


troubles = Troubles()
_ending = threading.Event()


def stop_repeating() -> None:
    """The process is about to end, and to take away what the work needs."""
    _ending.set()


def repeat(work: Callable[[], object], every: float, during: threading.Event | None = None) -> None:
    """On a thread of its own, so that one that hangs on a server holds up no other.

    With `during`, the thread sleeps for as long as that is not set.
    """
    threading.Thread(target=_forever, args=(work, every, during), daemon=True).start()


def _forever(work: Callable[[], object], every: float, during: threading.Event | None) -> None:
    complaint = ""
    closed_at = time.monotonic()
    while True:
        try:
            work()
        except Exception as error:
            if _ending.is_set():
                return
            troubles.note(error)
            if complaint != repr(error):
                outage = isinstance(error, Unavailable)
                logger.warning(
                    "Background work has failed, and Lazaretto will try again. %s",
                    error,
                    exc_info=not outage,
                )
            complaint = repr(error)
            time.sleep(0.2)
        else:
            complaint = ""
        if complaint or time.monotonic() - closed_at > _KEEP_CONNECTIONS_SECONDS:
            django_db.close_connections()
            closed_at = time.monotonic()
        if every:
            time.sleep(every)
        if during and not during.is_set():
            django_db.close_connections()
            during.wait()
