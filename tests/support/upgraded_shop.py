"""A job that uses only what release 0.1 has, so that every release can run it."""

from decimal import Decimal
from types import SimpleNamespace

from celery import Celery
from faults import folder, misbehave, trace

from lazaretto import Lazaretto, current_unit, sources


def price(row, planned) -> Decimal:
    unit = current_unit()
    trace("unit", job=unit.job_id, n=unit.number)
    if unit.number == 4:
        misbehave(planned)
    return Decimal(row["total"])


def add_up(job, planned=None, review=False, **options):
    rows = sources.csv(folder() / "orders.csv")
    prices = job.map("price", lambda row: price(row, planned), rows, returns=Decimal, **options)
    if review:
        assert job.review("sign", "All right?", returns=bool)
    return str(job.step("add", sum, prices, returns=Decimal))


def report(total):
    trace("callback", name=total)


def build(broker, redis_url, conf=(), **settings):
    app = Celery("upgraded", broker=broker, backend=redis_url, set_as_current=False)
    lz = Lazaretto(app, **settings)
    return SimpleNamespace(app=app, lz=lz, add_up=lz.job(add_up), report=app.task(report))
