"""Runs the stages that free the worker: `job.review`, `job.sleep` and `job.wait_for`.

They wait for a person's answer, a time or a value. The time at which a sleep or a `wait_for` ends
is the cursor of its first checkpoint, so no resume can move it.
"""

import math
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn

from pydantic import ValidationError

from lazaretto.errors import Rejected, Unverified, UsageError
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model.records import untagged
from lazaretto.sources.base import Entry
from lazaretto.storage.log.sent_values import SentValue, SentValues
from lazaretto.tasks.options import ReviewOptions, StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.buffer import CheckpointBuffer, SourceFacts
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.executors import settle_by_hand
from lazaretto.tasks.units.pending import Pending
from lazaretto.tasks.units.unit_loop import buffer_for
from lazaretto.values.answers import AnswerNotes, Fault, faults_of, form_schema
from lazaretto.values.codec import AS_JSON, Codec


def run_review(run: Run, name: str, payload: Any, caller: Caller, options: ReviewOptions) -> None:
    pending = Pending(name, 1, Entry("1", payload, 1))
    reader = run.log.reader
    run.before_unit(pending.place)
    run.tracker.move(pending.place, options, payload)
    with run.charging(options):
        default = default_of(f'Review "{name}"', caller.codec, options)
        review = run.state.review_of(name)
        if not (review and review.answered):
            _ask(run, name, payload, caller.codec, options)
        data = default
        if not review.timed_out:
            answer = reader.read(review.answered).event
            assert isinstance(answer, ev.Action) and answer.data
            try:
                given = reader.values.read(answer.data, review.answered)
                data, _ = caller.check(pending, caller.codec.decode_given(given))
            except (Rejected, Unverified) as error:
                _ask(run, name, payload, caller.codec, options, error)
        elif options.timeout is None:  # a deploy has taken it away
            _ask(run, name, payload, caller.codec, options)
    buffer = buffer_for(run, name, options, SourceFacts("step", 1))
    buffer.add_copy(1, "1", data)
    buffer.finish_stage()


def default_of(subject: str, codec: Codec, options: ReviewOptions) -> Any:
    """Return the `default=` of a review or a wait as JSON data, if it has a timeout."""
    if (options.timeout is None) == ("default" in options.model_fields_set):
        raise UsageError(f"{subject} needs timeout= and default= together, or neither.")
    try:
        return codec.encode(options.default) if options.timeout else None
    except Rejected as error:
        raise Rejected(f"The default of {subject[0].lower()}{subject[1:]} is {error}") from None


def _ask(
    run: Run,
    name: str,
    payload: Any,
    codec: Codec,
    options: ReviewOptions,
    refusal: Rejected | Unverified | None = None,
) -> NoReturn:
    reader = run.log.reader
    review = run.state.review_of(name)
    asked = reader.read(review.asked).event if review else None
    if isinstance(asked, ev.Waiting) and asked.question:  # somebody may be looking at that one
        stored = asked.question.payload
    else:
        try:
            stored = reader.values.keep(AS_JSON.encode(payload))
        except Rejected as error:
            raise Rejected(f'The payload of review "{name}" is {error}') from None
    wait = ev.Wait(why=f'review "{name}" needs an answer', seconds=options.timeout, review=name)
    schema = codec.schema()
    for_forms = form_schema(codec.annotation) if schema else None
    notes = AnswerNotes(
        answer_schema=schema,
        form_schema=None if for_forms == schema else for_forms,
        has_default=options.timeout is not None,
        default=untagged(default_of(f'Review "{name}"', codec, options)),
        refused_answer=review.answered if review and refusal else 0,
        faults=_faults(refusal) if refusal else [],
    )
    refused = _sentence(refusal, notes.faults) if refusal else ""
    question = ev.Question(payload=stored, shape=notes.to_shape(), refused=refused)
    run.suspend(ev.Waiting(wait=wait, question=question))


def _faults(refusal: Rejected | Unverified) -> list[Fault]:
    cause = refusal.__context__
    if isinstance(refusal, Unverified):
        why = f": {cause}" if refusal.__cause__ and str(cause) else "."
        return [Fault(text=storable(f"The job's own check rejected this answer{why}"))]
    # The refusal's own text has only the first of these.
    if isinstance(cause, ValidationError):
        return faults_of(cause)
    return [Fault(text=storable(f"The answer is refused: {refusal}"))]


def _sentence(refusal: Rejected | Unverified, faults: list[Fault]) -> str:
    others = (f"{'.'.join(map(str, each.path))}: {each.text}" for each in faults[1:])
    return ". Also ".join([f"The answer is refused: {refusal}", *(o.rstrip(".") for o in others)])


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
    buffer.finish_stage()


def run_wait(run: Run, name: str, caller: Caller, options: ReviewOptions) -> None:
    buffer = buffer_for(run, name, options, SourceFacts("wait", 1))
    pending = Pending(name, 1, Entry("1", (), buffer.cursor))
    if settle_by_hand(run, caller, pending, buffer, options):
        buffer.finish_stage()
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
    buffer.finish_stage()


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
