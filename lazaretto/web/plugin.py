"""For `flowerconfig.py`: `import lazaretto.web.plugin` adds our pages to Flower."""

import functools

from celery import Celery

from lazaretto import settings
from lazaretto.operations.client import Client
from lazaretto.storage.backends.urls import open_store
from lazaretto.web import routes


@functools.cache
def _client(app: Celery) -> Client:
    if lz := getattr(app, "lazaretto", None):
        client: Client = lz._client
        return client
    return Client.on_store(open_store(settings.resolve({}, app.conf).store_url()))


routes.install(_client)
