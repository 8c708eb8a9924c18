"""One suite for every store."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from cases import long
from moto import mock_aws
from servers import BUCKET

from lazaretto.model import events as ev
from lazaretto.storage.backends.base import all_names
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.backends.urls import open_store, probe
from lazaretto.storage.log.writer import Log

REAL = ["memory", "directory", "minio", long("seaweedfs"), long("postgres")]


@pytest.fixture(params=[*REAL, "moto"])
def store(request, tmp_path, monkeypatch):
    if request.param == "memory":
        yield MemoryStore()
    elif request.param == "directory":
        yield open_store((tmp_path / "a b").as_uri())
    elif request.param == "postgres":
        yield open_store(f"{request.getfixturevalue('postgres').url}?table=t{uuid.uuid4().hex}")
    elif request.param in ("minio", "seaweedfs"):
        monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue(request.param).url)
        yield open_store(f"s3://{BUCKET}/{uuid.uuid4().hex}/")
    else:
        monkeypatch.setenv("MOTO_S3_CUSTOM_ENDPOINTS", "http://127.0.0.1:1")
        with mock_aws():
            boto3.client("s3").create_bucket(Bucket=BUCKET)
            yield open_store(f"s3://{BUCKET}")


def test_the_first_write_stands(store):
    assert store.get("a/b") is None
    assert store.create("a/b", b"\x00first")
    assert not store.create("a/b", b"second")
    assert store.get("a/b") == b"\x00first"


def test_deleting_is_idempotent_and_frees_the_key(store):
    store.create("a/b", b"first")
    store.delete("a/b")
    store.delete("a/b")
    assert store.create("a/b", b"")
    assert store.get("a/b") == b""


@pytest.mark.parametrize("store", [*REAL[1:], "moto"], indirect=True)
def test_a_folder_is_cleared_at_every_depth_and_its_neighbours_stay(store):
    inside = ["d/a_/x", "d/a_/deep/x", "d/a_/deep/er/x"]
    beside = ["d/x", "d/ab/x", "d/a_0/x", "d/a_-1/x", "d/a_1/deep/x"]
    for key in inside + beside:
        store.create(key, b"")
    store.clear("d/a_")
    store.clear("d/never")
    assert [key for key in inside + beside if store.get(key) is not None] == beside


def test_many_are_deleted_at_once(store):
    for name in "abc":
        store.create(f"f/{name}", b"")
    store.delete()
    store.delete("f/a", "f/c", "f/never")
    assert store.names("f") == ["b"]


def test_names_are_sorted_and_of_one_folder(store):
    for key in ("f/b", "f/a", "f/~c", "f/a-1", "f/sub/d", "fx/e"):
        store.create(key, b"")
    assert store.names("f") == ["a", "a-1", "b", "~c"]
    assert store.names("f", after="a", limit=2) == ["a-1", "b"]
    assert store.names("none") == []


@pytest.mark.parametrize("store", REAL, indirect=True)
@pytest.mark.long
def test_a_listing_goes_past_a_thousand(store):
    names = [f"{n:04}" for n in range(1005)]
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda name: store.create(f"f/{name}", b""), names))
    assert list(all_names(store, "f")) == names


# moto's conditional write is not atomic.
@pytest.mark.parametrize("store", REAL, indirect=True)
def test_of_racing_writers_exactly_one_wins(store):
    with ThreadPoolExecutor(6) as threads:
        for key in map("race/{}".format, range(30)):
            won = list(threads.map(store.create, [key] * 6, [bytes([n]) for n in range(6)]))
            assert won.count(True) == 1
            assert store.get(key) == bytes([won.index(True)])


def test_the_probe_passes_and_leaves_nothing(store):
    probe(store)
    assert store.names("probes") == []


def test_a_log_fences_its_stale_writer(store):
    first, second = Log(store, "Any id/..", "first"), Log(store, "Any id/..", "second")
    assert first.append(ev.Created(id="Any id/..", task="t"))
    assert second.load().append(ev.Requeued(why="taken over"))
    assert not first.append(ev.Delivered())
    assert first.catch_up()
    assert first.state == second.state
