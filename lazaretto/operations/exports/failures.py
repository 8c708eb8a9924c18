"""The units that have failed in a job, its shards and its children, and have no output."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from lazaretto.dispatch.shown import shown_job
from lazaretto.evidence.masking import is_shortened
from lazaretto.model import events as ev
from lazaretto.model.parts import PlaceFailures
from lazaretto.model.records import Record
from lazaretto.model.state import JobState
from lazaretto.model.summary import STATUS_OF_VERDICT
from lazaretto.storage.catalog import Catalog, shards_of
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions
from lazaretto.values.digest import digest

# A stage and a unit's key.
UnitName = tuple[str, str]

_NO_EVIDENCE = "It was skipped in another job, which has been deleted with its input and error."


class FailedUnit(NamedTuple):
    """One row of `lazaretto failures`. Its input, cause and error are those of its last attempt."""

    job: str
    stage: str
    number: int
    key: str
    input: Any
    cause: str | None
    error: str
    # "parked", "deferred", "skipped", "retrying", "failed" or "redone".
    status: str
    input_shortened: bool


class _Standing(NamedTuple):
    number: int
    status: str


def failed_units(log: Log, definitions: Definitions) -> Iterator[FailedUnit]:
    """Yield the job's own failed units, and then those of each of its children."""
    yield from (unit for unit, _ in own_failed_units(log, definitions))
    # A redo has also copied the results of some children of its original.
    skipping = (child for stage in log.state.stages.values() for child in stage.skipped_by_children)
    for child in Catalog(log.reader.store).views(dict.fromkeys([*child_ids(log), *skipping])):
        yield from failed_units(child, definitions)


def own_failed_units(log: Log, definitions: Definitions) -> Iterator[tuple[FailedUnit, ev.Place]]:
    """Yield the failed units of a job and its shards in order, each with where it has failed."""
    catalog = Catalog(log.reader.store)
    state = log.state
    standings: dict[UnitName, _Standing] = {}
    failures: dict[UnitName, ev.Failure] = {}
    # The job's own log comes last, since it has the last word on a unit's number.
    for each in (*shards_of(log), log):
        last = _before_the_end(each)
        own = dict(_standings(last, has_ended=state.ending is not None))
        standings |= own
        failures |= _last_failures(_records_named(each, last, own), own)
    failures |= _search(catalog, log, standings.keys() - failures.keys())
    redone = _redone(catalog, log, {*standings})
    order = {name: place for place, name in enumerate(state.stages)}
    masker = shown_job(log, definitions.get(state.task)).masker

    def place_of(name: UnitName) -> tuple[int, str, int]:
        return order.get(name[0], len(order)), name[0], standings[name].number

    for name in sorted(standings, key=place_of):
        failure = failures.get(name)
        given = _input(catalog, definitions, failure.evidence) if failure else None
        place = failure.place if failure else ev.Place(part="unit", stage=name[0], key=name[1])
        # A function may have masked anything, and leaves no sign of that.
        is_in_doubt = is_shortened(given) or bool(state.masking and state.masking.shown)
        unit = FailedUnit(
            job=state.public_id,
            stage=name[0],
            number=standings[name].number,
            key=name[1] if name[1] == str(standings[name].number) else masker.text(name[1], 10_000),
            input=given,
            cause=failure.cause if failure else None,
            error=failure.evidence.detail if failure else _NO_EVIDENCE,
            status="redone" if name in redone else standings[name].status,
            input_shortened=is_in_doubt and digest(given) != place.digest,
        )
        yield unit, place


def has_own_failed_units(log: Log) -> bool:
    """Say whether a job has a unit that is still failed, leaving out its shards and children."""
    return any(_standings(_before_the_end(log), has_ended=log.state.ending is not None))


def _before_the_end(log: Log) -> JobState:
    """Return the state before the ending, which forgets the units that the job had stopped at."""
    state = log.state
    if not (state.ending and state.failures) or state.name == "succeeded":
        return state
    return log.reader.state_at(state.progressed - 1)[0]


