"""The quarantine queue. The CLI and Flower are faces of this class."""

import builtins
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lazaretto.errors import CorruptLog, Refused
from lazaretto.model import events as ev
from lazaretto.model.summary import Entry, entries
from lazaretto.quarantine import listing
from lazaretto.quarantine.listing import Filter
from lazaretto.quarantine.operator import act, whoever_runs_this
from lazaretto.quarantine.reports import Attempt, EntryReport, Group, Released, diagnosis
from lazaretto.storage.log import Log
from lazaretto.tasks.services import Services

_ATTEMPTS_SHOWN = 50


class Quarantine:
    """Every `job_id` may be a prefix that only one job has; `unit` picks one of its entries.

    An action is a record in the job's log, durable once the call returns. With `dry_run` it is
    only checked. If the job's state does not allow it, the call raises `Refused`.
    """

    def __init__(self, services: Services, who: str | None = None) -> None:
        self._services = services
        self._who = who or whoever_runs_this()

    def list(
        self, *, offset: int = 0, limit: int | None = None, **where: str | None
    ) -> builtins.list[Entry]:
        """Oldest first. Filter by `task`, `stage`, `cause` or `fingerprint`."""
        return listing.page(self._services, Filter(**where), offset, limit)

    def groups(self, **where: str | None) -> builtins.list[Group]:
        """One row for each fingerprint, oldest first. Takes the filters of `list`."""
        return listing.groups(self._services, Filter(**where))

    def show(self, job_id: str, *, unit: int | None = None) -> EntryReport:
        log, entry = self._find(job_id, unit)
        attempts = [*_attempts(log, entry)]
        return EntryReport(
            **dict(entry),
            diagnosis=diagnosis(entry),
            input=attempts[-1].input if attempts else None,
            failures=attempts,
        )

    def retry(
        self,
        job_id: str,
        *,
        unit: int | None = None,
        queue: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> Released:
        """Give the parked place fresh attempts, on `queue` from now on if that is given."""
        return self._release(*self._find(job_id, unit), "retry", reason, dry_run, queue=queue)

    def skip(
        self, job_id: str, *, unit: int | None = None, reason: str = "", dry_run: bool = False
    ) -> Released:
        """Go on without the parked unit. The job's reports keep saying that it was skipped."""
        return self._release(*self._find(job_id, unit), "skip", reason, dry_run)

    def _find(self, job_id: str, unit: int | None) -> tuple[Log, Entry]:
        log = self._services.catalog.view(job_id)
        job, parked = f"Job {log.state.id}", entries(log.state)
        if not parked:
            raise Refused(f"{job} is {log.state.name}, and not in quarantine.")
        chosen = [entry for entry in parked if unit in (None, entry.unit)]
        if len(chosen) != 1:
            places = "; ".join(str(entry.place) for entry in parked[:10])
            raise Refused(f"{job} is in quarantine for {places}. Pick one with --unit.")
        return log, chosen[0]

    def _release(
        self, log: Log, entry: Entry, verb: ev.Verb, reason: str, dry_run: bool, **more: Any
    ) -> Released:
        action = ev.Action(action=verb, who=self._who, why=reason, place=entry.place, **more)
        state = act(self._services, log.state, action, dry_run=dry_run)
        return Released(**dict(entry), action=verb, dry_run=dry_run, state=state.name)


def _attempts(log: Log, entry: Entry) -> Iterator[Attempt]:
    """Those of earlier stays in quarantine too."""
    if entry.cause == "corrupt_log":
        yield Attempt(seq=log.state.since, cause=entry.cause, at=entry.at, detail=entry.detail)
        return
    for seq in log.state.trouble(entry.place).failures[-_ATTEMPTS_SHOWN:]:
        with suppress(CorruptLog):
            record = log.history.read(seq)
            if isinstance(failure := record.event, ev.Failure):
                yield Attempt(**dict(failure.evidence), seq=seq, cause=failure.cause, at=record.at)
