"""The Celery app of a run, for its workers and for its operators."""

from celery import Celery, signals

import lazaretto
from chaos import jobs, plain_tasks, writes
from chaos.trace import trace

LEASE_SECONDS = 3
RETENTION_SECONDS = 20


def callback(result, job_id):
    trace("called_back", job=job_id, result=result)


def errback(request, error, traceback):
    trace("errback", job=request.id)


def trace_callback_sent(sender, body, **_):
    if sender == "callback":
        result, job_id = body[0]
        trace("callback_sent", job=job_id, result=result, claim=writes.current_claim())


def build(settings):
    writes.watch(settings["store"])
    app = Celery("chaos", broker=settings["redis"], backend=settings["redis"])
    app.conf.broker_connection_retry_on_startup = True
    app.conf.broker_connection_max_retries = None
    app.conf.worker_prefetch_multiplier = 1
    lz = lazaretto.Lazaretto(
        app,
        store=settings["store"],
        lease_seconds=LEASE_SECONDS,
        retry_backoff_seconds=0.1,
        retention=RETENTION_SECONDS,
        quarantine_tasks="plain.*",
    )
    plain_tasks.register(app)
    lz.job(name="squares")(jobs.squares)
    lz.job(name="nightly", exclusive=True)(jobs.squares)
    for fn in (jobs.family, jobs.long_unit, jobs.asking, jobs.saving, jobs.too_large):
        lz.job(name=fn.__name__)(fn)
    app.task(name="callback", ignore_result=True)(callback)
    app.task(name="errback")(errback)
    signals.after_task_publish.connect(trace_callback_sent)
    return app
