import os

import pytest
from celery import Celery
from cluster import Cluster
from local_stack import Folder
from proxy import Proxy
from servers import SAFE_ENVIRONMENT, Minio, Postgres, SeaweedFs, isolate_environment

from lazaretto import Lazaretto

isolate_environment()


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
    cluster = Cluster(tmp_path, minio.url)
    yield cluster
    cluster.close()
    for worker in cluster.workers:
        print(f"--- {worker.name}\n{worker.output[-6000:]}")


@pytest.fixture
def proxy(cluster, minio):
    """Puts itself between the cluster and its S3 server."""
    proxy = Proxy(minio.port)
    cluster.endpoint = proxy.url
    yield proxy
    proxy.close()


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
