import gc
import os
import threading
from http.server import HTTPServer
from itertools import groupby, islice

import pytest
import warm
from celery import Celery
from cluster import Cluster
from local_stack import Folder
from proxy import Proxy
from servers import SAFE_ENVIRONMENT, Hook, Minio, Postgres, SeaweedFs, isolate_environment

from lazaretto import Lazaretto

isolate_environment()
warm.enable()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # It makes a million objects that stay, and each search for garbage would visit them all.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Have each of xdist's processes begin with its share of the slow tests.

    xdist gives each process one stretch of the list. With the quick tests at the end of each, all
    processes finish together, and no core is idle while the last slow test waits.
    """
    count = getattr(config, "workerinput", {}).get("workercount", 1)
    shares = [[] for _ in range(count)]
    slow = sorted((item for item in items if _turn(item)), key=_turn)
    # The tests of a file stay together, since they may have a server in common.
    for _, group in groupby(slow, lambda item: (_turn(item), item.path)):
        min(shares, key=len).extend(group)
    quick = (item for item in [*items] if not _turn(item))
    ordered = []
    for number, share in enumerate(shares):
        stretch = (len(items) - len(ordered)) // (count - number)
        ordered += [*share, *islice(quick, max(0, stretch - len(share)))]
    items[:] = [*ordered, *quick]


def _turn(item):
    """Return how early a slow test is to run, from 1, or None for a quick test."""
    if item.get_closest_marker("timeout"):  # It needs more than the usual time.
        return 1
    if "shared" in item.fixturenames:
        return 2
    return 3 if {"cluster", "here"} & {*item.fixturenames} else None


@pytest.fixture(autouse=True)
def safe_environment():
    yield
    os.environ.update(SAFE_ENVIRONMENT)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    yield server
    server.kill()


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    server = SeaweedFs(tmp_path_factory.mktemp("seaweedfs"))
    yield server
    server.kill()


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.stop()


@pytest.fixture
def cluster(tmp_path, minio):
    """A cluster of the test's own, with no worker yet. The test may break any part of it."""
    cluster = Cluster(tmp_path, minio.url)
    yield cluster
    cluster.close()
    for worker in cluster.workers:
        print(f"--- {worker.name}\n{worker.output[-6000:]}")


@pytest.fixture(scope="session")
def spare_clusters():
    spare = []
    yield spare
    for cluster in spare:
        cluster.close()


@pytest.fixture(autouse=True)
def no_idle_worker(request, spare_clusters):
    """A process runs its tests of `shared` in a row, and that worker is of no use after them."""
    while spare_clusters and "shared" not in request.fixturenames:
        spare_clusters.pop().close()


@pytest.fixture
def shared(spare_clusters, tmp_path_factory, minio):
    """A cluster with one worker of one slot and no jobs, which later tests use again.

    Units may crash, but the test must leave the worker, Redis and the settings as they are.
    """
    if spare_clusters:
        cluster = spare_clusters.pop()
    else:
        cluster = Cluster(tmp_path_factory.mktemp("shared"), minio.url)
        cluster.start_worker()
    os.environ["AWS_ENDPOINT_URL"] = minio.url
    yield cluster
    [worker] = cluster.workers
    print(f"--- {worker.name}\n{worker.output[-6000:]}")
    try:
        assert worker.alive
        cluster.clear()
    except BaseException:
        cluster.close()
        raise
    spare_clusters.append(cluster)


@pytest.fixture
def proxy(cluster, minio):
    """Puts itself between the cluster and its S3 server."""
    proxy = Proxy(minio.port)
    cluster.endpoint = proxy.url
    yield proxy
    proxy.close()


@pytest.fixture
def hook(cluster):
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.calls, server.status = [], 200
        cluster.given["webhook_url"] = f"http://127.0.0.1:{server.server_port}/s3cr3t"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def lz():
    """For jobs that are called in this process."""
    return Lazaretto(Celery("here", set_as_current=False))


@pytest.fixture
def here(tmp_path):
    folder = Folder(tmp_path)
    yield folder
    folder.close()


@pytest.fixture
def write(tmp_path):
    def write(content, name="in.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write
