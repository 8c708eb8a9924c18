"""Real workers on real Redis and a real S3 server, and the means to break them."""

import json
import os
import pty
import signal
import subprocess
import sys
import uuid
from collections import Counter
from contextlib import chdir, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import psutil
import pytest
import shop
from click.testing import CliRunner
from faults import fault, value_error
from servers import BUCKET, Redis, Server, listens, wait_for
from warm import PYTHONPATH

from lazaretto.cli.main import lazaretto as command_line
from lazaretto.local.stack import free_port

HOSTILE = '<img src=x onerror=alert(1)> \x1b[31m [bold]x[/] """ ``` <!here> $(id) \u202e'
# The commit of each earlier release.
RELEASES = {"0.1": "77d506b", "0.2": "60fe05c"}
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# For the pytest of an export, which would take seconds to load those that are installed.
NO_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
LAZARETTO = [sys.executable, "-m", "lazaretto"]
CELERY = [sys.executable, "-m", "celery", "-A", "shop_app"]


class Worker(Server):
    def __init__(self, cluster, name, options, environment):
        self.name, self.log = f"{name}@test", cluster.folder / f"{name}.log"
        options = ["-n", self.name, "-l", "INFO", "--without-mingle", "--without-gossip", *options]
        self.launch([*CELERY, "worker", *options], self.log, **cluster.environment | environment)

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
    """A Redis and a corner of a bucket, with the workers that a test starts on them.

    Attributes:
        given: the app's settings. Change them before anything is started or sent.
        module: the app. Another than `shop` must have a `build` like its own.
    """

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
        self.module = shop

    def close(self):
        for each in (*self.workers, *self.others):
            each.signal(signal.SIGKILL)
            each.process.wait()
        if "shop" in vars(self) and (self.given["redis_url"] or "").startswith(("redis", "sent")):
            self.shop.app.backend.result_consumer.stop()
            self.shop.app.backend.remove_pending_result = lambda result: result
        self.redis.kill()

    @property
    def environment(self):
        return {
            "SHOP": json.dumps(self.given),
            "SHOP_MODULE": self.module.__name__,
            "SHOP_FOLDER": str(self.folder),
            "PYTHONPATH": PYTHONPATH,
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

    @property
    def dispatcher(self):
        return self.lz._wiring.dispatcher

    def clear(self):
        """Leave no job, flag or trace, so that another test can use the same workers."""
        for each in self.others:
            each.kill()
        self.others = []
        jobs = self.lz.jobs
        jobs.steer("cancel", jobs.select("cancel"))
        wait_for(lambda: not [*self.dispatcher.catalog.ids("live")], what="the last jobs")
        self.lz.quarantine.release("dismiss", self.lz.quarantine.list(), spread=0)
        self.drain()
        assert self.json("gc", "--older-than", "0s")["kept"] == {}
        for path in (*self.folder.glob("flag-*"), self.folder / "trace"):
            path.unlink()

    def use_postgres(self, postgres, host="127.0.0.1"):
        """Keep the logs in a table of this cluster's own. Returns the store's URL."""
        url = postgres.url.replace("+psycopg", "").replace("127.0.0.1", host)
        self.given["store"] = f"{url}?table=t{self.prefix}"
        return self.given["store"]

    def code_of(self, release):
        """Return a folder with that release's code, out of the repository's history."""
        if not (code := self.folder / f"release-{release}").exists():
            command = ["git", "archive", RELEASES[release], "lazaretto"]
            archive = subprocess.run(command, cwd=ROOT, capture_output=True)
            if archive.returncode:
                pytest.skip("this checkout has no history")
            code.mkdir()
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code, check=True)
        return code

    def start_release(self, release, *options):
        with chdir(self.code_of(release)):  # Celery looks in the working folder first
            return self.start_worker(*options)

    def doctor(self):
        """The findings that are not fine, by their check."""
        found = json.loads(self.cli("doctor", "--json", expect=None).stdout)
        return {each["check"]: each for each in found if each["level"] != "ok"}

    def start_worker(self, *options, slots=1, **environment):
        name = f"worker{len(self.workers) + 1}"
        self.workers.append(Worker(self, name, ["-c", slots, *options], environment))
        return self.workers[-1]

    def start_settled_worker(self, *options, **others):
        """For tests that count messages: a worker's first rebuild may send a job's again."""
        worker = self.start_worker(*options, **others)
        wait_for(self.dispatcher.rebuild.complete)
        return worker

    def start(self, units, faults=None, task_id=None, **options):
        """Send a job that squares 1 to `units`. `options` are those of its stage."""
        return self.shop.squares.apply_async((units, faults), options, task_id=task_id)

    def start_flower(self, *options, command=(*LAZARETTO, "-A", "shop_app"), **environment):
        self.others.append(flower := Server())
        port, log = free_port(), self.folder / "flower.log"
        command = [*command, "flower", f"--port={port}", *options]
        flower.launch(command, log, **self.environment, **environment)
        wait_for(lambda: listens(port) or flower.process.poll() is not None)
        assert listens(port), log.read_text()
        return f"http://127.0.0.1:{port}"

    def cli(self, *args, expect=0):
        """Call the command line in this process, which saves a second."""
        sys.modules["shop_app"] = module = ModuleType("shop_app")
        module.app = self.shop.app
        try:
            with chdir(self.folder), patch.object(sys, "path", [*sys.path]):
                arguments = ["-A", "shop_app", *map(str, args)]
                environment = {"SHOP_FOLDER": str(self.folder)}
                done = CliRunner().invoke(
                    command_line, arguments, env=environment, catch_exceptions=False
                )
        finally:
            del sys.modules["shop_app"]
        assert expect in (None, done.exit_code), done.output
        return done

    def cli_process(self, *args, expect=0, typed="", **environment):
        """For a command that starts processes, reads a terminal, or is to be killed."""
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

    def run_exported_test(self, folder):
        """With no S3 server within reach."""
        environment = os.environ | self.environment | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
        command = [sys.executable, "-m", "pytest", "-q", self.folder / folder]
        return subprocess.run(
            command, env=environment | NO_PLUGINS, capture_output=True, text=True, cwd=self.folder
        )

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

    def json(self, *args, own_process=False, **options):
        call = self.cli_process if own_process else self.cli
        return json.loads(call(*args, "--json", **options).stdout)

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

    def starts(self, job):
        """How often each unit has started, by its number."""
        return Counter(self.units(job))

    def wait_for_unit(self, number, job=None, times=1):
        wait_for(lambda: self.units(job).count(number) >= times, what=f"unit {number}")

    def kill_process_of_unit(self, job, traced="unit"):
        """SIGKILL the pool process in which the job's last unit has started."""
        os.kill(self.traced(traced, job)[-1]["pid"], signal.SIGKILL)

    def state(self, job):
        return self.lz.jobs.show(job.id).state

    def wait_for_state(self, job, state):
        wait_for(lambda: self.state(job) == state, what=state)

    def parked(self, job):
        self.wait_for_state(job, "quarantined")
        return self.lz.quarantine.show(job.id)

    def park(self, count, action=value_error, **how):
        """Park `count` jobs by one fault. The nth has n units, and fails at its last."""
        planned = fault(action, **how)
        jobs = [self.start(n, {n: planned}, max_attempts=1) for n in range(1, count + 1)]
        for job in jobs:
            wait_for(lambda job=job: job.state == "QUARANTINED")
        return jobs

    def records(self, job, kind=None):
        return [record for record in self.lz.jobs.log(job.id) if kind in (None, record["kind"])]

    def delivered(self, job):
        wait_for(lambda: self.records(job, "delivered"), what="delivery")

    def drain(self):
        """Returns once a one-slot worker has dealt with every message sent so far."""
        assert self.shop.callback.delay("up", name="drain").get(60) == "up"

    def callbacks(self):
        return sorted(each["name"] for each in self.traced("callback") if each["name"] != "drain")
