"""All who use one folder as their store find the same keys in Redis."""

import errno
import os

import pytest

from lazaretto.errors import Unavailable
from lazaretto.storage.backends.directory import DirectoryStore
from lazaretto.storage.cache.client import prefix_of
from lazaretto.storage.naming import short_hash


def released_prefix(folder):
    return f"lazaretto:{short_hash(folder.as_uri())[:12]}:"


def fail_writes(monkeypatch, number):
    def link(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "link", link)


def test_a_folder_keeps_its_first_prefix_at_another_path(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    assert prefix_of(DirectoryStore(first)) == released_prefix(first)
    first.rename(second)
    assert prefix_of(DirectoryStore(second)) == released_prefix(first)


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_an_operator_who_may_only_read_a_folder_gets_a_prefix(tmp_path, monkeypatch, number):
    fail_writes(monkeypatch, number)
    assert prefix_of(DirectoryStore(tmp_path)) == released_prefix(tmp_path)


def test_no_prefix_is_guessed_while_a_folder_is_out_of_order(tmp_path, monkeypatch):
    fail_writes(monkeypatch, errno.EIO)
    with pytest.raises(Unavailable):
        prefix_of(DirectoryStore(tmp_path))
