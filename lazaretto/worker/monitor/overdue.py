"""Reporting units that are past their time limit, on a pool that cannot stop them."""

from weakref import WeakKeyDictionary

from lazaretto.evidence import stacks
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model.fingerprint import fingerprint
from lazaretto.storage.catalog import Catalog
from lazaretto.telemetry.incident import Incident
from lazaretto.worker import reporting
from lazaretto.worker.ipc import dumps
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.watchdog import Overdue, Watch, Watchdog


class OverdueUnits:
    """Reports each once. It is charged nothing, and its output counts if it ever returns."""

    def __init__(self, catalog: Catalog, folder: WorkerFolder, watchdog: Watchdog) -> None:
        self._catalog = catalog
        self._folder = folder
        self._watchdog = watchdog
        self._reported: WeakKeyDictionary[Watch, Overdue] = WeakKeyDictionary()

    def by_job(self) -> dict[str, str]:
        found = ((watch.ticket.job_id, watch.overdue) for watch in self._watchdog.running())
        return {job_id: f"It {_what(each)}. {each.why}" for job_id, each in found if each}

    def report(self) -> None:
        dump = ""
        for watch in self._watchdog.running():
            if (overdue := watch.overdue) and overdue != self._reported.get(watch):
                dump = dump or dumps.WorkerDumps(self._folder).ask(watch.processes)
                self._report(watch, overdue, dump)
                self._reported[watch] = overdue

    def _report(self, watch: Watch, overdue: Overdue, dump: str) -> None:
        place = overdue.place
        thread = watch.slot.header.thread
        stack = stacks.of_thread(dumps.stack_of(dump, watch.ticket.token, thread, place.unit or 0))
        log = self._catalog.view(watch.ticket.job_id)
        evidence = ev.Evidence(detail=overdue.why, frames=stack.frames)
        incident = Incident(
            job_id=log.state.public_id,
            task=log.state.task,
            stage=place.stage,
            unit=place.unit,
            cause="timeout",
            attempt=log.state.failures_at(place).attempts + 1,
            fingerprint=fingerprint(log.state.task, place, "timeout", evidence),
            what=_what(overdue),
            detail=overdue.why,
            stack=Masker().text(stack.text, 10_000),
            is_error=True,
        )
        reporting.report(log, incident, self._folder)


def _what(overdue: Overdue) -> str:
    return f"is still running at {Masker().text(str(overdue.place))}"
