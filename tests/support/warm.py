"""Starts `python -m celery` and `python -m lazaretto` without the second that their imports take.

A template process has done the imports, and forks a real process for each command. A command is
started in the ordinary way if the template could have read a setting that differs for it.
"""

import atexit
import functools
import gc
import importlib
import itertools
import json
import marshal
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

HERE = Path(__file__).parent
PYTHONPATH = f"{HERE}{os.pathsep}{HERE.parent}"
# For a test that looks at how a process was started: `start_worker(**FRESH)`.
FRESH = {"FRESH_INTERPRETER": "1"}
IMPORTS = (
    "celery.apps.worker",
    "celery.backends.redis",
    "celery.bin.celery",
    "celery.concurrency.prefork",
    "celery.worker.consumer",
    "kombu.transport.redis",
    "lazaretto.app",
    "lazaretto.sources",
    "lazaretto.storage.backends.s3",
    "lazaretto.worker.main.boot",
)
# None of `IMPORTS` reads these while it is imported.
_READ_LATER = ("AWS_", "FLOWER_", "LAZARETTO_", "PYTEST_", "SHOP", "TMPDIR")
_NO_AWS_FILES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
# Two take turns, so that a worker and its successor have different hash seeds, as real ones have.
_turns = itertools.cycle("ab")
_usual = {}


def read_aws_models_once():
    """Have all of a process's boto3 sessions share the parsing of AWS's descriptions."""
    from botocore.loaders import JSONFileLoader

    parse = JSONFileLoader().load_file
    packed = functools.cache(lambda path: marshal.dumps(json.loads(json.dumps(parse(path)))))
    # Each gets a copy, because a client changes the description that it is given.
    JSONFileLoader.load_file = staticmethod(lambda path: marshal.loads(packed(path)))


def enable():
    """Use templates from now on. Benchmarks do not, since they time and weigh real workers."""
    _usual["folder"] = os.getcwd()
    read_aws_models_once()


def fork(command, log, given):
    """Start the command in a session of its own, or return None if it needs a fresh interpreter.

    `given` has the environment variables that the test adds for it.
    """
    is_ours = command[:3] in ([sys.executable, "-m", name] for name in ("celery", "lazaretto"))
    # The other pools patch or inspect the interpreter that they are started in.
    has_other_pool = any(part.startswith(("--pool", "-P")) for part in command)
    is_usual = _read_early(given) == {("PYTHONPATH", PYTHONPATH)}
    if not is_ours or has_other_pool or not is_usual or os.getcwd() != _usual.get("folder"):
        return None
    environment = os.environ | given
    template = _template(next(_turns), _read_early(environment))
    return Forked(template, command, log, environment)


def _read_early(environment):
    """Return the variables that an interpreter's start or its imports could depend on."""
    return frozenset(item for item in environment.items() if not item[0].startswith(_READ_LATER))


class _Template:
    """The test's end of a template process, which ends when the test's process does."""

    def __init__(self, environment):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "warm", str(theirs.fileno())],
                env=dict(environment) | _NO_AWS_FILES,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            self._line = ours.makefile("rw")
        self._lock = threading.Lock()
        atexit.register(self._process.kill)

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._line, flush=True)
            return json.loads(self._line.readline())


@functools.cache
def _template(turn, environment):
    return _Template(environment)


class Forked:
    """A process that a template has forked, with the methods of `subprocess.Popen`."""

    def __init__(self, template, command, log, environment):
        self._template = template
        self.args = command
        self.returncode = None
        self.pid = template.ask(command=command, log=str(log), environment=environment)

    def poll(self):
        if self.returncode is None:
            self.returncode = self._template.ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=None):
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _prepare():
    import boto3

    for name in IMPORTS:
        importlib.import_module(name)
    read_aws_models_once()
    keys = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused"}
    client = boto3.Session(**keys).client("s3", "us-east-1", endpoint_url="http://127.0.0.1:1")
    client.get_paginator("list_objects_v2")
    # Celery collects garbage before it forks each pool process, and need not look at all this.
    gc.collect()
    gc.freeze()


def _serve(connection):
    """Answer requests. Returns a request in the process that was forked for it, or else None."""
    codes = {}
    with connection, connection.makefile("rw") as line:
        while request := json.loads(line.readline() or "null"):
            if pid := request.get("poll"):
                if pid not in codes and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    codes[pid] = os.waitstatus_to_exitcode(ended[1])
                print(json.dumps(codes.get(pid)), file=line, flush=True)
            elif pid := os.fork():
                codes.pop(pid, None)
            else:
                # It answers for itself, so that its group is there before a test can signal that.
                os.setsid()
                with open(request["log"], "ab") as log:
                    os.dup2(log.fileno(), 1)
                    os.dup2(log.fileno(), 2)
                print(os.getpid(), file=line, flush=True)
                return request
    return None


def _become(request):
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    sys.argv = request["command"][2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _prepare()
    if request := _serve(socket.socket(fileno=int(sys.argv[1]))):
        _become(request)
