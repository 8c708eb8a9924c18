"""Buckets as companies set them up: locked, encrypted, versioned, and with archived objects."""

import json
import os
import uuid

import boto3
import pytest
from cluster import ROOT
from inline import Bench
from moto import mock_aws
from proxy import Proxy
from servers import BUCKET

from lazaretto import LazarettoError, sources
from lazaretto.errors import Unavailable
from lazaretto.operations.upkeep.doctor import check_bucket
from lazaretto.sources._s3 import S3Object, open_bucket
from lazaretto.sources.text.raw import RawFile
from lazaretto.storage.backends.urls import open_store, probe

DENIAL = (403, "AccessDenied", "User ann is not authorized to perform kms:Decrypt on key 1234")


@pytest.fixture
def s3(minio):
    """A proxy to a real server, which the store and the inputs go through."""
    proxy = Proxy(minio.port)
    os.environ["AWS_ENDPOINT_URL"] = proxy.url
    open_bucket.cache_clear()
    yield proxy
    open_bucket.cache_clear()
    proxy.close()


@pytest.fixture
def aws():
    del os.environ["AWS_ENDPOINT_URL"]
    open_bucket.cache_clear()
    with mock_aws():
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket=BUCKET)
        yield client
    open_bucket.cache_clear()


def levels(store):
    return {each.check: each.level for each in check_bucket(store)}


def test_a_bucket_with_object_lock_takes_our_writes(minio, s3):
    name = f"locked-{uuid.uuid4().hex}"
    minio.client.create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    lock = {"ObjectLockEnabled": "Enabled", "Rule": rule}
    minio.client.put_object_lock_configuration(Bucket=name, ObjectLockConfiguration=lock)
    store = open_store(f"s3://{name}/jobs")
    sums = []
    store.bucket.client.meta.events.register(
        "before-send.s3.PutObject", lambda request, **_: sums.append(request.headers["Content-MD5"])
    )
    probe(store)
    assert store.create("a/b", b"")
    assert sums[-1] == b"1B2M2Y8AsgTpgAmY7PhCfg=="  # RFC 1321's digest of nothing
    assert "Object Lock keeps them" in next(check_bucket(store)).detail


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("?kms_key_id=arn:aws:kms:us-east-1:1:key/a", ("aws:kms", "arn:aws:kms:us-east-1:1:key/a")),
        ("?sse=AES256", ("AES256", None)),
    ],
)
def test_every_write_is_encrypted_as_the_url_says(aws, query, wanted):
    store = open_store(f"s3://{BUCKET}/jobs{query}")
    store.create("a/b", b"c")
    found = aws.head_object(Bucket=BUCKET, Key="jobs/a/b")
    assert (found["ServerSideEncryption"], found.get("SSEKMSKeyId")) == wanted
    assert store.url == f"s3://{BUCKET}/jobs"


@pytest.mark.parametrize(
    "query", ["kms_key=a", "sse=kms", "kms_key_id=", "sse=AES256&kms_key_id=a"]
)
def test_a_mistyped_option_does_not_leave_data_unencrypted(query):
    with pytest.raises(LazarettoError, match="not understood"):
        open_store(f"s3://{BUCKET}/jobs?{query}")


def test_a_denial_has_the_servers_words_and_an_input_asks_only_to_be_read(s3):
    s3.fault = lambda method, path: DENIAL
    with pytest.raises(LazarettoError, match=f"{DENIAL[2]}.*s3:PutObject"):
        open_store(f"s3://{BUCKET}/jobs").create("a/b", b"")
    with pytest.raises(LazarettoError, match=f"{DENIAL[2]}.*s3:GetObject") as denied:
        S3Object(BUCKET, "in").read()
    assert "PutObject" not in str(denied.value)
    assert "DeleteObject" not in str(denied.value)


