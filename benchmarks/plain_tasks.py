"""What `quarantine_tasks` costs a healthy task, beside Relier; and a burst of failures.

Usage: plain_tasks.py PEERS_PYTHON. Each round fills a queue while the worker's main process is
stopped, and times how long the worker then takes to empty it. So the sender's cost is not in it.
"""

import os
import signal
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from measuring import scaled
from rig import interleaved, report, rigs, spread
from servers import Server, wait_for

ROUNDS = 15
TASKS = scaled(2000)
BURST = scaled(10_000)
HERE = Path(__file__).parent
OPTIONS = ["-c", "2", "-l", "WARNING", "--without-mingle", "--without-gossip"]
# Relier's own settings, which add to what a task costs in stock Celery too.
AS_RELIER = {"SAFE": "1"}


class Fleet(Server):
    """One worker of two slots for an app of no_op_tasks.py, with a Redis of its own."""

    def __init__(self, rig, python, kind, **environment):
        self.rig = rig
        rig.others.append(self)
        self.python = python
        self.environment = rig.environment | environment | {"KIND": kind}
        self.environment |= {"REDIS": rig.redis.url, "RELIER_REDIS_URL": rig.redis.url}
        self.environment |= {"STORE": rig.given["store"], "RELIER_ADMISSION_LIMIT": "1000000"}
        command = [python, "-m", "celery", "-A", "no_op_tasks", "worker", *OPTIONS]
        self.process = subprocess.Popen(
            command,
            env=os.environ | self.environment,
            stdout=(log := (rig.folder / "worker.log").open("w")),
            stderr=log,
            start_new_session=True,
        )
        log.close()
        self.milliseconds(50)

    def milliseconds(self, count, task="nothing"):
        """Return the time for each of `count` tasks."""
        redis = self.rig.redis.client
        redis.delete("done")
        self.process.send_signal(signal.SIGSTOP)
        command = [self.python, HERE / "no_op_tasks.py", task, str(count)]
        subprocess.run(command, env=os.environ | self.environment, check=True)
        self.process.send_signal(signal.SIGCONT)
        wait_for(lambda: redis.llen("done") == 2, 600)
        first, last = map(float, redis.lrange("done", 0, 1))
        return (last - first) * 1000 / count

    def requests(self):
        """Return the commands to Redis and the requests to the store, for each task."""
        redis, proxy = self.rig.redis.client, self.rig.proxy
        redis.config_resetstat()
        proxy.requests.clear()
        self.milliseconds(TASKS)
        commands = sum(each["calls"] for each in redis.info("commandstats").values())
        return commands / TASKS, len(proxy.requests) / TASKS


def healthy(make, peers):
    kinds = {
        "stock": (sys.executable, "stock", {}),
        "watched": (sys.executable, "watched", {}),
        "stock, safe": (sys.executable, "stock", AS_RELIER),
        "watched, safe": (sys.executable, "watched", AS_RELIER),
        "peers' stock, safe": (peers, "stock", AS_RELIER),
        "relier": (peers, "relier", {}),
    }
    fleets = {name: Fleet(make("proxy"), *how[:2], **how[2]) for name, how in kinds.items()}
    measures = {name: partial(fleet.milliseconds, TASKS) for name, fleet in fleets.items()}
    taken = interleaved(ROUNDS, **measures)
    print("| ms for each task | stock | other | share of stock's rate | target |")
    report("watched", taken["stock"], taken["watched"], "0.95")
    report("watched, Relier's settings", taken["stock, safe"], taken["watched, safe"], "0.95")
    report("Relier", taken["peers' stock, safe"], taken["relier"], "")

    def added(other, stock):
        return [a - b for a, b in zip(taken[other], taken[stock], strict=True)]

    ours, reliers = added("watched, safe", "stock, safe"), added("relier", "peers' stock, safe")
    share = statistics.median(ours) / statistics.median(reliers)
    print(f"Added ms: {spread(ours)} by us, {spread(reliers)} by Relier: {share:.3f}, target 0.1")
    for name in ("stock", "watched", "relier"):
        commands, requests = fleets[name].requests()
        print(f"{name}: {commands:.2f} commands to Redis and {requests:.3f} store requests a task")
    for fleet in fleets.values():
        fleet.kill()


def burst(make):
    stock, ours = (Fleet(make("minio"), sys.executable, kind) for kind in ("stock", "watched"))
    plain = stock.milliseconds(BURST, "failing")
    watched = ours.milliseconds(BURST, "failing")
    began = time.monotonic() - watched * BURST / 1000
    quarantine = ours.rig.lz.quarantine
    while [group.count for group in quarantine.groups()] != [BURST]:
        time.sleep(1)
    print(
        f"{BURST} failures: {plain:.2f} ms each in stock Celery, and {watched:.2f} watched. All "
        f"were listed, as one group, {time.monotonic() - began:.0f} s after the first."
    )


if __name__ == "__main__":
    with rigs() as make:
        healthy(make, sys.argv[1])
        burst(make)
