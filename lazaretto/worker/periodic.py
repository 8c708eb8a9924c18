"""Work that is repeated for as long as a process lives, through any error."""

import logging
import threading
import time
from collections.abc import Callable

from lazaretto.errors import Unavailable

logger = logging.getLogger("lazaretto")


def repeat(work: Callable[[], object], every: float) -> None:
    """On a thread of its own, so that one that hangs on a server holds up no other."""
    threading.Thread(target=_forever, args=(work, every), daemon=True).start()


def _forever(work: Callable[[], object], every: float) -> None:
    complaint = ""
    while True:
        try:
            work()
        except Exception as error:
            if complaint != repr(error):
                outage = isinstance(error, Unavailable)
                logger.warning("Lazaretto will try again. %s", error, exc_info=not outage)
            complaint = repr(error)
            time.sleep(0.2)
        else:
            complaint = ""
        time.sleep(every)
