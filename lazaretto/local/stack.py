"""Starts, tends and stops the local processes."""

import json
import math
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import redis

from lazaretto.errors import Unavailable
from lazaretto.local import programs, reaper
from lazaretto.local.home import ENTRY, VARIABLE, Home, RunningStack
from lazaretto.storage.backends.urls import open_store
from lazaretto.storage.catalog import Catalog

LOOPBACK = "127.0.0.1"
_CELERY = (sys.executable, "-m", "celery", "-q", "-A", ENTRY)
_TIME_TO_FINISH_A_UNIT = 5
_FAILED_STARTS = 3
_STEADY_SECONDS = 30.0
_FIRST_DELAY = 0.25


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _last_line(log: Path, start: int = 0) -> str:
    lines = log.read_bytes()[start:].decode(errors="replace").strip().splitlines()
    return " ".join(lines[-1:])[:300]


class LocalStack:
    """A Redis, a worker and Flower, as subprocesses of one command.

    Use it in a `with` block. Nothing that it starts outlives this process, even after a SIGKILL.
    """

    def __init__(
        self,
        home: Home,
        target: str | None,
        say: Callable[[str], object],
        only: str | None = None,
        *,
        drill: str | None = None,
        borrows: bool = False,
    ) -> None:
        """Start nothing yet.

        It runs `only` one job, or a `drill`, which `borrows` the app's own store and broker.
        """
        self._home = home
        self._say = say
        self._borrows = borrows
        self._redis: subprocess.Popen[bytes] | None = None
        self.running = RunningStack(
            home=str(home.path),
            store=home.store_url,
            folder=os.getcwd(),
            target=target,
            only=only,
            drill=drill,
        )
        self._environment = dict(os.environ)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._worker: subprocess.Popen[bytes] | None = None
        self._workers_started = 0
        self._quiet = True
        self._flower: subprocess.Popen[bytes] | None = None
        self._flower_socket: socket.socket | None = None
        self._flower_log = home.path / "flower.log"
        self._flower_log_start = 0
        self._flower_restarts = FlowerRestarts()
        self._flower_due = math.inf

    def __enter__(self) -> Self:
        server = None if self._borrows else programs.redis_server(self._say)
        self._scratch = Path(tempfile.mkdtemp(prefix="lazaretto-stack-"))
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", reaper.__file__, self._scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
            pass_fds=[lock.fileno() for lock in self._home.locks],
        )
        try:
            if server:
                self._start_redis(server)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        assert self._reaper.stdin
        self._home.withdraw(self.running)
        if self._flower_socket:
            self._flower_socket.close()
        if self._worker:
            with suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
                self._worker.terminate()
                self._worker.wait(_TIME_TO_FINISH_A_UNIT)
        self._reaper.stdin.close()
        while self._reaper.poll() is None:
            with suppress(KeyboardInterrupt):
                for process in self._processes:  # a zombie would look alive to the reaper
                    process.poll()
                time.sleep(0.02)

    def _start(
        self, name: str, command: list[str], *, quiet: bool = True, pass_fds: Sequence[int] = ()
    ) -> subprocess.Popen[bytes]:
        assert self._reaper.stdin
        with (self._home.path / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log if quiet else sys.stderr,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                pass_fds=pass_fds,
            )
        self._reaper.stdin.write(b"%d\n" % process.pid)
        self._processes.append(process)
        return process

    def _start_redis(self, server: str) -> None:
        # Other users of this machine can reach loopback, and a message makes a worker run code.
        password = secrets.token_hex(16)
        port = free_port()
        config = self._scratch / "redis.conf"
        config.write_text(
            f'bind {LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\n'
            f"dir {json.dumps(str(self._scratch))}\nloglevel warning\n"
        )
        self._redis = self._start("redis", [server, str(config)])
        self.running.redis = f"redis://:{password}@{LOOPBACK}:{port}/0"
        with redis.Redis.from_url(self.running.redis) as client:
            while True:
                self.tend()
                with suppress(redis.RedisError):
                    client.ping()
                    break
                time.sleep(0.02)
        if not self.running.drill:
            self._home.share(self.running)
        self._environment |= self.running.celery_variables

    def start_worker(self, *, quiet: bool = True) -> None:
        self._workers_started += 1
        self._quiet = quiet
        self._describe()
        options = ["--concurrency=2", "--pool=prefork", "--loglevel=INFO", "--task-events"]
        options += ["--without-mingle", "--without-gossip"]
        if drill := self.running.drill:  # one slot, so that the kill hits one run
            options[0:1] = ["--concurrency=1", f"--queues={drill}"]
        name = f"--hostname={drill or 'local'}-{self._workers_started}@%h"
        self._worker = self._start("worker", [*_CELERY, "worker", name, *options], quiet=quiet)

    def start_flower(self, port: int) -> str:
        """Start Flower, and return its URL. `tend` starts it again if it dies.

        We listen on the port, and hand the socket to Flower. In the seconds that Flower takes to
        start, another stack could otherwise take the port, and the URL would show that one's jobs.
        """
        try:
            self._flower_socket = socket.create_server((LOOPBACK, port))
        except OSError:
            self._flower_socket = socket.create_server((LOOPBACK, 0))
        bound = self._flower_socket.getsockname()[1]
        url = f"http://{LOOPBACK}:{bound}"
        if port not in (0, bound):
            self._say(f"Port {port} is taken or not allowed, so Flower is at {url}.")
        self.running.flower_socket = self._flower_socket.fileno()
        self._environment["LAZARETTO_FLOWER_ALLOW_CHANGES"] = "true"
        self._launch_flower()
        return url

    def _launch_flower(self) -> None:
        assert self._flower_socket
        self._describe()
        self._flower_log.touch()
        self._flower_log_start = self._flower_log.stat().st_size
        command = [sys.executable, "-m", "lazaretto", "-A", ENTRY, "flower"]
        command += [f"--address={LOOPBACK}", f"--port={self._flower_socket.getsockname()[1]}"]
        self._flower = self._start("flower", command, pass_fds=[self._flower_socket.fileno()])
        self._flower_restarts.started()

    def _tend_flower(self) -> None:
        if time.monotonic() > self._flower_due:
            self._flower_due = math.inf
            self._launch_flower()
        if not (flower := self._flower) or (code := flower.poll()) is None:
            return
        self._flower = None
        self._kill(flower)
        last = _last_line(self._flower_log, self._flower_log_start) if code > 0 else ""
        why = last or (f"exit code {code}" if code >= 0 else signal.strsignal(-code))
        if (delay := self._flower_restarts.died(code)) is None:
            assert self._flower_socket
            self._flower_socket.close()
            self._say(
                f"Flower cannot start ({why}). Jobs go on without it. See {self._flower_log}."
            )
        else:
            self._say(f"Flower has stopped ({why}), and is started again in {delay:g} s.")
            self._flower_due = time.monotonic() + delay

    def _describe(self) -> None:
        catalog = Catalog(open_store(self._home.store_url))
        queues = {log.state.queue for log in catalog.views(catalog.ids("live"))}
        self.running.queues = sorted(filter(None, queues))
        self._environment[VARIABLE] = self.running.model_dump_json()

    def kill_worker(self) -> int:
        """SIGKILL the worker with all its processes, as the loss of a machine would."""
        assert self._worker
        worker = self._worker
        self._worker = None
        self._kill(worker)
        return worker.pid

    def _kill(self, process: subprocess.Popen[bytes]) -> None:
        assert self._reaper.stdin
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        self._reaper.stdin.write(b"-%d\n" % process.pid)

    def worker_has_exited(self) -> bool:
        return self._worker is not None and self._worker.poll() is not None

    def tend(self) -> None:
        """Replace a worker that was killed or a Flower that died, as a process manager would."""
        if self._redis and self._redis.poll() is not None:
            raise Unavailable(f"The local Redis has stopped. See {self._home.path / 'redis.log'}.")
        if self._worker and (code := self._worker.poll()) is not None:
            if code > 0:
                log = self._home.path / "worker.log"
                more = "" if self.running.drill else f" See {log}."  # A drill's is removed.
                raise Unavailable(f"The worker has stopped ({_last_line(log)}).{more}")
            time.sleep(0.5)  # for its monitor to end the subprocesses of its units
            self.kill_worker()
            self.start_worker(quiet=self._quiet)
        self._tend_flower()


class FlowerRestarts:
    """Keeps count of a Flower's deaths, so that one which cannot live is not restarted for ever."""

    def __init__(self) -> None:
        self._started_at = 0.0
        self._failed_starts = 0
        self._delay = _FIRST_DELAY

    def started(self) -> None:
        self._started_at = time.monotonic()

    def died(self, exit_code: int) -> float | None:
        """Note a death, and return the seconds until the next start, or None if there is none."""
        was_steady = time.monotonic() - self._started_at > _STEADY_SECONDS
        self._failed_starts = self._failed_starts + 1 if exit_code > 0 and not was_steady else 0
        self._delay = min(2 * (_FIRST_DELAY if was_steady else self._delay), _STEADY_SECONDS)
        return self._delay if self._failed_starts < _FAILED_STARTS else None
