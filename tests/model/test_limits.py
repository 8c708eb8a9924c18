"""The rule of a limit, with greedy users on a simulated clock."""

import heapq
import random
from collections import Counter

import pytest

from lazaretto.model.limits import PROBE_SECONDS, Bounds, LimitState, Setting, User


def join(state, user, job, rate):
    state.join(user, User(job=job, log=job, claim=1), Bounds(rate=rate))


def admitted(users, rate, seconds, weight=lambda user: 1, seed=0):
    """The time, user and weight of each call. Users ask when told to, but a little late.

    `users` gives the job of each.
    """
    state, dice, calls = LimitState(name="api"), random.Random(seed), []
    asks = [(1000.0, user) for user in sorted(users)]
    while (ask := heapq.heappop(asks))[0] < 1000 + seconds:
        now, user = ask
        join(state, user, users[user], rate)
        if delay := state.delay(user, now, was_put_off=False):
            state.wait(user, now, delay.ask_in)
            now += delay.ask_in
        else:
            calls.append((now - 1000, user, weight(user)))
            state.admit(user, now, calls[-1][2])
        heapq.heappush(asks, (now + dice.uniform(0.0002, 0.003), user))
    return calls


@pytest.mark.parametrize("seed", range(5))
def test_no_stretch_gets_more_than_its_share_and_a_tenth_of_a_second(seed):
    calls = admitted({"a": "a", "b": "b", "c": "c"}, "40/s", 10, seed=seed)
    times = [at for at, _, _ in calls]
    for first, began in enumerate(times):
        assert all(count <= (at - began) * 40 + 5 for count, at in enumerate(times[first:], 1))
    assert sum(at < 0.02 for at in times) <= 4
    assert len(times) >= 0.98 * 400


def test_jobs_get_equal_shares_however_many_shards_they_have():
    users = {"small": "small"} | {f"shard {n}": "large" for n in range(6)}
    calls = admitted(users, "50/s", 20)
    assert sum(user == "small" for _, user, _ in calls) / len(calls) == pytest.approx(0.5, abs=0.03)


def test_heavy_calls_borrow_ahead_and_take_no_more_than_their_share():
    weights = {"heavy": 3000, "light": 50}
    calls = admitted({name: name for name in weights}, "60000/min", 120, weights.get)
    used = Counter()
    for _, user, weight in calls:
        used[user] += weight
    assert used["heavy"] == pytest.approx(60_000, abs=3100)
    assert used["light"] == pytest.approx(60_000, abs=3100)


def test_a_debt_is_paid_at_a_new_rate_and_forgiven_by_a_reset():
    state = LimitState(name="api")
    join(state, "a", "a", "100/s")
    state.admit("a", 1000, 100_000)
    state.take_setting(Setting(rate="1000/s", number=1), 1000)
    assert state.delay("a", 1000, was_put_off=False).seconds == pytest.approx(100)
    state.take_setting(Setting(number=2), 1000)
    assert not state.delay("a", 1000.02, was_put_off=False)


def test_after_a_pause_one_probe_goes_and_only_its_success_reopens_the_limit():
    state = LimitState(name="api")
    join(state, "a", "a", "1000/s")

    def may_start(now):
        return not state.delay("a", now, was_put_off=False)

    state.pause_for(30, "busy", 100)
    assert [may_start(129.9), may_start(130)] == [False, True]
    state.admit("a", 130, 1)
    assert [may_start(131), may_start(130 + PROBE_SECONDS)] == [False, True]
    first_pause = state.pause
    state.pause_for(10, "still busy", 132)
    state.probed(first_pause, went_well=True)
    assert [may_start(141), may_start(142)] == [False, True]
    state.admit("a", 142, 1)
    state.probed(state.pause, went_well=True)
    state.admit("a", 143, 1)
    assert may_start(143.1)
