"""Ways to make a Redis that is up refuse every write, each for the length of a `with` block."""

import os
from contextlib import contextmanager

from servers import wait_for

from lazaretto.local.stack import free_port


@contextmanager
def configured(server, name, value):
    [before] = server.client.config_get(name).values()
    server.client.config_set(name, value)
    yield
    server.client.config_set(name, before)


@contextmanager
def read_only(server):
    """As the old master is after a failover. Whoever is in a blocking read gets UNBLOCKED."""
    server.client.replicaof("127.0.0.1", free_port())
    yield
    server.client.replicaof("NO", "ONE")


@contextmanager
def master_down(server):
    with configured(server, "replica-serve-stale-data", "no"), read_only(server):
        yield


def full(server):
    return configured(server, "maxmemory", 1)


def without_replicas(server):
    return configured(server, "min-replicas-to-write", 1)


@contextmanager
def unable_to_save(server):
    (in_the_way := server.folder / "dump.rdb").mkdir()
    with configured(server, "save", "3600 1"):
        server.client.bgsave()
        wait_for(lambda: server.client.info()["rdb_last_bgsave_status"] == "err")
        yield
    in_the_way.rmdir()


@contextmanager
def loading(server):
    """It restarts, and then takes some seconds to read its data."""
    server.client.mset({f"filler:{number}": os.urandom(2048) for number in range(400)})
    server.client.save()
    server.kill()
    server.options = "--key-load-delay", 25000, "--loading-process-events-interval-bytes", 1024
    server.start()
    yield
    wait_for(lambda: not server.client.info()["loading"])
