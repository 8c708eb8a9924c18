"""Jobs for looking at while they run. Their units wait for the test's flags."""

import time

from celery import current_app
from faults import hold, is_set, poison, segfault, trace

from lazaretto import Limit, current_unit

LONG_NAME = "accounts.receivable.tasks.nightly_reconciliation_of_all_customer_invoices_by_region"


def invoices(job, customer, api_key=None, **details):
    return job.step("total", len, customer)


def pipeline(job, units, pace=0.0, slow=None, held_from=None, concurrency=1, limit=None):
    """Two maps, which cost a cent and two cents a unit, and a step that waits for "publish"."""

    def fetch(number):
        current_unit().spent(usd=0.01)
        return number

    def embed(number):
        trace("unit", job=job.id, n=number)
        current_unit().spent(usd=0.02)
        time.sleep(1.5 if number == slow else pace)
        if held_from and number >= held_from:
            hold()
        return {"id": number, "text": f"row {number}"}

    fetched = job.map("fetch", fetch, range(1, units + 1), checkpoint="auto")
    options = {"limit": Limit(job.id, rate=limit)} if limit else {}
    job.map("embed", embed, fetched, key=lambda n: f"doc-{n}", concurrency=concurrency, **options)
    job.step("publish", hold, "publish")
    return "x" * 3000


def sharded(job):
    """Of 90 units on 3 shards, the last shard's wait for "go", and the first crashes once."""

    def unit(number):
        current_unit().spent(usd=0.01)
        if number == 1 and current_unit().attempt == 1 and is_set("crash"):
            segfault()
        if number % 3 == 0:
            trace("unit", job=job.id, n=number)
            hold()
        return number

    return sum(job.map("work", unit, range(1, 91), shards=3))


def family(job, children):
    child = current_app.tasks["console_jobs.member"]
    return sum(job.delegate_map("members", child, range(1, children + 1)))


def member(job, number):
    job.step("wait", hold)
    return number


def mixed_family(job):
    job.delegate_map("members", current_app.tasks["console_jobs.needy"], ["", "parks", "asks"])


def needy(job, need):
    if need == "parks":
        job.step("park", poison)
    elif need == "asks":
        job.review("ask", None)


JOBS = (invoices, pipeline, sharded, family, member, mixed_family, needy)
