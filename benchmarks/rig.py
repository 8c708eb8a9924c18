"""Real workers for the benchmarks, on a directory, on MinIO, or on MinIO behind a delay."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cluster import HERE, ROOT, Cluster
from measuring import sized
from proxy import Proxy
from servers import Minio, isolate_environment


class Rig(Cluster):
    @property
    def environment(self):
        return super().environment | {"PYTHONPATH": f"{ROOT}:{HERE}:{Path(__file__).parent}"}

    def with_workers(self, count=1, *options, jobs="bench_jobs"):
        for _ in range(count):
            self.start_worker("--include", jobs, *options).ready()
        return self

    def send(self, task, *args, **kwargs):
        return self.shop.app.send_task(task, args, kwargs)

    def timed(self, *args, **kwargs):
        return self.send("timed", *args, **kwargs).get(3600)


@contextmanager
def rigs():
    """Gives `make(store, delay)`, where `store` is "directory", "minio" or "proxy"."""
    isolate_environment()
    with ExitStack() as undo:
        root = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="lazaretto-bench-")))
        minio = Minio(root)
        undo.callback(minio.kill)

        def make(store, delay=0):
            rig = Rig(Path(tempfile.mkdtemp(dir=root)), minio.url)
            rig.minio, rig.given["lease_seconds"] = minio, 10
            if store == "directory":
                rig.given["store"] = (rig.folder / "store").as_uri()
            if store == "proxy":
                rig.proxy = Proxy(minio.port)
                undo.callback(rig.proxy.close)
                rig.proxy.fault = lambda method, path: time.sleep(delay)
                rig.endpoint = rig.proxy.url
            undo.callback(rig.close)
            return rig

        yield make


def peer(name, *arguments):
    """Return what `peers.py` has measured, in the Python that the first argument names."""
    command = [sys.argv[1], Path(__file__).with_name("peers.py"), name, *map(str, arguments)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])


def run_parts(*parts, names=sys.argv[1:]):
    """Run the parts with these names, or else all, each on servers of its own."""
    for part in parts:
        if part.__name__ in (names or [part.__name__]):
            with rigs() as make:
                part(make)


def interleaved(rounds, **measures):
    """Each measure's samples, taken in turn."""
    rounds = sized(rounds, min(rounds, 3), 1)
    taken = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: [each[name] for each in taken] for name in measures}


def spread(samples):
    return f"{statistics.median(samples):.4g} ({min(samples):.4g} to {max(samples):.4g})"


def report(title, over, under, target):
    """The ratio is of each round's pair, so that a slow minute weighs on both."""
    ratios = [a / b for a, b in zip(over, under, strict=True)]
    print(
        f"| {title} | {spread(over)} | {spread(under)} | {spread(ratios)} | {target} |", flush=True
    )
