"""`job.review`: a step whose output comes from a person."""

from typing import Any, NoReturn

from pydantic import ValidationError

from lazaretto.errors import Rejected, Unverified, UsageError
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model.tagged import untagged
from lazaretto.sources.entry import Entry
from lazaretto.tasks.options import ReviewOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.buffer import SourceFacts
from lazaretto.tasks.units.calling import Caller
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
    buffer.seal()


def default_of(subject: str, codec: Codec, options: ReviewOptions) -> Any:
    """As JSON data."""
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
