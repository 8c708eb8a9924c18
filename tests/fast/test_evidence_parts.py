"""Masking, and reading the kernel's word on memory."""

import json

import pytest

from lazaretto.evidence.masking import Masker
from lazaretto.worker.ipc.processes import oom_kills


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


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("0::/app", "app/memory.events"),
        ("0::/outside/the/container", "memory.events"),
        ("5:cpu:/\n4:memory:/app", "memory/app/memory.oom_control"),
    ],
)
def test_the_count_of_memory_kills_is_found_in_either_kind_of_cgroup(tmp_path, line, path):
    for name, text in {
        "proc/self/cgroup": line,
        f"sys/fs/cgroup/{path}": "a 1\noom_kill 4",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (oom_kills(tmp_path), oom_kills(tmp_path / "none")) == (4, 0)
