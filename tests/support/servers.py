"""Real servers on loopback, fetched from conda-forge where PATH has none."""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import boto3
import psutil
import pytest
import redis
import warm

from lazaretto.local import programs
from lazaretto.local.stack import free_port

KEY, SECRET, BUCKET = "test-key", "test-secret", "checkpoints"
SAFE_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
}


def isolate_environment():
    for name in list(os.environ):
        if name.startswith(("AWS_", "CELERY_", "LAZARETTO_", "FLOWER_")):
            del os.environ[name]
    os.environ.update(SAFE_ENVIRONMENT)


def wait_for(condition, seconds=60, what=None):
    """Return the first true value of `condition`.

    One that is dear, as a job's report from S3 is, is asked less often, to leave the processor to
    the workers that it waits for.
    """
    deadline = time.monotonic() + seconds
    while True:
        began = time.process_time()
        if found := condition():
            return found
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(min(0.02 + 10 * (time.process_time() - began), 0.2))


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    process = None

    def launch(self, command, log, **environment):
        command = [str(part) for part in command]
        with open(log, "ab") as output:
            self.process = warm.fork(command, log, environment) or subprocess.Popen(
                command,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.returncode is None:
            self.signal(signal.SIGKILL)
            self.process.wait()


class Redis(Server):
    def __init__(self, folder, *options):
        self.folder, self.port, self.options = folder, None, options
        folder.mkdir(exist_ok=True)
        self.start()

    def start(self):
        """It comes back empty, unless SAVE was called."""
        first = self.port is None
        while True:
            self.port = free_port() if first else self.port
            options = [
                "--bind",
                "127.0.0.1",
                "--port",
                self.port,
                "--save",
                "",
                "--dir",
                self.folder,
                *self.options,
            ]
            self.launch([programs.redis_server(print), *options], self.folder / "redis.log")
            self.url = f"redis://127.0.0.1:{self.port}/0"
            self.client = redis.Redis.from_url(self.url)
            wait_for(lambda: self.process.poll() is not None or self._answers())
            if self.process.returncode is None:  # or else another process had the port
                return

    def _answers(self):
        with suppress(redis.RedisError):
            return self.client.info("server")["process_id"] == self.process.pid


class Sentinel(Server):
    """One sentinel, which is its own quorum, for the master named "main"."""

    def __init__(self, master):
        self.port, conf = free_port(), master.folder / "sentinel.conf"
        conf.write_text(
            f"bind 127.0.0.1\nport {self.port}\ndir {master.folder}\n"
            f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
            "sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 5000\n"
        )
        command = [programs.redis_server(print), conf, "--sentinel"]
        self.launch(command, master.folder / "sentinel.log")
        self.url, self.client = f"sentinel://127.0.0.1:{self.port}/0", redis.Redis(port=self.port)
        wait_for(lambda: listens(self.port))

    def replicas(self):
        found = self.client.sentinel_slaves("main")
        return [each for each in found if each["master-link-status"] == "ok"]


class Nginx(Server):
    """A reverse proxy that passes `/ops/` on to a server, and nothing else."""

    def __init__(self, folder, upstream):
        program = shutil.which("nginx") or programs.from_conda_forge("nginx", "nginx", print)
        port = free_port()
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temporary = " ".join(f"{kind}_temp_path {folder}/nginx-{kind};" for kind in kinds)
        (conf := folder / "nginx.conf").write_text(
            f"daemon off; master_process off; user {folder.owner()} {folder.group()}; "
            f"pid {folder}/nginx.pid; events {{}} "
            f"http {{ access_log off; {temporary} server {{ listen 127.0.0.1:{port}; "
            f"location /ops/ {{ proxy_pass {upstream}; proxy_set_header Host $http_host; }} "
            "location / { return 404; } } }"
        )
        self.launch([program, "-e", "stderr", "-p", folder, "-c", conf], folder / "nginx.log")
        self.url = f"http://127.0.0.1:{port}/ops"
        wait_for(lambda: listens(port) or self.process.poll() is not None)
        assert listens(port), (folder / "nginx.log").read_text()


class Moto(Server):
    def __init__(self, folder):
        port = free_port()
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
        self.launch(command, folder / "moto.log")
        self.url = f"http://127.0.0.1:{port}"
        wait_for(lambda: listens(port))


class Hook(BaseHTTPRequestHandler):
    """Takes the calls of a webhook."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.server.status, body))
        self.send_response(self.server.status)
        self.end_headers()


class RabbitMq(Server):
    def __init__(self, folder, **settings):
        program = Path(programs.from_conda_forge("rabbitmq-server", "rabbitmq-server", print))
        port, self.names = free_port(), Server()
        (folder / "rabbitmq.conf").write_text(f"listeners.tcp.1 = 127.0.0.1:{port}\n")
        arguments = ["-kernel inet_dist_use_interface {127,0,0,1}"]
        arguments += [f"-rabbit {name} {value}" for name, value in settings.items()]
        environment = {
            "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(free_port()),
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": " ".join(arguments),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "rabbitmq"),
            "RABBITMQ_LOG_BASE": str(folder / "rabbitmq"),
        }
        # Left to itself, Erlang would start its name server as a daemon that outlives us.
        self.names.launch([program.parent / "epmd"], folder / "epmd.log", **environment)
        wait_for(lambda: listens(int(environment["ERL_EPMD_PORT"])))
        self.launch([program], folder / "rabbitmq.log", **environment)
        self.url = f"amqp://127.0.0.1:{port}//"
        self.ready = lambda: wait_for(lambda: listens(port), 120)

    def serving(self):
        """For a fixture: yield the server once it is ready, and end it afterwards."""
        try:
            self.ready()
            yield self
        finally:
            self.kill()
            self.names.kill()


def postgres_programs(folder):
    """PostgreSQL refuses to run as root, and no other user may look into root's cache.

    So for root the programs are installed into `folder`.
    """
    cache = folder if os.geteuid() == 0 else None
    return Path(programs.from_conda_forge("postgresql", "postgres", print, cache)).parent


def unprivileged(folder):
    """Return what goes before a command that refuses to run as root, and is to own `folder`."""
    if os.geteuid():
        return []
    shutil.chown(folder, "nobody")
    return ["setpriv", "--reuid=nobody", "--clear-groups"]


class Postgres(Server):
    def __init__(self, *settings, syncs=False, programs_in=None):
        self.folder = Path(tempfile.mkdtemp(prefix="lazaretto-postgres-"))
        self.port = free_port()
        self.programs_in = programs_in or postgres_programs(self.folder)
        self._options = ["-h", "127.0.0.1", "-p", self.port, "-k", "", "-c", f"fsync={syncs}"]
        self._options += [f"--{setting}" for setting in settings]
        self.url = f"postgresql+psycopg://test@127.0.0.1:{self.port}/postgres"
        self._run("initdb", "-D", "data", "-U", "test", "-A", "trust", "--no-sync")
        self._start("data")

    def _run(self, program, *arguments):
        command = [*unprivileged(self.folder), self.programs_in / program, *map(str, arguments)]
        subprocess.run(command, check=True, capture_output=True, cwd=self.folder)

    def _start(self, data):
        command = [self.programs_in / "postgres", "-D", self.folder / data, *self._options]
        self.launch([*unprivileged(self.folder), *command], log := self.folder / f"{data}.log")
        wait_for(lambda: "ready to accept" in log.read_text())

    def replicate(self):
        """Make a replica that gets nothing more from now on."""
        server = ["-h", "127.0.0.1", "-p", self.port, "-U", "test"]
        self._run("pg_basebackup", *server, "-D", "replica", "--checkpoint=fast", "--no-sync")

    def fail_over(self):
        """Have the replica take the place of this server."""
        self._crash()
        self._start("replica")

    def _crash(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def stop(self):
        self._crash()
        shutil.rmtree(self.folder)


class MySql(Server):
    """MySQL from conda-forge or, given its `program`, MariaDB."""

    def __init__(self, folder, program=None):
        self.port = free_port()
        options = ["--no-defaults", f"--datadir={folder}/data", f"--user={getpass.getuser()}"]
        if program:
            home = f"--basedir={Path(program).parents[1]}"
            (folder / "data").mkdir()
            options += [home, "--skip-grant-tables"]
        else:
            program = programs.from_conda_forge("mysql-server", "mysqld", print)
            subprocess.run(
                [program, *options, "--initialize-insecure"], check=True, capture_output=True
            )
            options += ["--mysqlx=off", "--skip-log-bin", "--performance-schema=off"]
            options += ["--tls-version="]
        options += ["--bind-address=127.0.0.1", f"--port={self.port}", "--socket="]
        self.launch([program, *options, "--innodb-flush-log-at-trx-commit=2"], folder / "mysql.log")
        self.url = f"mysql+pymysql://root@127.0.0.1:{self.port}/"
        wait_for(lambda: "ready for connections" in (folder / "mysql.log").read_text())


def needed_program(name):
    """Return the path of a program that only Debian has, or skip the test."""
    if not (program := shutil.which(name)):
        assert not os.environ.get("CI"), f"CI must have {name}"
        pytest.skip(f"{name} is not on PATH")
    return program


class PgBouncer(Server):
    """In transaction mode. By default it has one session on the server, for all its clients."""

    def __init__(self, postgres, program, sessions=1):
        folder, self.port = postgres.folder, free_port()
        (conf := folder / f"pgbouncer-{self.port}.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {sessions}\n"
        )
        copy = shutil.copy(program, folder / f"pgbouncer-{self.port}")
        self.launch([*unprivileged(folder), copy, conf], folder / "pgbouncer.log")
        self.url = f"postgresql://test@127.0.0.1:{self.port}/postgres"
        wait_for(lambda: listens(self.port))


class SeaweedFs(Server):
    def __init__(self, folder):
        program = shutil.which("weed") or programs.from_conda_forge("seaweedfs", "weed", print)
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        options = {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.port.iceberg": 0}
        options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 0}
        flags = (f"-{name}={value}" for name, value in (ports | options).items())
        self.launch([program, "server", "-s3", *flags], folder / "weed.log")
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        wait_for(lambda: listens(ports["s3.port"]), 120)
        client = boto3.Session().client("s3", endpoint_url=self.url)
        client.create_bucket(Bucket=BUCKET)
        # A new server takes one write, and holds the next for 15 seconds while it makes volumes.
        # A store would time out and send that one twice.
        for number in range(5):
            client.put_object(Bucket=BUCKET, Key=f"ready/{number}", Body=b"1")


def make_certificate(folder, name="IP:127.0.0.1"):
    """Return the paths of a new key and of its self-signed certificate for `name`."""
    key, certificate = folder / "private.key", folder / "public.crt"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-keyout", key, "-out", certificate, "-addext", f"subjectAltName={name}"]
    subprocess.run([*make.split(), *files], check=True, capture_output=True)
    return key, certificate


def minio_program():
    return shutil.which("minio") or programs.from_conda_forge("minio-server", "minio", print)


class Minio(Server):
    def __init__(self, folder, *, tls=False):
        self.port = free_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.certificate = str(make_certificate(folder)[1]) if tls else None
        options = ["--address", f"127.0.0.1:{self.port}", *["--certs-dir", folder] * tls]
        self.launch(
            [minio_program(), "server", folder / "data", *options],
            folder / "minio.log",
            MINIO_ROOT_USER=KEY,
            MINIO_ROOT_PASSWORD=SECRET,
            MINIO_BROWSER="off",
            MINIO_UPDATE="off",
            MINIO_CALLHOME_ENABLE="off",
            MINIO_CI_CD="on",
        )
        wait_for(lambda: listens(self.port))
        self.client = boto3.Session().client("s3", endpoint_url=self.url, verify=self.certificate)
        wait_for(self._make_bucket)

    def _make_bucket(self):
        with suppress(self.client.exceptions.ClientError):
            return self.client.create_bucket(Bucket=BUCKET)
