"""Storing the jobs that were sent by name, and that the main process could not store."""

from contextlib import suppress

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import Unavailable
from lazaretto.storage.cache.unstored import UnstoredJobs
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.supervisor.adopting import adopt
from lazaretto.worker.supervisor.store_contact import StoreContact


class Adoption:
    """Tries until the store has each. Its message may be gone by then, with all of Redis."""

    def __init__(
        self, dispatcher: Dispatcher, folder: WorkerFolder, contact: StoreContact, worker: str
    ) -> None:
        self._dispatcher = dispatcher
        self._folder = folder
        self._contact = contact
        self._worker = worker
        self._offered: set[str] = set()

    def store_received(self) -> None:
        for token in self._folder.tokens("unstored"):
            try:
                if created := self._folder.read_unstored(token):
                    adopt(self._dispatcher, created, self._worker)
            except Unavailable:
                self._contact.doubt()
                raise
            self._folder.clear_unstored(token)

    def offer_to_others(self) -> None:
        """On another thread, since a request to the store may hang."""
        tokens = {*self._folder.tokens("unstored")} if self._contact.is_lost() else set()
        for token in tokens - self._offered:
            if created := self._folder.read_unstored(token):
                with suppress(Unavailable):
                    UnstoredJobs(self._dispatcher.cache).add(created)
        self._offered = tokens
