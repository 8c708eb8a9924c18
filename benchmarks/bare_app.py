"""An app with no jobs of its own, which any release can load."""

from types import SimpleNamespace

from celery import Celery

from lazaretto import Lazaretto


def build(broker, redis_url, conf=(), **settings):
    app = Celery("bare", broker=broker, backend=redis_url, set_as_current=False)
    return SimpleNamespace(app=app, lz=Lazaretto(app, **settings))
