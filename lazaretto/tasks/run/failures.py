"""Gathering the evidence of an exception, and asking the rules what it means."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from lazaretto import errors
from lazaretto.evidence import stacks
from lazaretto.evidence.masking import Masker, storable
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.fingerprint import fingerprint
from lazaretto.model.position import InStep, Position
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import Governance, Shared
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.unit import Declaration, audit_of, usd_in


class CallFacts(NamedTuple):
    """What the unit loop knows of a call that has failed, beyond its exception."""

    # What it, and any that failed beside it, have spent, decided and accessed.
    declarations: Sequence[Declaration] = ()
    # How long it took, where it had no position of its own by which to measure that.
    seconds: float | None = None
    # It was given a `setup=` value that had not been made just for it.
    on_old_setup: bool = False
    # The inner step that its error came from.
    step: InStep | None = None


class FailureReporter:
    """Turns an exception in a run into the record that would end that run."""

    def __init__(
        self, log: Log, hooks: Hooks, masker: Masker, governance: Governance | None
    ) -> None:
        self._log = log
        self._hooks = hooks
        self._masker = masker
        self._governance = governance

    def record_for(
        self, error: BaseException, position: Position, options: Shared, call: CallFacts
    ) -> tuple[ev.Event | errors.CorruptLog, str]:
        """The record, and the fingerprint that the error has even if it uses no attempt."""
        state = self._log.state
        position = position.in_step(call.step)
        # The stage's `transient=` does not apply to an inner step that is not idempotent.
        transient = () if call.step and call.step.once else options.transient
        deciding = rules.deciding_member(state, error, transient)
        if isinstance(deciding, errors.CorruptLog):
            return deciding, ""
        evidence = self._evidence(error, deciding, position)
        if call.seconds is not None:
            evidence = evidence.model_copy(update={"seconds": round(call.seconds, 3)})
        raised = rules.Raised(
            error=error,
            deciding=deciding,
            message=self._masker.text(_message(deciding), 2000),
            evidence=evidence,
            position=position,
            transient=transient,
            at_shutdown=self._hooks.stopping(),
            on_old_setup=call.on_old_setup,
        )
        event = rules.exception_raised(state, raised, random.random())
        if call.declarations:
            audit = audit_of(call.declarations, self._governance)
            event = event.model_copy(update={"usd": usd_in(call.declarations) or 0, "audit": audit})
        return event, fingerprint(state.task, position.place, "exception", evidence)

    def _evidence(
        self, error: BaseException, deciding: BaseException, position: Position
    ) -> ev.Evidence:
        if isinstance(deciding, errors.UnknownEncoding):
            self._masker.preview(deciding.line)
        stack = stacks.of_exception(error, deciding)
        others = [_described(each) for each in rules.members_of(error) if each is not deciding]
        message = _described(deciding)
        if others:
            message += f" (with {len(others)} more in its group: {'; '.join(others[:10])})"
        code = deciding.code if isinstance(deciding, SystemExit) else None
        unverified = deciding if isinstance(deciding, errors.Unverified) else None
        evidence = ev.Evidence(
            detail=self._masker.text(message, 1000),
            error=type(deciding).__name__,
            exit_code=code if isinstance(code, int) else None,
            stack=self._masker.text(stack.text, 10_000) if stack.frames else "",
            frames=[*map(storable, stack.frames)],
            input=position.input,
            output=self._masker.preview(unverified.output) if unverified else None,
        )
        return self._hooks.complete(evidence)


def _described(error: BaseException) -> str:
    name = type(error).__name__
    message = _message(error)
    if isinstance(error, errors.LazarettoError | errors.TimedOut | errors.OutcomeUnknown):
        return message
    return f"{name}: {message}" if message else name


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"
