"""A limit that many runs share: its state, and the rule that admits their calls.

The same code serves Redis and a single process. Times are seconds on the clock of whichever holds
the state.
"""

import re
from typing import NamedTuple

from pydantic import BaseModel

from lazaretto.errors import UsageError

_RATE = re.compile(r"\s*(\d[\d_]{0,15}(?:\.\d{1,9})?)\s*/\s*(s|m|min|h)\s*")
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600}

# How much of the rate may be used at once, after a lull or by a caller that comes late.
BURST_SECONDS = 0.1
# How long a call that is due waits for a job whose turn it is, which may have died.
_TURN_SECONDS = 0.05
# How long a probe has before another call may try.
PROBE_SECONDS = 5.0
# How long after a pause a unit that was put off itself leaves the probe to others.
_OTHERS_FIRST_SECONDS = 0.3
# How often a run that cannot know when it will be admitted asks again, at the head of the line.
_ASK_EVERY = 0.01
# How long a place in line is kept for a run that is late in asking again.
_PLACE_KEPT = 1.0
_USER_KEPT = 60.0
_LONGEST_PAUSE = 86400.0
USE_SECONDS = 10


def per_second(rate: object) -> float:
    """Raises `UsageError` unless `rate` is of the form "40/s"."""
    found = _RATE.fullmatch(rate) if isinstance(rate, str) else None
    if not found or not (count := float(found[1].replace("_", ""))):
        raise UsageError(
            f'A rate is a positive number per s, min or h, as in "40/s", not {rate!r}.'
        )
    return count / _SECONDS[found[2]]


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= 200):
        raise UsageError(f'A limit needs a short name first, as in "openai", not {name!r:.50}.')
    return name


def checked_concurrent(concurrent: object) -> int:
    if type(concurrent) is not int or concurrent < 1:
        raise UsageError(f"concurrent must be a whole number from 1 up, not {concurrent!r}.")
    return concurrent


class Bounds(BaseModel):
    """What a limit allows. None is no bound or, from an operator, the one that the code gives."""

    rate: str | None = None
    concurrent: int | None = None


class Setting(Bounds):
    """What an operator has set. Each change has a higher number."""

    number: int = 0
    who: str = ""


class User(BaseModel):
    """One stage of one run that uses a limit."""

    # The job that it counts for in fairness, which all of a job's shards share.
    job: str
    # Its permits last for as long as the log `log` is running under the record `claim`.
    log: str
    claim: int
    calls: int = 0
    # Until when it has a place in line, and whether that is for a permit.
    in_line_until: float = 0
    needs_permit: bool = False


class Delay(NamedTuple):
    """Why a call cannot start yet."""

    # When to ask again, and how long it will be at the least.
    ask_in: float
    seconds: float = 0
    why: str = ""
    limit: str | None = None


