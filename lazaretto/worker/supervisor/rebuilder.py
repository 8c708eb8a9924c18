"""Filling Redis from the store, after either has lost data or been given older data."""

import logging
from collections.abc import Callable, Iterator

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.storage.backends.base import overlapped
from lazaretto.storage.cache.rebuild import LatestRecords, Noted
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.naming import looks_like_child, task_logs_start

logger = logging.getLogger("lazaretto")


class Rebuilder:
    """The part of a supervisor that finds every unfinished job again."""

    def __init__(self, dispatcher: Dispatcher, examine: Callable[[str], bool]) -> None:
        self._dispatcher = dispatcher
        self._rebuild = dispatcher.rebuild
        self._lease = dispatcher.lease_seconds
        self._examine = examine

    def look_for_lost_records(self) -> None:
        """Call for a rebuild if the store lacks a record that Redis has lately been told of."""
        latest = LatestRecords(self._dispatcher.cache)
        if not self._lost(noted := latest.read()):
            latest.drop(noted[:-1])
            return
        logger.warning("The store has lost its newest records, so all unfinished jobs are read.")
        # A rebuild goes by markers, and one may have been removed after its job's ending was lost.
        finished = [Noted(job.id, job.seq, job.hash) for job in self._dispatcher.index.recent()]
        for job_id in self._lost(finished):
            self._dispatcher.schedule.add(Due("later", job_id), 0)
        self._rebuild.call_for()
        latest.drop(noted)

    def _lost(self, noted: list[Noted]) -> list[str]:
        store = self._dispatcher.catalog.store
        held = overlapped(store, lambda r: LogReader(store, r.job_id).holds(r.seq, r.hash), noted)
        return [each.job_id for each, is_held in zip(noted, held, strict=True) if not is_held]

    def rebuild(self) -> None:
        dispatcher = self._dispatcher
        if self._rebuild.look_for_loss() and dispatcher.cache.try_lock("rebuild", self._lease / 2):
            self._rebuild.begin(ids := [*self._jobs_in_doubt()])
            # In a random order, a few jobs would wait for thousands of children or plain tasks.
            others = {each for each in ids if not (looks_like_child(each) or task_logs_start(each))}
            for job_id in others if len(others) < len(ids) / 2 else ():
                self._read(job_id)
        while batch := self._rebuild.unread(1):
            self._read(batch[0])

    def _read(self, job_id: str) -> None:
        if not self._examine(job_id):
            self._dispatcher.schedule.add(Due("later", job_id), self._lease)
        self._rebuild.done(job_id)

    def _jobs_in_doubt(self) -> Iterator[str]:
        """Yield the jobs that the store or Redis takes for open, and those that are deleted."""
        catalog = self._dispatcher.catalog
        index = self._dispatcher.index
        yield from catalog.open_ids()
        yield from index.open_ids()
        recent = index.recent_ids()
        marked = overlapped(catalog.store, catalog.has_marker, recent)
        yield from (job_id for job_id, found in zip(recent, marked, strict=True) if not found)
