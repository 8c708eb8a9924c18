"""An app of plain tasks. Each is there twice: as `watched.NAME`, and as `stock.NAME` to compare.

A task traces each run, and then does the `action` of this module or of `faults` that it is given,
until the test sets the flag "fixed".
"""

import os
import time
from types import SimpleNamespace

import faults
from celery import Celery, Task, current_task, shared_task, signals
from celery.exceptions import Ignore, Reject
from celery.worker.request import Request
from faults import is_set, trace

from lazaretto import Lazaretto
from lazaretto.dispatch import dispatcher, plain_tasks
from lazaretto.errors import Unavailable
from lazaretto.model import rules
from lazaretto.worker.monitor.task_crashes import CrashCounter

LATE = {"acks_late": True, "reject_on_worker_lost": True}


def ignore():
    raise Ignore


def reject():
    raise Reject("not for us", requeue=False)


def retry_once():
    if not current_task.request.retries:
        raise current_task.retry(countdown=0)


def nap():
    time.sleep(2)


def kill_worker_soon():
    time.sleep(0.5)
    faults.kill_worker()


def segfault_after_a_nap():
    nap()
    faults.segfault()


def unpicklable():
    class Local(Exception):
        def __reduce__(self):
            raise TypeError

    raise Local("cannot travel")


def act(self, action=None, value=1, *, password=None, times=None):
    request = self.request
    facts = {"retries": request.retries, "headers": request.headers, "value": repr(value)}
    facts |= {"delivery": request.delivery_info, "root": request.root_id}
    trace("run", job=request.id, **facts)
    runs = (faults.folder() / "trace").read_text().count(f'"job": "{request.id}", "retries"')
    if action and not is_set("fixed") and not (times and runs > times) and value != 7:
        if action in ("segfault", "sigkill", "hard_exit", "sys_exit"):
            # The pool would start a task again that died before the pool had heard of its start.
            time.sleep(0.3)
        (globals().get(action) or getattr(faults, action))()
    return value


def nothing():
    pass


def login(user, password):
    raise ValueError(f"{user} may not log in with {password}")


def after(result, name="after"):
    trace("callback", job=None, name=name, result=result)
    return result


def errback(request, error, traceback):
    trace("errback", job=request.id, error=type(error).__name__)


class OwnRequest(Request):
    def on_failure(self, exc_info, send_failed_event=True, return_ok=False):
        trace("own request", job=self.id)
        super().on_failure(exc_info, send_failed_event, return_ok)


class OwnBase(Task):
    Request = OwnRequest

    def __call__(self, *args, **kwargs):
        trace("own base", job=self.request.id)
        return self.run(*args, **kwargs)


class Classy(Task):
    name = "watched.classy"

    def run(self, value):
        return 1 / value


def shared(value):
    return 1 / value


def trace_failure(task_id, exception, **kwargs):
    trace("task_failure", job=task_id, error=type(exception).__name__)


KINDS = {
    "early": {},
    "late": LATE,
    "late_once": {"acks_late": True},
    "limited": {"time_limit": 1},
    "limited_late": {"time_limit": 1, "acks_late": True, "acks_on_failure_or_timeout": False},
    "retrying": {"autoretry_for": (ValueError,), "max_retries": 2, "default_retry_delay": 0},
    "restarting": {"retry_on_worker_lost": True, "max_retries": None, "default_retry_delay": 0},
    "expecting": {"throws": (ValueError,)},
    "own": {"base": OwnBase, **LATE},
}


def die_after_sending():
    """Have this process be killed between sending a released message and recording that."""
    send = plain_tasks.publish_again
    plain_tasks.publish_again = lambda *args: (send(*args), faults.sigkill())
    rules.plain_tasks._SENDING_SECONDS = 1


def count_crashes_late():
    """Have the monitor see that a run is over before it counts the run's crash."""
    died = CrashCounter.died
    CrashCounter.died = lambda *args: (time.sleep(1), died(*args))[1]


def lose_the_reply_to_a_hold():
    record = dispatcher.record_failure

    def unanswered(*args):
        if (log := record(*args)).state.is_held:
            raise Unavailable("The reply is lost.")
        return log

    dispatcher.record_failure = unanswered


def build(broker, redis_url, conf=(), **settings):
    if "SHOP" in os.environ:  # Not in the tests' own process, whose other apps would get these.
        shared_task(name="watched.shared")(shared)
        signals.task_failure.connect(trace_failure)
    if os.environ.get("SHOP_LOSES_REPLY"):
        lose_the_reply_to_a_hold()
    if os.environ.get("SHOP_DIES_SENDING"):
        die_after_sending()
    if os.environ.get("SHOP_COUNTS_LATE"):
        count_crashes_late()
    app = Celery("shop", broker=broker, backend=redis_url, set_as_current=False)
    app.conf.update({"worker_lost_wait": 0.1, **dict(conf)})
    lz = Lazaretto(app, **{"quarantine_tasks": "watched.*"} | settings)
    shop = SimpleNamespace(app=app, lz=lz, watched=SimpleNamespace(), stock=SimpleNamespace())
    for side in ("watched", "stock"):
        for name, options in KINDS.items():
            task = app.task(name=f"{side}.{name}", bind=True, shared=False, **options)(act)
            setattr(getattr(shop, side), name, task)
    shop.classy = app.register_task(Classy())
    shop.nothing = app.task(name="watched.nothing", shared=False)(nothing)
    shop.login = app.task(name="watched.login", shared=False)(login)
    shop.callback = app.task(name="after", shared=False)(after)
    shop.errback = app.task(name="errback", shared=False)(errback)
    return shop