class LimitState(BaseModel):
    """All that the users of one limit share. Only its methods change it."""

    name: str
    declared: Bounds = Bounds()
    setting: Setting = Setting()
    # When the setting was last read from the store, and the holders of permits checked for life.
    setting_read_at: float | None = None
    holders_checked_at: float = 0
    users: dict[str, User] = {}
    # The earliest time for the next call, by the rate.
    next_at: float = 0
    # Fair queueing: each job's share so far, and that of the job which was served last.
    shares: dict[str, float] = {}
    turn: float = 0
    # The calls, or their weight, that were admitted in each of the last few seconds.
    use: dict[int, float] = {}
    # From a pause until a probe has succeeded: the pause's number, which is 0 at other times.
    pause: int = 0
    pauses: int = 0
    paused_until: float = 0
    pause_why: str = ""
    probe_until: float = 0

    @property
    def rate(self) -> str | None:
        return self.setting.rate or self.declared.rate

    @property
    def concurrent(self) -> int | None:
        return self.setting.concurrent or self.declared.concurrent

    @property
    def calls(self) -> int:
        return sum(user.calls for user in self.users.values())

    def join(self, user_id: str, user: User, declared: Bounds) -> None:
        """Take a user's own word for its calls, so that a lost reply or a wipe is corrected."""
        self.users.setdefault(user_id, user.model_copy()).calls = user.calls
        self.declared = declared

    def leave(self, user_id: str) -> None:
        self.users.pop(user_id, None)

    def take_setting(self, setting: Setting | None, now: float) -> None:
        """A change ends a pause, but for its probe, and a reset forgives what heavy calls owe.

        `setting` is None if the store could not be read.
        """
        self.setting_read_at = now
        if not setting or setting.number <= self.setting.number:
            return
        before = self.rate
        self.setting = setting
        self.paused_until = min(self.paused_until, now)
        if before and self.next_at > now:  # what was borrowed is paid back at the new rate
            owed = (self.next_at - now) * per_second(before)
            if not (setting.rate or setting.concurrent):
                owed = min(owed, 1)
            self.next_at = now + (owed / per_second(self.rate) if self.rate else 0)

    def delay(self, user_id: str, now: float, *, was_put_off: bool) -> Delay | None:
        """Why the user's next call must wait, if it must."""
        job = self.users[user_id].job
        delays = (
            self._for_pause(now, was_put_off),
            self._for_rate(job, now),
            self._for_permit(job, now),
        )
        return max(filter(None, delays), key=lambda delay: delay.seconds, default=None)

    def _for_pause(self, now: float, was_put_off: bool) -> Delay | None:
        if not self.pause:
            return None
        why = f'the limit "{self.name}" is paused: {self.pause_why}'
        left = self.paused_until + _OTHERS_FIRST_SECONDS * was_put_off - now
        if left > 0:
            return Delay(left, left, why, self.name)
        return Delay(2 * _ASK_EVERY, 0, why, self.name) if now < self.probe_until else None

    def _for_rate(self, job: str, now: float) -> Delay | None:
        if not self.rate:
            return None
        share = self._share_of(job)
        is_behind = any(self._share_of(each.job) < share for each in self._in_line(now))
        if (left := self.next_at + _TURN_SECONDS * is_behind - now) <= 0:
            return None
        # The job that is ahead may be served sooner, and the next call due, than this one's grace.
        ask_in = max(self.next_at - now, min(left, _ASK_EVERY))
        return Delay(ask_in, left, f'the limit "{self.name}" allows {self.rate}', self.name)

    def _for_permit(self, job: str, now: float) -> Delay | None:
        if not (most := self.concurrent):
            return None
        held = dict.fromkeys((user.job for user in self.users.values()), 0)
        for user in self.users.values():
            held[user.job] += user.calls
        waiting = {each.job for each in self._in_line(now) if each.needs_permit}
        rank = held[job], self._share_of(job)
        ahead = sum((held[other], self._share_of(other)) < rank for other in waiting)
        if self.calls + ahead < most:
            return None
        why = f'the limit "{self.name}" allows {most} at once'
        return Delay(_ASK_EVERY * min(1 + ahead, 25), 0, why, self.name)

    def _in_line(self, now: float) -> list[User]:
        return [user for user in self.users.values() if user.in_line_until > now]

    def _share_of(self, job: str) -> float:
        return max(self.shares.get(job, 0), self.turn)

    def wait(self, user_id: str, now: float, ask_in: float) -> None:
        """Give the user a place in line. That is renewed seldom, so that most asks only read."""
        user = self.users[user_id]
        if user.in_line_until < now + ask_in + _PLACE_KEPT / 2:
            user.in_line_until = now + ask_in + _PLACE_KEPT
        user.needs_permit = self._for_permit(user.job, now) is not None

    def admit(self, user_id: str, now: float, weight: float) -> None:
        """A call starts. However heavy it is, it goes now, and those after it wait for that."""
        user = self.users[user_id]
        if self.rate:
            cost = weight / per_second(self.rate)
            was_waiting = user.in_line_until > now and not user.needs_permit and not self.pause
            credit = BURST_SECONDS if was_waiting else max(0, BURST_SECONDS - cost)
            self.next_at = max(self.next_at, now - credit) + cost
        self.turn = self._share_of(user.job)
        self.shares[user.job] = self.turn + (weight if self.rate else 1)
        user.calls += 1
        user.in_line_until = min(user.in_line_until, now)
        user.needs_permit = False
        if self.pause:
            self.probe_until = now + PROBE_SECONDS
        self.use[int(now)] = self.use.get(int(now), 0) + weight
        self._tidy(now, user_id)

    def _tidy(self, now: float, keep: str) -> None:
        self.use = {at: used for at, used in self.use.items() if at >= now - USE_SECONDS - 1}
        self.users = {
            name: user
            for name, user in self.users.items()
            if user.calls or name == keep or user.in_line_until > now - _USER_KEPT
        }
        self.shares = {job: share for job, share in self.shares.items() if share > self.turn}

    def pause_for(self, seconds: float, why: str, now: float) -> None:
        self.pauses += 1
        self.pause = self.pauses
        self.paused_until = max(self.paused_until, now + min(seconds, _LONGEST_PAUSE))
        self.pause_why = why
        self.probe_until = 0

    def probed(self, pause: int, *, went_well: bool) -> None:
        """A call has ended that was admitted as a probe, after the pause with this number."""
        if pause == self.pause:
            self.probe_until = 0
            self.pause = 0 if went_well else pause