@pytest.mark.parametrize(
    ("answer", "is_outage"),
    [
        ((501, "NotImplemented", "no"), False),
        ((400, "KMS.DisabledException", "the key is disabled"), False),
        ((400, "RequestTimeout", "too slow"), True),
        ((400, "ThrottlingException", "KMS is busy"), True),
        ((503, "SlowDown", "busy"), True),
    ],
)
def test_only_an_error_that_may_pass_is_an_outage(s3, answer, is_outage):
    s3.fault = lambda method, path: answer
    with pytest.raises(LazarettoError, match=answer[2]) as raised:
        S3Object(BUCKET, "in").read()
    assert isinstance(raised.value, Unavailable) == is_outage
    with pytest.raises(LazarettoError) as raised:  # which begins with a HEAD
        RawFile(f"s3://{BUCKET}/in")
    assert isinstance(raised.value, Unavailable) == is_outage


def test_an_archived_object_is_its_units_failure_at_once(aws, lz):
    for key, kind in {"a": "STANDARD", "b": "GLACIER", "c": "STANDARD"}.items():
        aws.put_object(Bucket=BUCKET, Key=f"in/{key}", Body=b"12", StorageClass=kind)

    def body(job):
        objects = sources.s3(f"s3://{BUCKET}/in/")
        return [*job.map("size", lambda each: len(each.read()), objects, on_poison="skip")]

    bench = Bench(lz, body)
    assert bench.result() == [2, 2]
    [entry] = bench.queue.list()
    assert (entry.key, entry.attempts) == ("in/b", 1)
    assert "Restore the object" in entry.detail


def test_gc_and_doctor_say_that_a_versioned_bucket_keeps_what_is_deleted(minio, cluster, proxy):
    name = f"versioned-{cluster.prefix}"
    minio.client.create_bucket(Bucket=name)
    minio.client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    cluster.given["store"] = f"s3://{name}/PREFIX"
    cluster.start(1)
    assert "stays readable as old versions, permanently" in cluster.doctor()["versioning"]["detail"]
    assert "stays readable" in cluster.cli("gc", "--older-than", "0s").stdout

    proxy.fault = lambda method, path: (
        DENIAL if path.startswith(f"/{name}?") and "=" not in path else None
    )
    assert "cannot read the rules" in cluster.json("gc", "--older-than", "0s")["notice"]
    proxy.fault = lambda method, path: None

    cure = json.loads((ROOT / "ops/lifecycle.json").read_text())
    minio.client.put_bucket_lifecycle_configuration(Bucket=name, LifecycleConfiguration=cure)
    assert not cluster.doctor().keys() & {"versioning", "lifecycle"}
    assert "for 1 more day." in cluster.json("gc", "--older-than", "0s")["notice"]


@pytest.mark.parametrize(
    ("rule", "level"),
    [
        ({"Filter": {"Prefix": ""}, "Expiration": {"Days": 30}}, "problem"),
        ({"Filter": {"Prefix": "jobs/logs/a"}, "Expiration": {"Days": 30}}, "problem"),
        ({"Filter": {}, "Transitions": [{"Days": 30, "StorageClass": "GLACIER"}]}, "problem"),
        ({"Filter": {}, "Transitions": [{"Days": 30, "StorageClass": "STANDARD_IA"}]}, "ok"),
        ({"Filter": {"Prefix": "uploads/"}, "Expiration": {"Days": 30}}, "ok"),
        ({"Filter": {"Tag": {"Key": "tmp", "Value": "1"}}, "Expiration": {"Days": 1}}, "ok"),
    ],
)
def test_a_lifecycle_rule_that_takes_records_away_is_a_problem(aws, rule, level):
    rules = {"Rules": [{"ID": "r", "Status": "Enabled", **rule}]}
    aws.put_bucket_lifecycle_configuration(Bucket=BUCKET, LifecycleConfiguration=rules)
    assert levels(open_store(f"s3://{BUCKET}/jobs")) == {"versioning": "ok", "lifecycle": level}
