"""Evidence is small, and holds no secret."""

import json

import pytest
from inline import Bench, poisoned

from lazaretto.evidence.masking import Masker


@pytest.mark.parametrize(
    "text",
    [
        "postgres://ann:s3cr3t@db/shop",
        "redis://:s3cr3t@db",
        "https://s3cr3t@example.org/repo",
        "mysql://ann:p@s3cr3t@db/shop",
        "GET /x?page=1&api_key=s3cr3t&b=2",
        "https://bucket/x?X-Amz-Signature=s3cr3t",
        "{'Password': 's3cr3t and more'}",
        '{"access_token":"s3cr3t"}',
        "Authorization: Bearer s3cr3t-0123456789",
        "Client(aws_secret_access_key='s3cr3t')",
        "x" * 480 + " https://ann:s3cr3t" + "t" * 100 + "@db",
    ],
)
def test_secrets_in_text_are_masked(text):
    assert "s3cr3t" not in Masker().text(text)


@pytest.mark.parametrize("text", ["max_tokens=100", "key=photos/1.png", "https://a.org/@ann/x"])
def test_other_text_is_left_alone(text):
    assert Masker().text(text) == text


def test_redact_can_be_a_function():
    masker = Masker(lambda text: text.replace("Ann", "?"))
    assert masker.preview({"name": ["Ann"]}) == {"name": ["?"]}
    assert "Ann" not in Masker(lambda text: 1 / 0).text("Ann")


class Hostile:
    def __repr__(self):
        raise RuntimeError


def cyclic():
    items = []
    items.extend([items] * 1000)
    return items


@pytest.mark.parametrize(
    "value",
    [cyclic(), Hostile(), ["\0" * 10**5] * 1000, b"x" * 10**7, 10**5000, {"\udcff": float("nan")}],
    ids=type,
)
def test_a_preview_of_anything_is_small_json(value):
    assert len(json.dumps(Masker().preview(value), allow_nan=False).encode()) < 40_000


def test_credentials_in_a_key_are_not_shown(lz):
    url = "https://ann:hunter22@example.org"
    assert (
        "hunter22"
        not in Bench(lz, lambda j: j.map("m", poisoned, [url], key=str)).parked().diagnosis
    )


def test_secrets_never_reach_the_log_and_evidence_is_small(shared):
    entry = shared.parked(job := shared.shop.secrets.delay())
    log = json.dumps(shared.records(job), default=str)
    assert not [secret for secret in ("hunter22", "078-05-1120", "swordfish") if secret in log]
    assert entry.failures[0].logs[-1] == "WARNING trying *** for ***"
    assert len(log) < 10_000
    assert (entry.input["name"], entry.failures[0].version) == ("Ann", "v7")
