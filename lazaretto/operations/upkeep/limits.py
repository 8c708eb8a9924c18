"""Seeing how limits are used, and changing them while jobs run."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from lazaretto.errors import Unavailable, UsageError
from lazaretto.model import events as ev
from lazaretto.model.limits import (
    USE_SECONDS,
    Bounds,
    LimitState,
    Setting,
    checked_concurrent,
    checked_name,
    per_second,
)
from lazaretto.model.state import JobState
from lazaretto.model.summary import Derived, Summary
from lazaretto.quarantine.actions import Operator
from lazaretto.storage.limits import Limits, LimitSettings
from lazaretto.storage.log.writer import Log


class LimitReport(Derived):
    """One limit, as `lazaretto limits --json` prints it.

    Attributes:
        name: the limit's name.
        rate: the rate that is in force, such as `"40/s"`.
        concurrent: how many calls it allows at once.
        declared: the rate and concurrency that the code gave when it last used the limit.
        set_by: who has overridden those with `lazaretto limits set`.
        in_use: how many calls are under way.
        waiting_jobs: how many jobs wait for it, whether or not they hold a worker.
        next_call_seconds: how long the next call has to wait for the rate.
        used_per_second: calls a second, or their weight, over the last ten seconds.
        paused: whether it is paused. After `paused_until` it stays so until a trial call succeeds.
        paused_until: when that trial call may start.
        pause_reason: why it was paused.
    """

    name: str
    rate: str | None
    concurrent: int | None
    declared: Bounds
    set_by: str | None
    in_use: int = 0
    waiting_jobs: int = 0
    next_call_seconds: float = 0
    used_per_second: float = 0
    paused: bool = False
    paused_until: datetime | None = None
    pause_reason: str = ""


class LimitCalls:
    """What the command line does with limits. Without Redis it knows only what was set."""

    def __init__(self, operator: Operator) -> None:
        self._catalog = operator.catalog
        self._channel = operator.channel
        self._settings = LimitSettings(operator.catalog.store)
        self._shared = operator.channel.limits()
        self._who = operator.who

    def list(self) -> list[LimitReport]:
        """Return the limits that were used in the last week, or have ever been set."""
        used = self._shared.names() if self._shared else []
        waiting = self._waiting()
        return [
            self._report(name, self._settings.get(name), waiting)
            for name in sorted({*used, *self._settings.names()})
        ]

    def set(
        self,
        name: str,
        *,
        rate: str | None = None,
        concurrent: int | None = None,
        reset: bool = False,
        dry_run: bool = False,
    ) -> LimitReport:
        """Change a limit. What is not given stays, or with `reset` goes back to the code's."""
        checked_name(name)
        if rate is None and concurrent is None and not reset:
            raise UsageError("Give --rate, --concurrent or --reset, as in --rate 40/s.")
        if rate is not None:
            per_second(rate)
        if concurrent is not None:
            checked_concurrent(concurrent)

        def decide(old: Setting) -> Setting:
            kept = Setting() if reset else old
            return Setting(
                rate=rate or kept.rate,
                concurrent=concurrent or kept.concurrent,
                number=old.number + 1,
                who=self._who,
            )

        if dry_run:
            return self._report(name, decide(self._settings.get(name)), self._waiting())
        setting = self._settings.change(name, decide)
        if self._shared:
            with suppress(Unavailable):  # its users look in the store every few seconds
                self._shared.change(
                    [name], lambda states, now: states[0].take_setting(setting, now)
                )
                self._wake_those_waiting_for(name)
                return self._report(name, setting, ())
        return _report(LimitState(name=name, setting=setting), 0, None, ())

    def _waiting(self) -> Sequence[Summary]:
        """Return the jobs that have freed their worker to wait for a limit."""
        jobs = self._channel.reader().unfinished() if self._shared else []
        return [job for job in jobs if job.waits_for_limit]

    def _report(self, name: str, setting: Setting, waiting: Sequence[Summary]) -> LimitReport:
        state, now = self._shared.read(name) if self._shared else (LimitState(name=name), 0)
        return _report(state.model_copy(update={"setting": setting}), now, self._shared, waiting)

    def _wake_those_waiting_for(self, name: str) -> None:
        for job_id in [job.id for job in self._waiting() if job.waits_for_limit == name]:
            reminder = self._catalog.inbox.leave(job_id)
            log = Log(self._catalog.store, job_id, self._who).load()
            log.update(partial(_woken_by_change_of, name))
            if self._channel.sync(log):
                self._catalog.inbox.remove(reminder)


def _woken_by_change_of(name: str, state: JobState) -> ev.Woken | None:
    is_waiting = state.phase == "waiting" and state.wait and state.wait.limit == name
    return ev.Woken() if is_waiting else None


def _report(
    state: LimitState, now: float, shared: Limits | None, waiting: Sequence[Summary]
) -> LimitReport:
    users = [user for user in state.users.values() if shared and not shared.has_ended(user)]
    in_line = {user.job for user in users if user.in_line_until > now} | {
        job.parent.id if job.parent and job.is_shard else job.id
        for job in waiting
        if job.waits_for_limit == state.name
    }
    recent = (used for at, used in state.use.items() if int(now) - USE_SECONDS <= at < int(now))
    left = timedelta(seconds=state.paused_until - now)
    return LimitReport(
        name=state.name,
        rate=state.rate,
        concurrent=state.concurrent,
        declared=state.declared,
        set_by=state.setting.who if state.setting.rate or state.setting.concurrent else None,
        in_use=sum(user.calls for user in users),
        waiting_jobs=len(in_line),
        next_call_seconds=round(max(0, state.next_at - now), 1) if shared else 0,
        used_per_second=round(sum(recent) / USE_SECONDS, 2),
        paused=bool(state.pause),
        paused_until=datetime.now(UTC) + left if state.pause else None,
        pause_reason=state.pause_why if state.pause else "",
    )
