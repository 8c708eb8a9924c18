"""The shop, with a job whose every Celery hook and signal adds to the trace."""

import os

import shop
from celery import Task, signals
from faults import trace

from lazaretto import unit_failed

SIGNALS = "task_received task_prerun task_postrun task_success task_failure task_retry task_revoked"


def hook(name):
    return lambda self, *args, **kwargs: trace("hook", name=name, job=self.request.id)


def receiver(name):
    def receive(sender, request=None, unit=None, state=None, **_):
        job_id = unit.job_id if unit else (request or sender.request).id
        trace("hook", name=f"{name} {state}" if state else name, job=job_id)

    return receive


def build(**given):
    built = shop.build(**given)
    hooks = ("before_start", "on_success", "on_failure", "on_retry", "after_return")
    base = type("Hooked", (Task,), {name: hook(name) for name in hooks})
    built.hooked = built.lz.job(name="hooked", base=base)(shop.squares)
    if "SHOP" in os.environ:  # but not in the test's own process
        for name in SIGNALS.split():
            getattr(signals, name).connect(receiver(name), weak=False)
        unit_failed.connect(receiver("unit_failed"), weak=False)
    return built
