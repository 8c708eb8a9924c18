"""Deleting old jobs, each behind a tombstone that keeps it from ever running again."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime

from lazaretto import shared_clock
from lazaretto.dispatch.channel import Channel
from lazaretto.errors import CorruptLog, NewerFormat
from lazaretto.model import events as ev
from lazaretto.model import records, rules
from lazaretto.model.state import JobState
from lazaretto.model.summary import Derived
from lazaretto.quarantine.actions import take_action
from lazaretto.storage.backends.base import overlapped
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.reader import GONE, LogReader
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import job_key, task_logs_start
from lazaretto.tasks.earlier_work.shared_outputs import SharedOutputs

_NEEDED = "needed by a redo"


class Collected(Derived):
    """What was deleted and what was kept, as `lazaretto gc --json` prints it.

    Attributes:
        deleted: the ids of the deleted jobs.
        kept: how many jobs were kept, for each reason.
        dry_run: if true, nothing was really deleted.
        notice: a warning if deleted data can still be read, as in a versioned bucket.
    """

    deleted: list[str]
    kept: dict[str, int]
    dry_run: bool
    notice: str = ""


class Collector:
    """Deletes old jobs. A job goes together with its children, and only when all of them may."""

    def __init__(
        self,
        catalog: Catalog,
        channel: Channel,
        seconds: float,
        who: str,
        *,
        why: str = "",
        governed: bool = False,
    ) -> None:
        self._catalog = catalog
        self._store = catalog.store
        self._channel = channel
        self._seconds = seconds
        self._who = who
        self._why = why
        self._governed = governed

    def collect(self, job_ids: Iterable[str], *, dry_run: bool = False) -> Collected:
        """Delete those of these jobs that may go. After a kill, the next call tidies up."""
        deleted: dict[str, None] = {}
        kept: dict[str, str] = {}
        for job_id, verdict in overlapped(self._store, self._judge, job_ids):
            if isinstance(verdict, str):
                kept[job_id] = verdict
                continue
            family = [LogReader(self._store, each) for each in verdict if each not in deleted]
            if not (dry_run or self._close_to_redos(family)):
                kept[job_id] = _NEEDED
                continue
            for reader in family:
                deleted[reader.job_id] = None
                if not dry_run:
                    self._delete(reader)
        reasons = Counter(why for job_id, why in kept.items() if job_id not in deleted)
        return Collected(deleted=[*deleted], kept=reasons, dry_run=dry_run)

    def _judge(self, job_id: str) -> tuple[str, list[str] | str]:
        """Return the jobs to delete with this one, parents first, or else why it stays."""
        reader = LogReader(self._store, job_id)
        try:
            if (last := reader.last_seq()) in (0, GONE):
                return job_id, [job_id] if last else "not stored yet"
            # Most jobs are judged by their last record alone.
            record = reader.read(last)
            if not isinstance(record.event, ev.Delivered | ev.Ended | ev.Action | ev.Refusal):
                return job_id, "unfinished"
            if self._is_recent(record.at):
                return job_id, "too recent"
            log = Log(self._store, job_id, self._who).view()
            if log.state.parent and self._catalog.exists(log.state.parent.id):
                return job_id, "part of a job that is kept"
            family = [*self._family(log)]
        except (CorruptLog, NewerFormat):
            return job_id, "unreadable"
        objections = filter(None, map(self._objection, family))
        return job_id, next(objections, None) or [each.state.id for each in family]

    def _family(self, log: Log) -> Iterator[Log]:
        yield log
        for name in log.state.stages:
            for child in self._catalog.views(log.children(name)):
                yield from self._family(child)

    def _objection(self, log: Log) -> str | None:
        state = log.state
        if why := rules.why_kept(state, governed_too=self._governed):
            return why
        if not all(map(self._is_abandoned, self._open_redos(log.reader))):
            return _NEEDED
        return "too recent" if state.updated_at and self._is_recent(state.updated_at) else None

    def _open_redos(self, reader: LogReader) -> list[JobState]:
        redos = self._catalog.views(reader.redos())
        return [redo.state for redo in redos if not redo.state.ending]

    def _is_abandoned(self, redo: JobState) -> bool:
        """Say whether the call that made a redo failed midway, so that nothing would run it."""
        is_overdue = rules.should_have_markers(redo, shared_clock.now())
        return is_overdue and not self._catalog.has_marker(redo.id)

    def _is_needed_by_redo(self, reader: LogReader) -> bool:
        """Say whether a redo needs the job. An abandoned one is cancelled, so it never starts."""
        cancel = ev.Action(action="cancel", who=self._who, why="the call that made it had failed")
        for redo in self._open_redos(reader):
            if not self._is_abandoned(redo):
                return True
            self._catalog.inbox.leave(redo.id, cancel)
            if not take_action(Log(self._store, redo.id, self._who).load(), cancel):
                return True
        return False

    def _close_to_redos(self, family: list[LogReader]) -> bool:
        """Keep redos of these jobs from starting. Returns False if one has started meanwhile.

        We leave a notice and then look for redos. A redo names itself and then looks for a notice.
        So at least one of the two sees the other.
        """
        now = shared_clock.now()
        notices = [*overlapped(self._store, lambda each: each.add_deletion_notice(now), family)]
        if any(overlapped(self._store, self._is_needed_by_redo, family)):
            self._store.delete(*notices)
            return False
        return True

    def _is_recent(self, at: datetime) -> bool:
        return (shared_clock.now() - at).total_seconds() < self._seconds

    def _keep_shared_outputs(self, job_id: str) -> None:
        """Save the job's outputs under a `reuse=` name that are still only in its log."""
        log = Log(self._store, job_id, self._who).view()
        for name, stage in log.state.stages.items():
            for shared in stage.shared_as:
                SharedOutputs(self._store, shared).take_over(log, name)

    def _delete(self, reader: LogReader) -> None:
        store = self._store
        tombstone = reader.slot(GONE)
        if not reader.is_deleted():
            self._keep_shared_outputs(reader.job_id)
            told = {"at": datetime.now(UTC), "who": self._who, "why": self._why}
            store.create(
                tombstone,
                records.with_checksum({"kind": "deleted", **told, "fences": [*_fences(reader)]}),
            )
        fences = [
            reader.slot(seq)
            for seq in (records.checked_fields(store.get(tombstone) or b"") or {}).get("fences", [])
        ]
        reader.erase(keep={tombstone, *fences})
        for slot in fences:  # The evidence in a failure is the user's data.
            if b'"kind":"released"' not in (data := store.get(slot) or b"")[:160] and data != b"":
                store.delete(slot)
            store.create(slot, b"")
        self._channel.forget(reader.job_id)
        if task_logs_start(reader.job_id):  # The same message may fail again.
            store.delete(tombstone, *fences)
        # The last marker to go is the one that leads the next call here.
        for folder in ("live", "parked", "jobs"):
            store.delete(f"{folder}/{job_key(reader.job_id)}")


def _fences(reader: LogReader) -> Iterator[int]:
    """Yield the records that a worker that was taken for dead would write next, were it to wake."""
    for seq, data in reader.loose_records():
        with suppress(CorruptLog, NewerFormat):
            # Another collector may have written the tombstone just now.
            if seq != GONE and rules.is_fence(records.decode(seq, data).event):
                yield seq
