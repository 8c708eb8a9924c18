"""Checking a patch, an output or an answer before it is recorded."""

from collections.abc import Sequence
from typing import Any

from lazaretto.errors import Refused, Rejected
from lazaretto.evidence.masking import pasted_from
from lazaretto.model import events as ev
from lazaretto.quarantine.dry_run import Checked, DryRun
from lazaretto.quarantine.replay import in_child
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definition, Definitions
from lazaretto.values.answers import AnswerNotes, Fault
from lazaretto.values.codec import Codec

CHECK_SECONDS = 15


class AnswerRefused(Refused):
    """A review's type or its `verify` does not take the answer, for each of `faults`."""

    def __init__(self, text: str, faults: Sequence[Fault] = ()) -> None:
        super().__init__(text)
        self.faults = faults


def with_value(
    definitions: Definitions,
    log: Log,
    action: ev.Action,
    value: Any,
    dry_run: bool,
    shown: Any = None,
) -> tuple[ev.Action, bool]:
    """`action` with `value` as its data, and whether the job's own code has checked that.

    `shown` is the evidence, masked and shortened, from which the value may have been copied.
    """
    try:
        stored = ev.Stored(value=Codec.encode_given(value))
    except Rejected as error:
        raise Refused(f"The value is {error}") from None
    checked = False
    # Only the unit's own function could come to an inner step, and that must not run here.
    is_for_step = action.action == "supply" and any(map(log.state.supplies_step, action.places))
    if (definition := definitions.get(log.state.task)) and not is_for_step:
        checked = _check(definition, log, action.model_copy(update={"data": stored}))
    # A patch that was checked has been compared with the real item, which tells for certain.
    if not (checked and action.action == "patch") and (why := pasted_from(shown, stored.value)):
        raise Refused(f"The value is refused: {why}")
    stored = stored if dry_run else log.reader.values.keep(stored.value)
    return action.model_copy(update={"data": stored}), checked


def _check(definition: Definition, log: Log, action: ev.Action) -> bool:
    """Refuse a value that a worker would. False if that cannot be told from here.

    It runs the job's code, which must not be able to end or hang this process.
    """
    assert action.place
    dry_run = DryRun(definition, log, action.place)
    outcome = in_child(dry_run, lambda: dry_run.check(action), seconds=CHECK_SECONDS)
    if isinstance(outcome, Checked):
        if faults := AnswerNotes.from_shape(outcome.shape).faults:
            raise AnswerRefused(outcome.refusal, faults)
        if outcome.refusal:
            raise Refused(outcome.refusal)
        return outcome.passed
    if outcome.place and outcome.place.id == action.place.id:
        error = Refused(
            f"The check of the value did not finish. {outcome.detail} Nothing was recorded."
        )
        error.add_note("To leave the check to a worker, give the command without -A.")
        raise error
    return False
