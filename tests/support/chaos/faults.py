"""All that is done to a run's hosts and servers. Several faults are in force at once."""

import json
import signal
import socket
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
from redis import RedisError

from chaos import relay
from chaos.hosts import FAKETIME
from chaos.network import OFFICE
from chaos.plans import pick
from chaos.trace import trace
from chaos.writes import RECORD, name_of

# How often each is chosen. Those that cost a worker's start, seconds of a core, are the rarest.
WEIGHTS = {
    "redis_refuses_host": 70,
    "redis_black_hole": 70,
    "redis_one_way": 70,
    "store_refuses_host": 70,
    "store_black_hole": 70,
    "store_one_way": 70,
    "host_cut_off": 25,
    "store_errors": 100,
    "store_loses_replies": 100,
    "store_down": 15,
    "store_goes_back": 6,
    "kill_pool_process": 130,
    "kill_monitor": 30,
    "freeze_worker": 50,
    "skew_clock": 40,
    "empty_temporary_folder": 15,
    "freeze_redis": 15,
    "redis_read_only": 8,
    "restart_redis_empty": 8,
    "restart_redis_from_snapshot": 8,
    "kill_worker": 10,
    "kill_main_process": 4,
    "deploy": 6,
    "cold_deploy": 4,
    "terminate_group": 4,
}
SNAPSHOT_EVERY = 15


@dataclass
class Applied:
    """A fault that has met something alive.

    Attributes:
        facts: for the trace. `does` is what the checker goes by, and no `worker` or `host`
            means all of them.
        undo: ends it, if it is one that lasts.
    """

    facts: dict
    undo: object = None
    until: float = 0


