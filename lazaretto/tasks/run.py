"""One run of a job function, from a claim to the moment that it gives the job up."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from celery.exceptions import WorkerShutdown, WorkerTerminate

from lazaretto import errors
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.model.summary import progress
from lazaretto.storage.log import Log
from lazaretto.tasks import stacks
from lazaretto.tasks.masking import Masker
from lazaretto.tasks.options import JobOptions, Shared
from lazaretto.tasks.witness import Scene, Witness

NO_INPUT = object()
_ASSUMED_UNITS = 1000

# The first that matches gives the cause, and whether another attempt would be in vain.
_CAUSES: list[tuple[type[BaseException], ev.Cause, bool]] = [
    (errors.Poison, "exception", True),
    (errors.UsageError, "exception", True),
    (errors.Rejected, "rejected", True),
    (errors.Unverified, "rejected", False),
    (errors.SourceChanged, "source_changed", True),
    (MemoryError, "out_of_memory", False),
    (SystemExit, "exit", False),
    (BaseException, "exception", False),
]
_NOT_OURS_TO_CATCH = (KeyboardInterrupt, WorkerShutdown, WorkerTerminate)


class Suspended(BaseException):
    """Unwinds the job function. Not an `Exception`, so that the job cannot catch it by accident."""


class Run:
    def __init__(
        self, log: Log, options: JobOptions, backoff: float, witness: Witness, masker: Masker
    ) -> None:
        self.log, self.options, self.witness = log, options, witness
        self._backoff, self._masker = backoff, masker
        self._claim = log.state.since
        self.show_progress()
        self._stray = self.state.failed_in is not None
        self.suspended = False
        # Written only once the job function has unwound, so that its `finally` blocks
        # never overlap the next run.
        self.last_word: ev.Event | errors.CorruptLog | None = None
        self.error: BaseException | None = None
        self.scene = Scene(place=ev.Place(part="code"), policy=options.policy(backoff))

    @property
    def state(self) -> JobState:
        return self.log.state

    @property
    def owns(self) -> bool:
        return self.state.phase == "running" and self.state.since == self._claim

    def append(self, event: ev.Event) -> None:
        """Add to the log, or unwind if the job is no longer ours."""
        self.go_on()
        if not self.log.update(lambda _: event if self.owns else None):
            self.suspend(None)

    def suspend(self, last_word: ev.Event | errors.CorruptLog | None) -> NoReturn:
        if not self.suspended:
            self.suspended, self.last_word = True, last_word
        raise Suspended

    def go_on(self) -> None:
        """Unwind again if the job's code has swallowed a suspension."""
        if self.suspended:
            raise Suspended

    def show_progress(self, stage: str | None = None, total: int | None = None) -> None:
        """Count what the log holds; `stage` may be one that has no checkpoint yet."""
        self._progress = progress(self.state, stage, total)

    def before_unit(self, place: ev.Place) -> None:
        if why := self.witness.interruption(place):
            self.suspend(ev.Released(why=why))

    def move(self, place: ev.Place, options: Shared, item: object = NO_INPUT) -> None:
        """Say where the run is, before it does anything there."""
        self.go_on()
        # Until a source's size is known, its first few rows would make any share look large.
        units = self._progress.total or max(self._progress.done, _ASSUMED_UNITS)
        policy = options.policy(self._backoff, units)
        self._stray = self._stray and place.stage != self.state.failed_in
        in_unit = place.part == "unit"
        shown = None if item is NO_INPUT else self._masker.preview(item)
        if self.state.suspect and place.part in ("unit", "setup", "source"):
            self.append(ev.Intent(place=place, policy=policy, input=shown))
        self.scene = Scene(
            place=place,
            policy=policy,
            seq=self.state.seq,
            input=shown,
            strayed=bool(place.stage) and self._stray,
            timeout=options.unit_timeout if in_unit else None,
            memory=options.unit_memory if in_unit else None,
            progress=self._progress,
        )
        self.witness.enter(self.scene)

    @contextmanager
    def at(self, place: ev.Place, options: Shared, item: object = NO_INPUT) -> Iterator[None]:
        """Charge whatever goes wrong in the block to `place`."""
        self.move(place, options, item)
        with self.charging(options):
            yield

    @contextmanager
    def charging(self, options: Shared) -> Iterator[None]:
        """Charge whatever goes wrong in the block to where the run then is."""
        try:
            yield
        except (Suspended, *_NOT_OURS_TO_CATCH):
            raise
        except BaseException as error:
            self.go_on()
            self.error = error
            self.suspend(self._verdict(error, options))

    def attempt(self, work: Callable[[], ev.Event]) -> None:
        """Do `work` as the job's own code. Afterwards `last_word` says how the run ended."""
        place = ev.Place(part="delivery" if self.state.ending else "code")
        with suppress(Suspended), self.at(place, self.options):
            self.suspend(work())

    def conclude(self) -> None:
        """Write the last word, unless the job is no longer ours."""
        word = self.last_word
        if isinstance(word, errors.CorruptLog):
            self.log.park_damaged(word)
        else:
            self.log.update(lambda _: word if self.owns else None)

    def _verdict(self, error: BaseException, options: Shared) -> ev.Event | errors.CorruptLog:
        if isinstance(error, errors.CorruptLog):
            return error
        if isinstance(error, errors.Fail):
            return ev.Ended(outcome="failed", why=self._masker.text(_message(error), 2000))
        if isinstance(error, errors.UnitFailed) and self.scene.place.part == "code":
            return ev.Ended(
                outcome="failed", why=self._masker.text(str(error), 2000), unit_failed=True
            )
        if self.witness.stopping() and rules.shutdowns_are_free(self.state):
            return ev.Released(why=f"{type(error).__name__} while the worker shut down")
        place, policy, evidence = self.scene.place, self.scene.policy, self._evidence(error)
        if isinstance(error, errors.RetryLater):
            return rules.put_off(self.state, place, evidence, policy, error.after, random.random())
        cause, hopeless = next((c, h) for kind, c, h in _CAUSES if isinstance(error, kind))
        outage = isinstance(error, errors.Unavailable) and not isinstance(error, errors.ConfigError)
        if outage or (isinstance(error, options.transient) and not hopeless):
            return rules.put_off(self.state, place, evidence, policy, None, random.random())
        luck = random.random()
        return rules.charge(
            self.state,
            place,
            cause,
            evidence,
            policy,
            luck,
            hopeless=hopeless,
            strayed=self.scene.strayed,
        )

    def _evidence(self, error: BaseException) -> ev.Evidence:
        stack, name, message = stacks.of_exception(error), type(error).__name__, _message(error)
        if not isinstance(error, errors.LazarettoError):
            message = f"{name}: {message}" if message else name
        code = error.code if isinstance(error, SystemExit) else None
        evidence = ev.Evidence(
            detail=self._masker.text(message, 1000),
            error=name,
            exit_code=code if isinstance(code, int) else None,
            stack=self._masker.text(stack.text, 10_000) if stack.frames else "",
            frames=[self._masker.text(frame) for frame in stack.frames],
            input=self.scene.input,
        )
        if isinstance(error, errors.Unverified):
            evidence = evidence.model_copy(update={"output": self._masker.preview(error.output)})
        return self.witness.complete(evidence)


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its message cannot be shown)"
