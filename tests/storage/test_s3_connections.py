"""S3 over TLS, with keys that change, and when it does not answer."""

import os
import socket
import ssl
import threading
import uuid

import pytest
from servers import BUCKET, KEY, SECRET, Minio, make_certificate

from lazaretto.errors import Misconfigured, Unavailable
from lazaretto.sources._s3 import S3Object, open_bucket
from lazaretto.sources.text.raw import RawFile
from lazaretto.storage.backends.urls import open_store


@pytest.fixture(autouse=True)
def fresh_inputs():
    open_bucket.cache_clear()
    yield
    open_bucket.cache_clear()


@pytest.mark.long
def test_a_large_value_that_is_already_stored_is_recognised_over_tls(tmp_path, monkeypatch):
    server = Minio(tmp_path, tls=True)
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_CA_BUNDLE", server.certificate)
        store = open_store(f"s3://{BUCKET}/jobs")
        for size in (0, 200_000, 2**18, 2**20, 12 * 2**20, 40 * 2**20):
            data = os.urandom(size)
            assert [store.create(f"a/{size}", data) for _ in range(3)] == [True, False, False]
            assert store.get(f"a/{size}") == data
    finally:
        server.kill()


def test_a_small_write_takes_one_round_trip(minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    store, sent = open_store(f"s3://{BUCKET}/{uuid.uuid4().hex}"), []
    events = store.bucket.client.meta.events
    events.register("before-send.s3.PutObject", lambda request, **_: sent.append(request.headers))
    store.create("a/b", bytes(40_000))
    assert ["Expect" in headers for headers in sent] == [False]


def test_a_tls_error_inside_a_body_is_an_outage(tmp_path, monkeypatch):
    key, certificate = make_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    def answer_with_a_bad_record():
        for _ in range(2):
            with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
                connection.recv(65536)
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nbegun")
                os.write(connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_with_a_bad_record, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        with pytest.raises(Unavailable, match="SSLError"):
            open_store(f"s3://{BUCKET}/jobs").get("a/b")
        with pytest.raises(Unavailable, match="SSLError"):
            S3Object(BUCKET, "in").read()


@pytest.mark.parametrize("at_first", ["", "aws_access_key_id=old\naws_secret_access_key=old"])
def test_keys_are_read_again_once_their_file_is_right(minio, tmp_path, monkeypatch, at_first):
    (file := tmp_path / "credentials").write_text(f"[default]\n{at_first}")
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    prefix = uuid.uuid4().hex
    store = open_store(f"s3://{BUCKET}/{prefix}")
    with pytest.raises(Misconfigured, match="keys"):
        store.create("a/b", b"c")
    # These two have read the file, and are not refused until it has been replaced.
    assert store.bucket.client
    assert open_bucket(BUCKET).client
    file.write_text(f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}")
    assert store.create("a/b", b"c")
    RawFile(f"s3://{BUCKET}/{prefix}/a/b")
    assert S3Object(BUCKET, f"{prefix}/a/b").read() == b"c"


def test_a_caller_tries_a_silent_server_twice_and_briefly(monkeypatch):
    monkeypatch.setattr("lazaretto.storage.backends.base.Patience.seconds", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        store, tries = open_store(f"s3://{BUCKET}/jobs"), []
        store.bucket.client.meta.events.register("before-send.s3", lambda **_: tries.append(1))
        with pytest.raises(Unavailable, match="ReadTimeout"):
            store.create("a/b", b"")
    assert (len(tries), store.bucket.client.meta.config.read_timeout) == (2, 0.2)