class Faults:
    """Each kind is a method, which is given a host whose worker is up. None means not applied."""

    def __init__(self, hosts, network, redis, backup_for, random, largest_skew):
        self.counts = Counter()
        self._backup = backup_for(self._store_closed)
        self._hosts = hosts
        self._network = network
        self._redis = redis
        self._random = random
        self._largest_skew = largest_skew
        self._in_force = []
        self._snapshots = []
        self._snapshot_at = time.monotonic()

    def apply_any(self):
        if up := [host for host in self._hosts if host.is_up and not host.is_frozen]:
            kind = pick(self._random, WEIGHTS)
            return self.apply(kind, self._random.choice(up), self._seconds_for(kind))
        return None

    def _seconds_for(self, kind):
        """Most are brief, so that jobs get on. Some outlast a lease, or two."""
        if kind == "skew_clock":
            return self._random.uniform(2, 20)
        is_long = self._random.random() < 0.08
        return self._random.uniform(3, 9) if is_long else self._random.uniform(0.1, 0.9)

    def apply(self, kind, host=None, seconds=float("inf")):
        began = time.monotonic()
        if not (applied := getattr(self, kind)(host)):
            return None
        self.counts[kind] += 1
        applied.facts |= {"kind": kind, "began": began}
        applied.until = time.monotonic() + seconds
        if applied.undo:
            self._in_force.append(applied)
        else:
            trace("fault", **applied.facts)
        return applied

    def end(self, applied):
        applied.undo()
        self._in_force.remove(applied)
        trace("fault", **applied.facts)

    def end_all(self):
        for applied in [*self._in_force]:
            self.end(applied)

    def tend(self):
        for applied in [each for each in self._in_force if each.until < time.monotonic()]:
            self.end(applied)
        if time.monotonic() > self._snapshot_at + SNAPSHOT_EVERY and self._redis_is_well():
            self.take_snapshot()

    # The network.

    def _disturb(self, host, servers, way):
        names = [host.name] if host else [OFFICE, *(each.name for each in self._hosts)]
        troubles = [(name, server, way) for name in names for server in servers]
        self._network.disturb(troubles)
        facts = {"does": "cut", "servers": servers, "way": way, "host": host and host.name}
        return Applied(facts, lambda: self._network.mend(troubles))

    def _one_way(self):
        return self._random.choice([relay.REQUESTS_DROPPED, relay.REPLIES_DROPPED])

    def _either_way(self):
        return self._random.choice([relay.REFUSED, relay.DROPPED])

    def _it_or_everyone(self, host):
        return None if self._random.random() < 0.2 else host

    def redis_refuses_host(self, host):
        return self._disturb(host, ["redis"], relay.REFUSED)

    def redis_black_hole(self, host):
        return self._disturb(host, ["redis"], relay.DROPPED)

    def redis_one_way(self, host):
        return self._disturb(host, ["redis"], self._one_way())

    def store_refuses_host(self, host):
        return self._disturb(host, ["store"], relay.REFUSED)

    def store_black_hole(self, host):
        return self._disturb(host, ["store"], relay.DROPPED)

    def store_one_way(self, host):
        return self._disturb(host, ["store"], self._one_way())

    def host_cut_off(self, host):
        return self._disturb(host, ["redis", "store"], self._either_way())

    def store_errors(self, host):
        return self._disturb(self._it_or_everyone(host), ["store"], relay.ERRORS)

    def store_loses_replies(self, host):
        return self._disturb(self._it_or_everyone(host), ["store"], relay.REPLIES_LOST)

    def store_down(self, host):
        return self._disturb(None, ["store"], self._either_way())

    # The store itself.

    @contextmanager
    def _store_closed(self):
        cut = self._disturb(None, ["store"], relay.REFUSED)
        began = time.monotonic()
        yield
        cut.undo()
        trace("fault", kind="store_closed", began=began, **cut.facts)

    def store_goes_back(self, host):
        """All that is written while this is in force is lost at its end."""
        if any(each.facts["does"] == "go_back" for each in self._in_force):
            return None
        self._backup.take()
        facts = {"does": "go_back"}

        def undo():
            lost = self._backup.restore()
            records = ((RECORD.fullmatch(key), data) for key, data in lost.items() if data)
            facts["lost"] = [[m[1], name_of(json.loads(data))] for m, data in records if m]

        return Applied(facts, undo)

    # A host.

    def kill_pool_process(self, host):
        return self._kill_one(host, host.children(of_pool=True), "kill_process")

    def kill_monitor(self, host):
        return self._kill_one(host, host.children(of_pool=False), "kill_monitor")

    def _kill_one(self, host, processes, does):
        with suppress(psutil.Error, IndexError):
            (process := self._random.choice(processes)).kill()
            return Applied({"does": does, "worker": host.worker, "pid": process.pid})

    def _stop(self, host, number, *, whole_group):
        host.stop(number, whole_group=whole_group)
        does = "kill" if number == signal.SIGKILL else "deploy"
        return Applied({"does": does, "worker": host.worker})

    def kill_worker(self, host):
        return self._stop(host, signal.SIGKILL, whole_group=True)

    def kill_main_process(self, host):
        return self._stop(host, signal.SIGKILL, whole_group=False)

    def deploy(self, host):
        return self._stop(host, signal.SIGTERM, whole_group=False)

    def cold_deploy(self, host):
        return self._stop(host, signal.SIGQUIT, whole_group=False)

    def terminate_group(self, host):
        return self._stop(host, signal.SIGTERM, whole_group=True)

    def freeze_worker(self, host):
        host.freeze()
        return Applied({"does": "freeze", "worker": host.worker}, host.thaw)

    def skew_clock(self, host):
        if host.skew or not FAKETIME:
            return None
        seconds = self._random.choice([5, 60, self._largest_skew]) * self._random.choice([1, -1])
        host.set_skew(seconds)
        facts = {"does": "skew", "host": host.name, "seconds": seconds}
        return Applied(facts, lambda: host.set_skew(0))

    def empty_temporary_folder(self, host):
        host.empty_temporary_folder()
        return Applied({"does": "empty_folder", "worker": host.worker})

    # Redis, which has one fault at a time.

    def _redis_is_well(self):
        return not any(each.facts.get("of_redis") for each in self._in_force)

    def _of_redis(self, undo, **facts):
        return Applied({"does": "cut", "servers": ["redis"], "of_redis": True, **facts}, undo)

    def freeze_redis(self, host):
        if not self._redis_is_well():
            return None
        self._redis.signal(signal.SIGSTOP)
        return self._of_redis(lambda: self._redis.signal(signal.SIGCONT))

    def redis_read_only(self, host):
        """As after a failover: it is the replica of a master that does not answer."""
        if not self._redis_is_well():
            return None
        master = socket.socket()
        master.bind(("127.0.0.1", 0))
        self._redis.client.replicaof(*master.getsockname())

        def undo():
            self._redis.client.replicaof("NO", "ONE")
            master.close()

        return self._of_redis(undo)

    def take_snapshot(self):
        self._snapshot_at = time.monotonic()
        with suppress(RedisError):
            self._redis.client.save()
            dump = self._redis.folder / "dump.rdb"
            self._snapshots = [*self._snapshots[-3:], dump.read_bytes()]
            dump.unlink()

    def restart_redis_empty(self, host):
        return self._restart_redis(None)

    def restart_redis_from_snapshot(self, host):
        return self._snapshots and self._restart_redis(self._random.choice(self._snapshots))

    def _restart_redis(self, snapshot):
        if not self._redis_is_well():
            return None
        self._redis.kill()

        def undo():
            dump = self._redis.folder / "dump.rdb"
            if snapshot:
                dump.write_bytes(snapshot)
            self._redis.start()
            dump.unlink(missing_ok=True)

        return self._of_redis(undo, loses_data=True)
