"""For `flowerconfig.py`: `import lazaretto.web.plugin` adds our pages to Flower."""

import functools

from celery import Celery

from lazaretto import settings
from lazaretto.tasks.services import Services
from lazaretto.web import routes


@functools.cache
def _services(app: Celery) -> Services:
    if lz := getattr(app, "lazaretto", None):
        services: Services = lz._services
        return services
    return Services(settings.resolve({}, app.conf), None)


routes.install(_services)
