"""An app with none of the shop's tasks, and jobs that release 0.1 can run too."""

from types import SimpleNamespace

from celery import Celery
from faults import hold, trace

from lazaretto import Lazaretto, current_unit


def unit(number):
    trace("unit", job=current_unit().job_id, n=number)
    if number == 2:
        hold()
    return number


def held(job):
    return [*job.map("hold", unit, [1, 2, 3])]


def timed_review(job):
    return job.review("sign", "How many?", returns=int, timeout=3600, default=7)


def build(broker, redis_url, conf=(), **settings):
    app = Celery("bare", broker=broker, backend=redis_url, set_as_current=False)
    app.conf.update(dict(conf))
    lz = Lazaretto(app, **settings)
    return SimpleNamespace(app=app, lz=lz, held=lz.job(held), timed_review=lz.job(timed_review))
