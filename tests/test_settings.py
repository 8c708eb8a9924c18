"""Where settings come from."""

import pytest
from celery import Celery

from lazaretto import Lazaretto, LazarettoError


def test_settings_come_from_arguments_then_conf_then_environment(monkeypatch):
    for name in ("STORE", "REDIS_URL", "LEASE_SECONDS"):
        monkeypatch.setenv(f"LAZARETTO_{name}", "7")
    app = Celery(set_as_current=False)
    lz = Lazaretto(app, store="argument")
    app.conf.update(lazaretto_store="conf", lazaretto_redis_url="conf")
    found = lz._settings
    assert (found.store, found.redis_url, found.lease_seconds) == ("argument", "conf", 7)
    app.conf.lazaretto_lease_seconds = 1
    with pytest.raises(LazarettoError, match="lease_seconds is wrong"):
        lz.jobs.list()
