"""Real workers on real Redis and a real S3 server, and the means to break them."""

import json
import os
import pty
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil
import shop
from servers import BUCKET, Redis, Server, listens, wait_for

from lazaretto.local.stack import free_port

HOSTILE = '<img src=x onerror=alert(1)> \x1b[31m [bold]x[/] """ ``` <!here> $(id) \u202e'
HERE = Path(__file__).parent
LAZARETTO = [sys.executable, "-m", "lazaretto"]
CELERY = [sys.executable, "-m", "celery", "-A", "shop_app"]


class Worker(Server):
    def __init__(self, cluster, name, options, environment):
        self.name, self.log = f"{name}@test", cluster.folder / f"{name}.log"
        options = ["-n", self.name, "-l", "INFO", "--without-mingle", "--without-gossip", *options]
        self.launch([*CELERY, "worker", *options], self.log, **cluster.environment, **environment)

    def ready(self):
        wait_for(lambda: " ready." in self.output or not self.alive)
        assert self.alive, self.output
        return self

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def alive(self):
        return self.process.poll() is None

    def children(self):
        return psutil.Process(self.process.pid).children()


class Cluster:
    def __init__(self, folder, endpoint):
        self.folder, self.endpoint, self.redis = folder, endpoint, Redis(folder)
        self.prefix = uuid.uuid4().hex
        self.given = {
            "broker": self.redis.url,
            "redis_url": self.redis.url,
            "conf": {},
            "store": f"s3://{BUCKET}/{self.prefix}",
            "lease_seconds": 3,
            "retry_backoff_seconds": 0,
        }
        self.workers, self.others = [], []
        # Another one must have a `build` like that of `shop`.
        self.module = shop

    def close(self):
        for each in (*self.workers, *self.others):
            each.signal(signal.SIGKILL)
            each.process.wait()
        if "shop" in vars(self) and self.given["redis_url"]:
            self.shop.app.backend.result_consumer.stop()
            self.shop.app.backend.remove_pending_result = lambda result: result
        self.redis.kill()

    @property
    def environment(self):
        return {
            "SHOP": json.dumps(self.given),
            "SHOP_MODULE": self.module.__name__,
            "SHOP_FOLDER": str(self.folder),
            "PYTHONPATH": str(HERE),
            "AWS_ENDPOINT_URL": self.endpoint,
            "TMPDIR": str(self.folder),
        }

    @cached_property
    def shop(self):
        os.environ["AWS_ENDPOINT_URL"] = self.endpoint
        return self.module.build(**self.given)

    @property
    def lz(self):
        return self.shop.lz

    def start_worker(self, *options, slots=1, **environment):
        name = f"worker{len(self.workers) + 1}"
        self.workers.append(Worker(self, name, ["-c", slots, *options], environment))
        return self.workers[-1]

    def start(self, units, plans=None, task_id=None, **options):
        return self.shop.squares.apply_async((units, plans), options, task_id=task_id)

    def start_flower(self, *options, command=(*LAZARETTO, "-A", "shop_app"), **environment):
        self.others.append(flower := Server())
        port, log = free_port(), self.folder / "flower.log"
        command = [*command, "flower", f"--port={port}", *options]
        flower.launch(command, log, **self.environment, **environment)
        wait_for(lambda: listens(port) or flower.process.poll() is not None)
        assert listens(port), log.read_text()
        return f"http://127.0.0.1:{port}"

    def cli(self, *args, expect=0, typed="", **environment):
        done = subprocess.run(
            [*LAZARETTO, "-A", "shop_app", *map(str, args)],
            env=os.environ | self.environment | environment,
            cwd=self.folder,
            input=typed,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert expect in (None, done.returncode), done.stdout + done.stderr
        return done

    def in_terminal(self, *args):
        ours, theirs = pty.openpty()
        environment = os.environ | self.environment | {"COLUMNS": "500", "TERM": "xterm"}
        command, output = [*LAZARETTO, "-A", "shop_app", *args], b""
        with subprocess.Popen(command, env=environment, stdout=theirs, stderr=theirs):
            os.close(theirs)
            with suppress(OSError):
                while chunk := os.read(ours, 65536):
                    output += chunk
        os.close(ours)
        return output.decode()

    def json(self, *args, **options):
        return json.loads(self.cli(*args, "--json", **options).stdout)

    def set(self, flag):
        (self.folder / f"flag-{flag}").touch()

    def traced(self, what, job=None):
        path = self.folder / "trace"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        found = (json.loads(line) for line in lines)
        return [e for e in found if e["what"] == what and (job is None or e["job"] == job.id)]

    def units(self, job=None):
        """The number of each unit that has started, in order."""
        return [each["n"] for each in self.traced("unit", job)]

    def wait_for_unit(self, number, job=None, times=1):
        wait_for(lambda: self.units(job).count(number) >= times, what=f"unit {number}")

    def state(self, job):
        return self.lz.jobs.show(job.id).state

    def wait_for_state(self, job, state):
        wait_for(lambda: self.state(job) == state, what=state)

    def parked(self, job):
        self.wait_for_state(job, "quarantined")
        return self.lz.quarantine.show(job.id)

    def records(self, job, kind=None):
        return [record for record in self.lz.jobs.log(job.id) if kind in (None, record["kind"])]

    def delivered(self, job):
        wait_for(lambda: self.records(job, "delivered"), what="delivery")

    def drain(self):
        """Returns once a one-slot worker has dealt with every message sent so far."""
        assert self.shop.callback.delay("up", name="drain").get(60) == "up"

    def callbacks(self):
        return sorted(each["name"] for each in self.traced("callback") if each["name"] != "drain")
