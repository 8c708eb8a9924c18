"""A wait keeps its end through a loss of Redis, whichever worker's clock is wrong."""

import itertools
import time
from pathlib import Path
from types import SimpleNamespace

import crowd_shop
import pytest
from cluster import HERE, ROOT
from servers import wait_for

from lazaretto import shared_clock

HALF_AN_HOUR = 1800


def skewed(by):
    if not by:
        return {}
    if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
        pytest.skip("libfaketime is not installed")
    return {"LD_PRELOAD": str(library), "FAKETIME": by, "FAKETIME_DONT_FAKE_MONOTONIC": "0"}


def due_times(cluster, jobs):
    found = cluster.redis.client.zrange(cluster.dispatcher.cache.key("due"), 0, -1, withscores=True)
    items = [(*item.decode().split(), at) for item, at in found]
    timers = {job_id: at for tag, job_id, at in items if tag.isdecimal()}
    return [timers[job.id] for job in jobs] if len(timers) == len(jobs) else None


@pytest.mark.parametrize(
    ("writer", "rebuilder"),
    [
        ("-1h", "+1h"),
        *(
            pytest.param(*clocks, marks=pytest.mark.long)
            for clocks in [("", "+1h"), ("", "-1h"), ("+1h", ""), ("-1h", "")]
        ),
    ],
)
def test_every_wait_is_rebuilt_with_the_end_that_it_had(cluster, writer, rebuilder):
    cluster.module = crowd_shop
    cluster.given |= {"store": (cluster.folder / "store").as_uri(), "retry_backoff_seconds": 200}
    began = time.time()
    worker = cluster.start_worker(**skewed(writer))
    waiting = cluster.shop.waiting
    jobs = [waiting.delay(how, HALF_AN_HOUR) for how in ("review", "wait_for", "sleep", "backoff")]
    jobs.append(waiting.apply_async(("sleep", 0), countdown=HALF_AN_HOUR))
    before = wait_for(lambda: due_times(cluster, jobs))
    assert min(before[:3]) > began + HALF_AN_HOUR
    worker.kill()
    cluster.redis.client.flushall()
    cluster.start_worker(**skewed(rebuilder))
    assert wait_for(lambda: due_times(cluster, jobs)) == pytest.approx(before, abs=0.5, rel=0)


@pytest.mark.long
def test_a_sleep_that_is_paused_on_a_fast_clock_keeps_its_end(cluster):
    cluster.module = crowd_shop
    cluster.given["store"] = (cluster.folder / "store").as_uri()
    worker = cluster.start_worker()
    job = cluster.shop.waiting.delay("sleep", HALF_AN_HOUR)
    [before] = wait_for(lambda: due_times(cluster, [job]))
    worker.kill()
    for verb in ("pause", "resume"):
        cluster.cli_process(verb, job.id, PYTHONPATH=f"{ROOT}:{HERE}", **skewed("+1h"))
    cluster.redis.client.flushall()
    cluster.start_worker(**skewed("+1h"))
    assert wait_for(lambda: due_times(cluster, [job])) == pytest.approx([before], abs=1, rel=0)


def test_a_clock_that_is_set_during_a_run_is_noticed(monkeypatch):
    monkeypatch.setattr(shared_clock, "_last", None)
    asked = []
    shared_clock.read(lambda: asked.append(1) or time.time())
    shared_clock.now()
    assert len(asked) == 1
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() - 3600)
    assert shared_clock.now().timestamp() == pytest.approx(time.time(), abs=60, rel=0)
    assert len(asked) == 2


@pytest.mark.parametrize("by", [3600, -3600])
@pytest.mark.parametrize("before_look", range(6))
def test_a_clock_may_be_set_between_any_two_looks_at_it(monkeypatch, by, before_look):
    looks = itertools.count()

    def wall_clock():
        return time.time() + (by if next(looks) >= before_look else 0)

    monkeypatch.setattr(shared_clock, "_last", None)
    monkeypatch.setattr(
        shared_clock, "time", SimpleNamespace(time=wall_clock, monotonic=time.monotonic)
    )
    shared_clock.read(time.time)
    for _ in range(4):
        assert shared_clock.now().timestamp() == pytest.approx(time.time(), abs=60, rel=0)
