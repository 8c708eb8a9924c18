"""Admitting a stage's calls under its limits."""

import logging
import math
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from numbers import Real

from lazaretto.errors import RetryLater, Unavailable, UsageError
from lazaretto.model import rules
from lazaretto.model.limits import Bounds, Delay, LimitState, Setting, per_second
from lazaretto.storage.limits import T, Update
from lazaretto.tasks.options import Limit, StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.pending import UnitCall

# How often the users of a limit, between them, look for an operator's change and for the dead.
_READ_SETTING_EVERY = 5.0
_CHECK_HOLDERS_EVERY = 0.5
_LONGEST_SILENCE = 1.0
# Nobody knows when a permit will come. After waiting so long, the worker is freed for as long.
_PATIENCE = 10.0
_DAY = 86400

logger = logging.getLogger("lazaretto")


class Gate:
    """One stage's use of its limits in one run. Only the thread that runs the job uses it.

    Attributes:
        is_paused: whether a limit was waiting for its probe, when it was last asked.
    """

    def __init__(self, run: Run, options: StageOptions) -> None:
        self.is_paused = False
        self._run = run
        self._options = options
        self._clock = run.hooks.clock
        self._shared = run.hooks.limits
        self._names = [limit.name for limit in options.limit]
        self._id = uuid.uuid4().hex[:12]
        self._user = run.hooks.limit_user(run.state)
        self._has_joined = False
        self._counts_calls = False
        # Pauses, and what came of probes, that the limits have not been told of.
        self._news: list[Update[None]] = []
        # The last refusal, when it ends, and since when calls have been refused.
        self._delay: Delay | None = None
        self._ask_at = 0.0
        self._refused_since = math.inf

    def weigh(self, call: UnitCall, items: list[object]) -> None:
        """Give the call its weights or, if the job's `weight=` goes wrong, its error."""
        with call:
            call.weights = [_weight(limit, items) for limit in self._options.limit]

    def ask(self, call: UnitCall) -> Delay | None:
        """Admit the call, which must then start at once, or say why not."""
        now = self._clock.now()
        if self._delay and now < self._ask_at:
            return self._delay._replace(ask_in=self._ask_at - now)
        try:
            delay = self._try_to_admit(call)
        except Unavailable as error:
            if not (self._delay and self._delay.limit is None):
                logger.warning("Job %s waits for its limit. %s", self._run.state.id, error)
            delay = Delay(_LONGEST_SILENCE / 2)
        self._refused_since = min(self._refused_since, now) if delay else math.inf
        if delay and delay.limit and not delay.seconds and now - self._refused_since > _PATIENCE:
            delay = delay._replace(seconds=_PATIENCE)
        if delay:
            delay = delay._replace(ask_in=min(delay.ask_in, _LONGEST_SILENCE))
            self._ask_at = now + delay.ask_in
        self._delay = delay
        return delay

    def _try_to_admit(self, call: UnitCall) -> Delay | None:
        settings: dict[str, Setting | None] = {}
        while True:
            answer = self._change(partial(self._decide, call, settings))
            if not isinstance(answer, str):
                break
            settings[answer] = self._read_setting(answer)
        if isinstance(answer, Delay):
            return answer
        call.pauses = answer
        self._user.calls += 1
        return None

    def _decide(
        self,
        call: UnitCall,
        settings: dict[str, Setting | None],
        states: list[LimitState],
        now: float,
    ) -> list[int] | Delay | str:
        """Each limit's pause if the call is admitted; a delay; or whose setting to read first."""
        for state in states:
            read_at = state.setting_read_at
            if state.name in settings:
                if read_at is None and not settings[state.name]:
                    raise Unavailable("The limit's settings cannot be read from the store.")
                state.take_setting(settings[state.name], now)
            elif read_at is None or now - read_at > _READ_SETTING_EVERY:
                return state.name
            self._free_permits_of_the_dead(state, now)
        self.is_paused = any(state.pause for state in states)
        self._counts_calls = any(state.concurrent for state in states)
        delays = [state.delay(self._id, now, was_put_off=call.was_put_off) for state in states]
        if delay := max(filter(None, delays), key=lambda each: each.seconds, default=None):
            for state in states:
                state.wait(self._id, now, min(delay.ask_in, _LONGEST_SILENCE))
            return delay
        for state, weight in zip(states, call.weights, strict=True):
            state.admit(self._id, now, weight)
        return [state.pause for state in states]

    def _read_setting(self, name: str) -> Setting | None:
        with suppress(Unavailable):
            return self._shared.setting(name)
        return None

    def _free_permits_of_the_dead(self, state: LimitState, now: float) -> None:
        if now - state.holders_checked_at > _CHECK_HOLDERS_EVERY and state.concurrent:
            state.holders_checked_at = now
            for user_id, user in [*state.users.items()]:
                if user.calls and user_id != self._id and self._shared.has_ended(user):
                    state.leave(user_id)

    def ended(self, calls: list[UnitCall]) -> None:
        """Give their permits back, and pause or reopen the limits as their outcomes say."""
        for call in calls:
            if call.pauses:
                self._user.calls -= 1
                self._note_outcome(call)
        self._ask_at = 0
        if self._news or self._counts_calls:
            with suppress(Unavailable):  # the next ask tells them
                self._change(lambda states, now: None)

    def _note_outcome(self, call: UnitCall) -> None:
        state = self._run.state
        transient = self._options.transient
        error = call.error and rules.deciding_member(state, call.error, transient)
        if (
            isinstance(error, RetryLater)
            and error.after is not None
            and not error.alone
            # A wait that is refused to its own unit must not hold up other jobs.
            and error.after <= rules.patience_left(state, call.place, self._options.retry_for)
        ):
            why = self._run.masker.text(str(error), 200) or "a unit has raised RetryLater"
            self._news.append(partial(_pause, error.after, why))
            self.is_paused = True
        elif any(call.pauses):
            went_well = error is None or not rules.may_be_outage(error)
            self._news.append(partial(_probed, call.pauses, went_well))

    def close(self) -> None:
        """The stage is being left, and none of its calls is under way."""
        self._user.calls = 0

        def leave(states: list[LimitState], now: float) -> None:
            for state in states:
                state.leave(self._id)

        if self._has_joined:
            with suppress(Unavailable):  # others will find that the run has ended
                self._change(leave)

    def _change(self, update: Update[T]) -> T:
        def with_our_news(states: list[LimitState], now: float) -> T:
            for state, limit in zip(states, self._options.limit, strict=True):
                state.join(
                    self._id, self._user, Bounds(rate=limit.rate, concurrent=limit.concurrent)
                )
            for tell in self._news:
                tell(states, now)
            return update(states, now)

        self._has_joined = True
        result = self._shared.change(self._names, with_our_news)
        self._news = []
        return result


def _pause(seconds: float, why: str, states: list[LimitState], now: float) -> None:
    for state in states:
        state.pause_for(seconds, why, now)


def _probed(pauses: Sequence[int], went_well: bool, states: list[LimitState], now: float) -> None:
    for state, pause in zip(states, pauses, strict=True):
        state.probed(pause, went_well=went_well)


def _weight(limit: Limit, items: list[object]) -> float:
    weigh: Callable[[object], object] | None = limit.weight
    if not weigh:
        return 1
    total = 0.0
    for weight in map(weigh, items):
        if not isinstance(weight, Real | Decimal) or not 0 <= float(weight) < math.inf:
            raise UsageError(
                f'weight= of the limit "{limit.name}" must return a finite number from 0 up, '
                f"not {weight!r:.50}."
            )
        # All users of the limit would wait until it was paid for.
        if float(weight) > per_second(limit.rate) * _DAY:
            raise UsageError(
                f'weight= of the limit "{limit.name}" gave {float(weight):g}, which is more than '
                f"{limit.rate} allows in a day."
            )
        total += float(weight)
    return total
