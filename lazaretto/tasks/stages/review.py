"""`job.review`: a step whose output comes from a person."""

from typing import Any, NoReturn

from lazaretto.errors import Rejected, Unverified, UsageError
from lazaretto.model import events as ev
from lazaretto.sources.entry import Entry
from lazaretto.tasks.options import ReviewOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.buffer import SourceFacts
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.pending import Pending
from lazaretto.tasks.units.unit_loop import buffer_for
from lazaretto.values.codec import Codec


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
                _ask(run, name, payload, caller.codec, options, f"The answer is refused: {error}")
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
    run: Run, name: str, payload: Any, codec: Codec, options: ReviewOptions, refused: str = ""
) -> NoReturn:
    reader = run.log.reader
    review = run.state.review_of(name)
    asked = reader.read(review.asked).event if review else None
    if isinstance(asked, ev.Waiting) and asked.question:  # somebody may be looking at that one
        stored = asked.question.payload
    else:
        try:
            stored = reader.values.keep(Codec().encode(payload))
        except Rejected as error:
            raise Rejected(f'The payload of review "{name}" is {error}') from None
    wait = ev.Wait(why=f'review "{name}" needs an answer', seconds=options.timeout, review=name)
    question = ev.Question(payload=stored, shape=codec.schema(), refused=refused)
    run.suspend(ev.Waiting(wait=wait, question=question))
