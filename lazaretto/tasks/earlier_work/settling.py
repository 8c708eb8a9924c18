"""Taking the original's skipped units out of quarantine, once a redo has dealt with them."""

from collections.abc import Callable, Iterator

from lazaretto.model import events as ev
from lazaretto.model.state import JobState
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.original import OldStage
from lazaretto.tasks.run.run import Run


def dismiss_settled(run: Run, old: OldStage, is_settled: Callable[[str], bool]) -> None:
    """For a stage that is finished in the redo. Safe to repeat, also after a crash in it."""
    catalog = Catalog(run.log.reader.store)

    def decide(state: JobState) -> ev.Action | None:
        parked = (each for each in state.failed_units(old.name) if each.parked_at)
        places = [each.place for each in parked if is_settled(each.place.key or "")]
        if not (places and state.phase == "finished"):
            return None
        who = f"job {run.state.id}"
        why = "its redo has dealt with this unit"
        return ev.Action(action="dismiss", who=who, why=why, place=places[0], more=places[1:])

    for seen in (each for each in _with_entries(catalog, old) if decide(each.state)):
        reminder = catalog.inbox.leave(seen.state.id)
        log = Log(catalog.store, seen.state.id, run.log.by).load()
        log.update(decide)
        catalog.update_markers(log.state)
        if run.hooks.announce(log):
            catalog.inbox.remove(reminder)


def _with_entries(catalog: Catalog, old: OldStage) -> Iterator[Log]:
    """A unit that a redo has left skipped is still listed under the job that skipped it."""
    yield from old.workers
    if redo := old.log.state.redo:
        for log in catalog.views([redo.id]):
            yield from _with_entries(catalog, OldStage(log, old.name))
