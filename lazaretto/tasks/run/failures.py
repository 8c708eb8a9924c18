"""From an exception in a run to the record that says what it means."""

import random

from lazaretto import errors
from lazaretto.evidence import stacks
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import JobOptions, Shared
from lazaretto.tasks.run.hooks import Hooks, Position
from lazaretto.tasks.unit import Declaration, Unit, audit_of, usd_in

# The first that matches gives the cause, and whether another attempt would be in vain.
_CAUSES: list[tuple[type[BaseException], ev.Cause, bool]] = [
    (errors.Poison, "exception", True),
    (errors.UsageError, "exception", True),
    (errors.ChildFailed, "exception", True),
    (errors.Rejected, "rejected", True),
    (errors.Unverified, "rejected", False),
    (errors.SourceChanged, "source_changed", True),
    (MemoryError, "out_of_memory", False),
    (SystemExit, "exit", False),
    (BaseException, "exception", False),
]


class Judge:
    def __init__(self, log: Log, options: JobOptions, hooks: Hooks, masker: Masker) -> None:
        self._log, self._governance = log, options.governance
        self._hooks, self._masker = hooks, masker
        # How long the call that has failed took, where no scene has measured that.
        self.seconds: float | None = None
        # Whether that call was given a `setup=` value that had not been made just for it.
        self.had_used_setup = False
        self._wasted: list[Declaration] = []

    def is_put_off(self, error: BaseException | None, options: Shared) -> bool:
        """Whether `error` is an outage or the like, which uses no attempt."""
        if isinstance(error, BaseExceptionGroup):
            if isinstance(error, options.transient):  # as it is under `transient=Exception`
                return not any(_is_final(each) for each in _members(error))
            return all(self.is_put_off(each, options) for each in _members(error))
        if isinstance(error, errors.Unavailable) and not isinstance(error, errors.ConfigError):
            return not rules.mid_effect(self._log.state)
        transient = isinstance(error, options.transient) and not _is_final(error)
        return transient or isinstance(error, errors.RetryLater)

    def waste(self, unit: Unit, error: BaseException | None, options: Shared | None) -> None:
        """Account for a call that failed. With `options` it was really made, at their cost."""
        self._wasted += unit._declarations
        declared = options.cost.usd if options and not self.is_put_off(error, options) else None
        if declared and usd_in(unit._declarations) is None:
            self._wasted.append(declared * len(unit.batch))

    def verdict(
        self, error: BaseException, position: Position, options: Shared
    ) -> ev.Event | errors.CorruptLog:
        deciding = min(_members(error), key=lambda each: self._rank(each, options))
        if isinstance(deciding, errors.CorruptLog):
            return deciding
        event = self._event(error, deciding, position, options)
        if not self._wasted:
            return event
        audit = audit_of(self._wasted, self._governance)
        return event.model_copy(update={"usd": usd_in(self._wasted) or 0, "audit": audit})

    def _rank(self, error: BaseException, options: Shared) -> tuple[int, float, str]:
        """Of a group's members the gravest decides. Which task failed first plays no part."""
        gravity = (
            isinstance(error, errors.CorruptLog),
            isinstance(error, errors.Fail),
            _is_final(error),
            not self.is_put_off(error, options),
            True,
        )
        after = error.after if isinstance(error, errors.RetryLater) else None
        return gravity.index(True), -(after or 0), type(error).__name__

    def _event(
        self, raised: BaseException, error: BaseException, position: Position, options: Shared
    ) -> ev.Ended | ev.Requeued | ev.Waiting | ev.Failure:
        """`error` is what was `raised`, or the member of that group which decides."""
        state, place, policy = self._log.state, position.place, position.policy
        uncaught = isinstance(error, errors.UnitFailed) and place.part == "code"
        if uncaught or isinstance(error, errors.Fail):
            why = self._masker.text(_message(error), 2000)
            return ev.Ended(outcome="failed", why=why, unit_failed=uncaught, stage=place.stage)
        if self._hooks.stopping() and rules.shutdowns_are_free(state):
            return ev.Requeued(why=f"{type(error).__name__} while the worker shut down")
        evidence, luck = self._evidence(raised, error, position), random.random()
        if self.is_put_off(raised, options):
            after = error.after if isinstance(error, errors.RetryLater) else None
            return rules.put_off(state, place, evidence, policy, after, luck)
        cause, hopeless = next((c, h) for kind, c, h in _CAUSES if isinstance(error, kind))
        if isinstance(error, errors.ChildFailed):
            policy = policy.model_copy(update={"on_poison": "raise"})
        if not hopeless and self._setup_is_in_doubt(place, policy, evidence):
            why = f"{place} failed ({evidence.detail}), and is run again on a new setup= value"
            split, last = state.split, place.unit or 0
            if split and split.stage == place.stage:  # the units that failed beside it
                last = max(last, split.last or 0)
            return ev.Requeued(why=why, split=place.model_copy(update={"last": last}))
        return rules.charge(
            state, place, cause, evidence, policy, luck, hopeless=hopeless, strayed=position.strayed
        )

    def _setup_is_in_doubt(self, place: ev.Place, policy: ev.Policy, found: ev.Evidence) -> bool:
        """With one attempt in all, there is no last one before which to make the value anew."""
        state = self._log.state
        if not (self.had_used_setup and policy.max_attempts == 1) or place.last:
            return False
        if (
            rules.mid_effect(state)
            or state.failures_at(place).failures
            or state.must_run_alone(place)
        ):
            return False
        return rules.may_blame_setup(state, place, policy, found.detail)

    def _evidence(
        self, raised: BaseException, error: BaseException, position: Position
    ) -> ev.Evidence:
        stack, name = stacks.of_exception(raised, error), type(error).__name__
        others = [_described(each) for each in _members(raised) if each is not error]
        message = _described(error)
        if others:
            message += f" (with {len(others)} more in its group: {'; '.join(others[:10])})"
        code = error.code if isinstance(error, SystemExit) else None
        evidence = ev.Evidence(
            detail=self._masker.text(message, 1000),
            error=name,
            exit_code=code if isinstance(code, int) else None,
            stack=self._masker.text(stack.text, 10_000) if stack.frames else "",
            frames=[self._masker.text(frame) for frame in stack.frames],
            input=position.input,
        )
        if isinstance(error, errors.Unverified):
            evidence = evidence.model_copy(update={"output": self._masker.preview(error.output)})
        evidence = self._hooks.complete(evidence)
        if self.seconds is None:
            return evidence
        return evidence.model_copy(update={"seconds": round(self.seconds, 3)})


def _members(error: BaseException) -> list[BaseException]:
    """Those of an exception group, such as a `TaskGroup` raises, however nested."""
    if isinstance(error, BaseExceptionGroup):
        return [member for each in error.exceptions for member in _members(each)]
    return [error]


def _is_final(error: BaseException) -> bool:
    hopeless = next((h for kind, _, h in _CAUSES if isinstance(error, kind)), False)
    return hopeless or isinstance(error, errors.Fail)


def _described(error: BaseException) -> str:
    name, message = type(error).__name__, _message(error)
    if isinstance(error, errors.LazarettoError):
        return message
    return f"{name}: {message}" if message else name


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"