def _standings(state: JobState, *, has_ended: bool) -> Iterator[tuple[UnitName, _Standing]]:
    for name, stage in state.stages.items():
        for key, number in stage.skipped.items():
            yield (name, key), _Standing(number, "skipped")
    for failed in state.failed_places.values():
        place = failed.place
        if place.part != "unit" or not failed.failures:
            continue
        known = state.stages.get(place.stage or "")
        if known and place.key in known.early:
            continue
        if status := _status(state, failed, has_ended=has_ended):
            yield _name(place), _Standing(place.unit or 0, status)


def _status(state: JobState, failed: PlaceFailures, *, has_ended: bool) -> str | None:
    """Return a failed unit's status, or None if it has attempts left and may succeed unaided."""
    stage = state.stages.get(failed.place.stage or "")
    is_skipped = stage and failed.place.key in stage.skipped
    is_to_be_skipped = failed.order and failed.order.action in ("skip", "dismiss")
    if failed.fate == "skip" or is_to_be_skipped or (is_skipped and has_ended):
        return "skipped"
    if failed.fate == "raise" or has_ended:
        return "failed"
    if failed.fate:
        return STATUS_OF_VERDICT[failed.fate]
    # A release counts its attempts from none again.
    was_released = failed.second_try or len(failed.failures) > failed.attempts
    return "retrying" if was_released and state.last_fingerprint else None


def _records_named(
    log: Log, state: JobState, wanted: dict[UnitName, _Standing]
) -> Iterator[Record]:
    """Yield, once each, the records with the last failures that the state still knows of."""
    failed = (each for each in state.failed_places.values() if _name(each.place) in wanted)
    return map(log.reader.read, sorted({seq for each in failed for seq in each.failures[-1:]}))


def _last_failures(
    records: Iterable[Record], wanted: Iterable[UnitName]
) -> dict[UnitName, ev.Failure]:
    names = {*wanted}
    failures = (each for record in records for each in ev.failures_in(record.event))
    return {
        _name(each.place): _without_stack(each)
        for each in failures
        if each.place.part == "unit" and _name(each.place) in names
    }


def _without_stack(failure: ev.Failure) -> ev.Failure:
    """Drop a failure's stack and log lines, since thousands of failures are held at once."""
    evidence = failure.evidence.model_copy(update={"stack": "", "frames": [], "logs": []})
    return failure.model_copy(update={"evidence": evidence})


def _search(catalog: Catalog, log: Log, wanted: set[UnitName]) -> dict[UnitName, ev.Failure]:
    """Search the logs for the failures of units that were skipped, dismissed or copied."""
    if not wanted:
        return {}
    state = log.state
    records = log.reader.scan(state, 1, state.seq, holding=[b'"kind":"failure"'])
    found = _last_failures(records, wanted)
    originals = [each.id for each in (state.fork, state.redo) if each]
    for other in (*shards_of(log), *catalog.views(originals)):
        found |= _search(catalog, other, wanted - found.keys())
    return found


def _redone(catalog: Catalog, log: Log, names: set[UnitName]) -> set[UnitName]:
    """Return those units that have an output in a redo of the job, or in a redo of that."""
    found: set[UnitName] = set()
    for redo in catalog.views(log.reader.redos() if names and log.state.ending else ()):
        for name, key in names:
            stage = redo.state.stages.get(name)
            if stage and stage.sealed and key not in stage.skipped:
                found.add((name, key))
        found |= _redone(catalog, redo, names - found)
    return found


def _input(catalog: Catalog, definitions: Definitions, evidence: ev.Evidence) -> Any:
    """Return a failed unit's input. For a delegation, that is the child's arguments."""
    match evidence.error, evidence.input:
        case "ChildFailed", [str(job_id)] | str(job_id):
            for child in (each for each in catalog.views([job_id]) if each.state.parent):
                args, _ = shown_job(child, definitions.get(child.state.task)).arguments()
                return args[0] if len(args) == 1 else args
    return evidence.input


def child_ids(log: Log) -> list[str]:
    """Return the ids of a job's delegated children, in all its stages."""
    names = (name for name, stage in log.state.stages.items() if not stage.sharded)
    return [child for name in names for child in log.children(name)]


def _name(place: ev.Place) -> UnitName:
    return place.stage or "", place.key or ""
