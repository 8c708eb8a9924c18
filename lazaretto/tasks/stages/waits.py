"""`job.sleep` and `job.wait_for`: stages that free the worker until a time, or until a value comes.

The time at which one ends is the cursor of its first checkpoint, so no resume can move it.
"""

import math
from datetime import UTC, datetime, timedelta
from typing import Any

from lazaretto.errors import Rejected, Unverified, UsageError
from lazaretto.model import events as ev
from lazaretto.sources.entry import Entry
from lazaretto.storage.log.sent_values import SentValue, SentValues
from lazaretto.tasks.options import ReviewOptions, StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.stages.review import default_of
from lazaretto.tasks.units.buffer import CheckpointBuffer, SourceFacts
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.direct_calls import settle
from lazaretto.tasks.units.pending import Pending
from lazaretto.tasks.units.unit_loop import buffer_for


def run_sleep(run: Run, name: str, until: object, options: StageOptions) -> None:
    buffer = buffer_for(run, name, options, SourceFacts("sleep", 1))
    place = ev.Place(part="source", stage=name, unit=1)
    run.before_unit(place)
    with run.at(place, options):
        end = _end_of(run, buffer, name, until)
    if (left := _seconds_until(run, end)) > 0:
        wait = ev.Wait(why=f'it sleeps in stage "{name}"', seconds=left)
        run.suspend(ev.Waiting(wait=wait, stage=name))
    buffer.add_copy(1, "1", None)
    buffer.seal()


def run_wait(run: Run, name: str, caller: Caller, options: ReviewOptions) -> None:
    buffer = buffer_for(run, name, options, SourceFacts("wait", 1))
    pending = Pending(name, 1, Entry("1", (), buffer.cursor), alone=True)
    order = run.state.failures_at(pending.place).order
    if order and order.action in ("supply", "skip"):
        buffer.add_call(settle(run, caller, pending, options))
        buffer.seal()
        return
    run.before_unit(pending.place)
    with run.at(pending.place, options):
        default = default_of(f'Stage "{name}"', caller.codec, options)
        sent = _await_value(run, buffer, name, options)
        if sent.timed_out and options.timeout is None:
            raise Rejected(
                f'The wait for "{name}" has timed out, but the code no longer has its default=. '
                "Put timeout= and default= back and retry, or supply a value."
            )
        run.tracker.move(pending.place, options, sent.value)
        data = default if sent.timed_out else _checked(caller, pending, sent.value)
    buffer.add_copy(1, "1", data)
    buffer.seal()


def _await_value(
    run: Run, buffer: CheckpointBuffer, name: str, options: ReviewOptions
) -> SentValue:
    values = SentValues(run.log.reader)
    if sent := values.get(name):
        return sent
    left = None
    if options.timeout:
        left = _seconds_until(run, _end_of(run, buffer, name, options.timeout))
    if left is None or left > 0:
        wait = ev.Wait(why=f'it waits for a value to be sent for "{name}"', seconds=left, sent=name)
        run.suspend(ev.Waiting(wait=wait, stage=name))
    return values.offer(SentValue(name=name, who=run.log.by, at=datetime.now(UTC), timed_out=True))


def _checked(caller: Caller, pending: Pending, data: Any) -> Any:
    try:
        return caller.check(pending, caller.codec.decode(data, strict=False))[0]
    except (Rejected, Unverified) as error:
        raise Rejected(
            f"The value that was sent is refused: {str(error).rstrip('.')}. Supply another, or "
            "change the job and retry."
        ) from None


def _end_of(run: Run, buffer: CheckpointBuffer, name: str, until: object) -> datetime:
    if not buffer.cursor:
        buffer.move_cursor(0, _as_time(name, until, run.hooks.clock.date()).isoformat())
        run.checkpoints.save(buffer.take())
    return datetime.fromisoformat(buffer.cursor)


def _as_time(name: str, until: object, now: datetime) -> datetime:
    if isinstance(until, datetime) and until.utcoffset() is None:
        raise UsageError(
            f'Stage "{name}" was given a time with no zone, which workers could read differently. '
            "Give it tzinfo=, as datetime.now(UTC) has."
        )
    try:
        if isinstance(until, datetime):
            return until.astimezone(UTC)
        if isinstance(until, timedelta):
            return now + until
        if isinstance(until, int | float) and not isinstance(until, bool) and math.isfinite(until):
            return now + timedelta(seconds=until)
    except OverflowError:
        raise UsageError(f'Stage "{name}" would end outside the years 1 to 9999.') from None
    raise UsageError(f'Stage "{name}" needs seconds, a timedelta or a datetime, not {until!r:.80}.')


def _seconds_until(run: Run, end: datetime) -> float:
    return math.ceil((end - run.hooks.clock.date()).total_seconds() * 1000) / 1000
