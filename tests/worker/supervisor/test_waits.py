"""No wake-up is lost, after whichever request to Redis the work on a wait is cut short.

The test plays the workers and the supervisor itself, so that it can try every such point.
tests/worker/test_many_children.py kills real processes.
"""

import itertools
from functools import partial

import pytest
import redis

from lazaretto.model import events as ev
from lazaretto.storage.cache.job_sets import BATCH
from lazaretto.storage.cache.workers import Lease
from lazaretto.storage.log.writer import Log
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.supervisor import Supervisor

CLAIMED = ev.Claimed(owner=ev.Owner(lease="lease", run="run", worker="w", pid=1))
SUCCEEDED = (CLAIMED, ev.Ended(outcome="succeeded"), ev.Delivered())
long = partial(pytest.param, marks=pytest.mark.long)


class Death(BaseException):
    pass


class Scene:
    """Jobs whose records the test writes, and a death that comes after so many writes to Redis."""

    def __init__(self, cluster, monkeypatch):
        cluster.given |= {"store": (cluster.folder / "store").as_uri(), "lease_seconds": 600}
        self.dispatcher = dispatcher = cluster.dispatcher
        heartbeat = Heartbeat(dispatcher, lambda: Lease(id="l", worker="w"))
        self._supervisor = Supervisor(dispatcher, cluster.lz._settings, heartbeat, "w")
        self._redis = cluster.redis.client
        self.writes_left = 0
        execute = redis.Redis.execute_command
        execute_all = redis.client.Pipeline.execute

        def one(client, *words, **options):
            return self._count([words], execute(client, *words, **options))

        def several(batch, *args, **options):
            commands = [words for words, _ in batch.command_stack]
            return self._count(commands, execute_all(batch, *args, **options))

        monkeypatch.setattr(redis.Redis, "execute_command", one)
        monkeypatch.setattr(redis.client.Pipeline, "execute", several)

    def _count(self, commands, reply):
        writes = (words for words in commands if words[0] in ("ZADD", "ZREM", "EVAL", "EXPIRE"))
        if any(":set:" in str(words) or ":due" in str(words) for words in writes):
            self.writes_left -= 1
            if self.writes_left == 0:
                raise Death
        return reply

    def create(self, name, **facts):
        self.dispatcher.catalog.create(ev.Created(id=name, task="t", **facts), "test")

    def state(self, name):
        return self.dispatcher.catalog.view(name).state

    def record(self, name, *events):
        """Do as a worker does, and then as a supervisor."""
        log = Log(self.dispatcher.catalog.store, name, "test").load()
        before = log.state.seq
        try:
            with self.dispatcher.schedule.guard(name):
                for event in events:
                    log.append(event)
                self.dispatcher.sync(log)
            self._supervisor._follow_schedule()
        except Death:
            if log.state.seq == before:  # It died with nothing written but its guard.
                self.record(name, *events)
            self._let_a_lease_pass()
            self._supervisor._follow_schedule()

    def _let_a_lease_pass(self):
        for key in self._redis.keys(self.dispatcher.cache.key("due*")):
            self._redis.zadd(key, dict.fromkeys(self._redis.zrange(key, 0, -1), 0))

    def start_children(self, parent, count, *, sharded=False):
        children = [f"{parent}-{number}" for number in range(count)]
        self.create(parent)
        for number, child in enumerate(children):
            shard = number if sharded else None
            self.create(child, parent=ev.Parent(id=parent, stage="all", shard=shard))
        spawned = ev.Spawned(stage="all", children=children, sharded=sharded)
        self.record(parent, CLAIMED, spawned, ev.Waiting(wait=ev.Wait(why="", children="all")))
        return children


def all_end(scene, parent, *, sharded=False):
    for child in scene.start_children(parent, 2, sharded=sharded):
        assert scene.state(parent).phase == "waiting"
        assert scene.dispatcher.sent.get(child)
        scene.record(child, *SUCCEEDED)
    assert scene.dispatcher.sent.get(parent).dispatch == scene.state(parent).seq


def all_shards_end(scene, parent):
    all_end(scene, parent, sharded=True)


def a_shard_fails(scene, parent):
    first, _ = scene.start_children(parent, 2, sharded=True)
    scene.record(first, CLAIMED, ev.Ended(outcome="failed"), ev.Delivered())
    assert scene.state(parent).phase == "queued"


def exclusive_jobs_follow_each_other(scene, holder):
    scene.create(holder)
    line = [f"{holder}-{number}" for number in range(3)]
    for job in line:
        scene.create(job)
        scene.record(job, CLAIMED, ev.Waiting(wait=ev.Wait(why="", job=holder)))
    scene.record(holder, *SUCCEEDED)
    while line:
        # A guard that was left may wake one more, which a worker would send back to wait.
        woken = [job for job in line if scene.state(job).phase == "queued"]
        assert len(woken) == 1 or (len(woken) == 2 and scene.writes_left <= 0)
        line.remove(woken[0])
        scene.record(woken[0], *SUCCEEDED)


def more_than_a_batch_end(scene, parent):
    count = BATCH + 2
    left = scene.start_children(parent, count)
    while left:
        assert scene.state(parent).phase == "waiting"
        sent = [child for child in left if scene.dispatcher.sent.get(child)]
        assert len(sent) == min(BATCH, len(left))
        left.remove(sent[0])
        scene.record(sent[0], *SUCCEEDED)
    assert scene.state(parent).phase == "queued"


def more_than_a_batch_are_cancelled(scene, parent):
    children = scene.start_children(parent, BATCH + 2)
    cancel = ev.Action(action="cancel", who="test")
    scene.record(parent, cancel, CLAIMED, ev.Delivered())
    assert {scene.state(child).name for child in children} == {"cancelled"}
    assert parent not in scene.dispatcher.catalog.ids("live")


@pytest.mark.parametrize(
    ("story", "step"),
    [
        (a_shard_fails, 1),
        long(all_end, 1),
        long(all_shards_end, 1),
        long(exclusive_jobs_follow_each_other, 1),
        long(more_than_a_batch_end, 13),
        long(more_than_a_batch_are_cancelled, 13),
    ],
)
def test_a_wait_goes_on_wherever_its_process_dies(cluster, monkeypatch, story, step):
    scene = Scene(cluster, monkeypatch)
    for point in itertools.count(1, step):
        scene.writes_left = point
        story(scene, f"job{point}")
        if scene.writes_left > 0:
            break
        cluster.redis.client.flushall()
    assert point > 10
