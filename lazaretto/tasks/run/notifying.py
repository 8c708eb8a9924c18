"""Sending the `unit_failed` signal for each failure that uses an attempt."""

from lazaretto.model.events import Failure
from lazaretto.signals import unit_failed
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.unit import Unit


def send_unit_failed(log: Log, failure: Failure, error: BaseException | None = None) -> None:
    """For a failure that has just been added to `log`, and for those beside it."""
    state = log.state
    for each in (failure, *failure.beside) if unit_failed.receivers else ():
        place = each.place
        if place.part != "unit" or not (place.stage and place.unit and place.key is not None):
            continue
        failed = state.failures_at(place)
        job = Log(log.reader.store, state.public_id, "").view().state if state.is_shard else state
        edition = failed.patched or job.restarts.get(place.stage, 0)
        unit = Unit(state.public_id, place.stage, place.unit, place.key, failed.attempts, edition)
        unit_failed.send(sender=state.task, unit=unit, cause=each.cause, exception=error)
