"""`python -m chaos.worker OPTIONS` is `celery worker` on a host, with what it does traced."""

import json
import os
import select
import sys
import time
from pathlib import Path

from chaos.trace import trace
from chaos.without_fix import take_out


def trace_celery(worker, host):
    from celery import signals

    @signals.worker_ready.connect(weak=False)
    def ready(**_):
        (host / f"ready-{worker}").touch()

    @signals.worker_process_init.connect(weak=False)
    def in_pool(**_):
        (host / f"pool-{worker}-{os.getpid()}").touch()

    @signals.task_received.connect(weak=False)
    def received(request, **_):
        if request.name != "callback" and not request.name.startswith("plain."):
            trace("received", job=request.id, worker=worker)


def main():
    if "faketime" in os.environ.get("LD_PRELOAD", ""):
        # libfaketime 0.9.10 shifts the deadline of a sleep, though it is on the monotonic clock.
        time.sleep = lambda seconds: select.select([], [], [], seconds) and None
    from chaos.app import build

    if scenario := os.environ.get("CHAOS_WITHOUT_FIX"):
        take_out(scenario)
    app = build(json.loads(os.environ["CHAOS_SETTINGS"]))
    trace_celery(os.environ["CHAOS_WORKER"], Path(os.environ["CHAOS_HOST"]))
    app.worker_main(["worker", *sys.argv[1:]])


if __name__ == "__main__":
    main()
