"""Which jobs a store holds.

Markers are empty but for the job's id: `jobs/` for every job, `live/` for those not finished and
`parked/` for those in quarantine. They only say where to look; the log decides.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Literal

from lazaretto.errors import CorruptLog, NewerFormat, Refused, UnknownJob
from lazaretto.model import events as ev
from lazaretto.model import records, rules
from lazaretto.model.state import JobState
from lazaretto.model.summary import Summary, entries, summarize, with_children
from lazaretto.storage.backends.base import PAGE, Store, all_names, at_once, overlapped
from lazaretto.storage.inbox import Inbox
from lazaretto.storage.log import segments
from lazaretto.storage.log.reader import GONE, LogReader
from lazaretto.storage.log.sent_values import SentValues
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import first_markers, job_key, task_log_id, task_logs_start
from lazaretto.storage.turns import Turns

MarkerFolder = Literal["jobs", "live", "parked"]
_UNLISTED_DELETIONS = "list-bell/deleted"
_MOST_READ_BACK = 4


class Catalog:
    """Creates and finds the jobs of one store. It keeps no state, so any thread may use it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.inbox = Inbox(store)
        self.turns = Turns(store, self.has_ended)

    def create(
        self, created: ev.Created, by: str, version: str | None = None, *, has_new_id: bool = False
    ) -> Log:
        """Accept a job: once this returns, the store alone is enough to find and run it.

        With `has_new_id`, the id has just been made up, and so cannot be that of a deleted job.
        """
        log = Log(self.store, created.id, by, version)
        log.has_new_id = has_new_id
        if log.append(created, then=self._first_markers(created.id)):
            return log
        if log.load().state.deleted:
            self.store.delete(*first_markers(created.id))
            raise Refused(f"The id {created.id!r} is that of a deleted job. Use a new task id.")
        # An equal call is a duplicate, such as a chain's link that was sent twice.
        if _as_text(first := log.created()) != _as_text(created):
            raise Refused(
                f"The id {created.id!r} belongs to another call of {first.task}, and a job's id "
                "is never reused. Use a new task id."
            )
        self.update_markers(log.state)
        return log

    def add_markers(self, job_id: str) -> None:
        """Add those of a job that is not finished."""
        at_once(self.store, *self._first_markers(job_id))

    def _first_markers(self, job_id: str) -> list[Callable[[], object]]:
        return [partial(self.store.create, *each) for each in first_markers(job_id).items()]

    def cancel_children(self, parent: str, children: list[str]) -> list[str]:
        """Leave a request for each that has not ended, and return their ids."""
        request = cancel_by_parent(parent)
        ended = overlapped(self.store, self._is_past_cancelling, children)
        unended = [child for child, is_past in zip(children, ended, strict=True) if not is_past]
        for child in unended:
            self.inbox.leave(child, request)
        return unended

    def _is_past_cancelling(self, job_id: str) -> bool:
        try:
            return self.has_ended(job_id)
        except NewerFormat:
            return False

    def view(self, job_id: str, token: str | None = None) -> Log:
        """Return a log for reading, by the id of a job or plain task, or a prefix that only it has.

        Of a task's several logs it is the one whose entry has `token`, or else the latest in
        quarantine, or else the latest.
        """

        def rank(log: Log) -> tuple[bool, bool, str]:
            tokens = [entry.token for entry in entries(log.state)]
            return token in tokens, bool(tokens), str(log.state.updated_at)

        log = Log(self.store, job_id, by="").view()
        if not log.state.seq:
            first, *more = self._expand(job_id)
            log = Log(self.store, first, by="").view()
            log = max([log, *self.views(more)], key=rank) if more else log
        if log.state.deleted:
            raise UnknownJob(f"Job {log.state.id} has been deleted.")
        return log

    def views(self, job_ids: Iterable[str]) -> Iterator[Log]:
        """Yield these jobs' logs. One that we cannot read is left out, with a warning."""

        def view(job_id: str) -> Log | None:
            try:
                return Log(self.store, job_id, by="").view()
            except NewerFormat as error:
                logging.getLogger("lazaretto").warning(
                    "Job %r cannot be read, and is left out. %s", job_id, error
                )
                return None

        found = overlapped(self.store, view, job_ids)
        return (log for log in found if log and log.state.seq and not log.state.deleted)

    def summary(self, state: JobState) -> Summary:
        """Summarize a job from the store alone, with what its children add."""
        own = summarize(state)
        children = [self.summary(child.state) for child in self.views(own.children)]
        return with_children(own, children) if children else own

    def exists(self, job_id: str) -> bool:
        return LogReader(self.store, job_id).last_seq() not in (0, GONE)

    def has_marker(self, job_id: str) -> bool:
        """Say whether the job has been accepted, and not deleted."""
        return self.store.get(f"jobs/{job_key(job_id)}") is not None

    def starting_with(self, prefix: str, limit: int) -> list[str]:
        names = self.store.names("jobs", after=prefix, limit=limit)
        return [name for name in names if name.startswith(prefix) and name[0] != "~"]

    def logs_of_task(self, task_id: str) -> list[str]:
        return self.starting_with(task_log_id(task_id), PAGE)

    def _expand(self, prefix: str) -> list[str]:
        """Return the id of the one job that is meant, or those of the logs of one plain task."""
        if found := self.logs_of_task(prefix):
            return found
        found = self.starting_with(prefix, PAGE) if job_key(prefix) == prefix else []
        if len({task_logs_start(each) or each for each in found}) > 1:
            raise UnknownJob(f"More than one job's id starts with {prefix}. Give more of it.")
        if not found:
            unknown = UnknownJob(f"No job {prefix!r} is in the store {self.store.url}.")
            unknown.add_note("`lazaretto jobs` lists them.")
            raise unknown
        return found

    def ids(self, folder: MarkerFolder) -> Iterator[str]:
        return self._ids(folder, all_names(self.store, folder))

    def job_ids(self) -> Iterator[str]:
        """Yield the ids under `jobs/`, but for the logs of plain tasks."""
        return (each for each in self.ids("jobs") if not task_logs_start(each))

    def open_ids(self) -> list[str]:
        """Return the logs that are unfinished, or have an entry in quarantine.

        `live` is listed first. A log gets `parked` before it loses `live`, so one that ends with
        an entry meanwhile is in at least one of the listings.
        """
        return [*dict.fromkeys([*self.ids("live"), *self.ids("parked")])]

    def page(self, folder: MarkerFolder, after: str, limit: int) -> list[str]:
        """Return the ids that come after the id `after`."""
        names = self.store.names(folder, after=after and job_key(after), limit=limit)
        return list(self._ids(folder, names))

    def creation_times(self, after: str) -> dict[str, datetime] | None:
        """Return about when each of a page of jobs was stored, or None if listings do not tell."""
        if not (times := getattr(self.store, "times", None)):
            return None
        found = times("jobs", after=after and job_key(after))
        return {job_id: at for name, at in found.items() for job_id in self._ids("jobs", [name])}

    def _ids(self, folder: MarkerFolder, names: Iterable[str]) -> Iterator[str]:
        for name in names:
            if not name.startswith("~"):
                yield name
            elif data := self.store.get(f"{folder}/{name}"):
                yield data.decode()

    def update_markers(self, state: JobState, *, stays_live: bool = False) -> None:
        """Bring the markers in line with the log. An unfinished job always keeps `live`."""
        key = job_key(state.id)
        content = state.id.encode()
        if state.task_id:
            self._update_markers_of_task(state)
            return
        if state.owner is None and not state.deleted:
            self.add_markers(state.id)
        if state.phase == "quarantined":  # as a finished job can be, by damage
            self.store.create(f"live/{key}", content)
        if state.parked:
            self.store.create(f"parked/{key}", content)
        elif state.last_fingerprint and state.phase != "running":  # it was parked once
            self.store.delete(f"parked/{key}")
        if state.phase == "finished" and not stays_live:
            self.store.delete(f"live/{key}")

    def _update_markers_of_task(self, state: JobState) -> None:
        """A plain task in quarantine is not `live`, or thousands would slow every sweep down."""
        is_parked = state.phase == "quarantined"
        wanted = {"parked": is_parked, "live": not is_parked and state.phase != "finished"}
        for folder in ("jobs", *filter(wanted.get, wanted)):
            self.store.create(f"{folder}/{state.id}", state.id.encode())
        if state.seq > 1:
            self.store.delete(*(f"{folder}/{state.id}" for folder in wanted if not wanted[folder]))

    def note_unlisted_deletion(self) -> None:
        """Leave word that a job has been deleted by someone who cannot tell Redis."""
        self.store.create(_UNLISTED_DELETIONS, b"")

    def had_unlisted_deletions(self) -> bool:
        """Say whether a job has been deleted without Redis since the last call."""
        if had := self.store.get(_UNLISTED_DELETIONS) is not None:
            self.store.delete(_UNLISTED_DELETIONS)
        return had

    def end_of_wait(self, state: JobState) -> ev.Woken | None:
        """Return the record that ends a job's wait for other jobs or a value, if it is over."""
        if state.wait and state.wait.sent:
            has_come = SentValues(LogReader(self.store, state.id)).has(state.wait.sent)
            return ev.Woken() if has_come else None
        return rules.others_have_ended(
            state, self.has_ended, lambda ids: (log.state for log in self.views(ids))
        )

    def has_ended(self, job_id: str) -> bool:
        """Say whether a job has ended. As a rule its last record tells, whatever its size."""
        reader = LogReader(self.store, job_id)
        if (last := reader.last_seq()) in (0, GONE):
            return True
        # A log this short has no segment that could outrank a record.
        fetch = reader.loose if last < segments.RECORDS else reader.fetch
        with suppress(CorruptLog):
            latest = range(last, max(0, last - _MOST_READ_BACK), -1)
            events = (records.decode(seq, fetch(seq)).event for seq in latest)
            if (found := rules.shows_ending(events)) is not None:
                return found
        state = Log(self.store, job_id, by="").view().state
        return state.seq == 0 or state.ending is not None


def cancel_by_parent(parent: str) -> ev.Action:
    return ev.Action(action="cancel", who=f"job {parent}", why="its parent has no more use for it")


def _as_text(created: ev.Created) -> str:
    return repr((created.task, created.call.args, created.call.kwargs, created.call.exact))


def shards_of(log: Log) -> Iterator[Log]:
    """Yield the logs of a job's shards, in all its stages."""
    stages = (stage for stage in log.state.stages.values() if stage.sharded)
    return Catalog(log.reader.store).views(shard for stage in stages for shard in stage.children)
