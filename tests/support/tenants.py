"""An app that adds to its messages in every way that Celery offers, for tests of context."""

from contextvars import ContextVar
from datetime import timedelta
from types import SimpleNamespace

from celery import Celery, Task, current_task, signals
from celery_once import QueueOnce
from faults import fault, hold, misbehave, sigkill, trace

from lazaretto import Lazaretto

tenant = ContextVar("tenant", default=None)
HEADERS = ("by_base", "by_signal", "by_app", "by_caller", "only_for_ops")


class TenantTask(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        if tenant.get():
            options["headers"] = {**(options.get("headers") or {}), "by_base": tenant.get()}
        return super().apply_async(args, kwargs, **options)


class Rewriting(Task):
    """Changes arguments on both sides, and passes Celery's own on by position."""

    typing = False

    def apply_async(self, args=None, kwargs=None, task_id=None, producer=None, link=None, **more):
        kwargs = {**(kwargs or {}), "for_the_hook": 1}
        return super().apply_async(args, kwargs, task_id, producer, link, **more)

    def __call__(self, first, *, second, for_the_hook, **more):
        return super().__call__(first.upper(), "added", second=second.upper(), **more)


class TenantApp(Celery):
    def send_task(self, name, *args, **options):
        if tenant.get():
            options["headers"] = {**(options.get("headers") or {}), "by_app": [tenant.get(), 1]}
        return super().send_task(name, *args, **options)


@signals.before_task_publish.connect
def add_tenant(sender, headers, body, **_):
    if sender.startswith("tenants.echo") and tenant.get():
        body[1]["third"] = tenant.get()
    if sender.startswith("tenants.") and tenant.get():
        headers["by_signal"] = {"tenant": tenant.get()}
        if tenant.get() == "ops":
            headers["only_for_ops"] = True


def context():
    request = current_task.request
    return [[request.get(name), (request.headers or {}).get(name)] for name in HEADERS]


def plain():
    return context()


def look(planned):
    misbehave(planned, "context", seen=context())


def looking(job, faults, child=None, **options):
    look(None)
    job.map("look", look, faults, **options)
    if child:
        job.delegate("child", current_task.app.tasks[child], faults)


def echo_plain(*args, **kwargs):
    return [args, kwargs]


def echo(job, *args, **kwargs):
    job.step("crash", misbehave, fault(sigkill, times=1))
    return [args, kwargs]


def once(job, number):
    job.step("crash", misbehave, fault(sigkill, times=1))
    job.step("hold", hold)
    return number


def typed(job, rates: dict[int, float], loose=None):
    trace("arguments", seen=repr([rates, loose]))
    job.step("crash", misbehave, fault(sigkill, times=1))


LOOSE = [{1: {2, 3}}, timedelta(days=1, microseconds=1), (1, b"\xff")]


def build(broker, redis_url, conf=(), **settings):
    app = TenantApp("tenants", broker=broker, backend=redis_url, set_as_current=False)
    app.conf.update(dict(conf), accept_content=["json", "pickle"])
    app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": redis_url}}
    lz = Lazaretto(app, **settings)
    return SimpleNamespace(
        app=app,
        lz=lz,
        plain=app.task(base=TenantTask, shared=False)(plain),
        looking=lz.job(base=TenantTask)(looking),
        once=lz.job(base=QueueOnce)(once),
        echo_plain=app.task(base=Rewriting, shared=False)(echo_plain),
        echo=lz.job(base=Rewriting)(echo),
        typed=lz.job(typed),
    )
