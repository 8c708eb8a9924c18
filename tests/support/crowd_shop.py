"""An app with jobs that come in crowds, whose workers count what they ask of the store."""

import os
from types import SimpleNamespace

from celery import Celery, current_app
from faults import fault, folder, hold, is_set, misbehave, poison, trace, value_error

from lazaretto import Fail, Lazaretto
from lazaretto.storage.backends.directory import DirectoryStore
from lazaretto.storage.backends.postgres import PostgresStore


def double(number, how):
    trace("child", n=number)
    if how == "parked" and not is_set("fixed"):
        poison()
    if how == "slow":
        hold()
    if how == "failed":
        raise Fail("no")
    return 2 * number


def child(job, given):
    return job.step("double", double, *given)


def parent(job, count, odd=None):
    """`odd` says what is to become of some children, by their numbers."""
    given = [(number, (odd or {}).get(str(number))) for number in range(count)]
    return sum(job.delegate_map("all", current_app.tasks["child"], given))


def stumble(job):
    """An iterator is no plain data, so the retry has to come through the queue."""

    def unit(_):
        misbehave(fault(value_error, times=1), "stumble", job=job.id)

    job.step("stumble", unit, iter(()))


def one_at_a_time(job, name, how=None):
    def unit():
        trace("turn", job=job.id, edge="in")
        double(0, how)
        trace("turn", job=job.id, edge="out")

    job.step("work", unit)


def waiting(job, how, seconds):
    if how == "review":
        return job.review("sign", None, timeout=seconds, default="nobody")
    if how == "wait_for":
        return job.wait_for("value", timeout=seconds, default="nobody")
    if how == "sleep":
        return job.sleep("nap", seconds)
    return job.step("fail", value_error)


def requests(cluster):
    """How many its workers have made, and the bytes that they have read."""
    lines = (cluster.folder / "requests").read_text().split("\n")[:-1]
    return SimpleNamespace(count=len(lines), bytes=sum(map(int, lines)))


def _count(store, name):
    original = getattr(store, name)

    def counted(self, *args, **options):
        found = original(self, *args, **options)
        if args:  # To delete no key is no request.
            with open(folder() / "requests", "a") as file:
                file.write(f"{len(found) if isinstance(found, bytes) else 0}\n")
        return found

    setattr(store, name, counted)


if "SHOP" in os.environ:
    for each in (DirectoryStore, PostgresStore):
        for method in ("create", "get", "delete", "names"):
            _count(each, method)


def build(broker, redis_url, conf=(), **settings):
    app = Celery("crowd", broker=broker, backend=redis_url, set_as_current=False)
    app.conf.update(dict(conf))
    lz = Lazaretto(app, **settings)
    jobs = {fn.__name__: lz.job(name=fn.__name__)(fn) for fn in (child, parent, stumble, waiting)}
    by_name = lz.job(name="one_at_a_time", exclusive=lambda name, *_: name)(one_at_a_time)
    return SimpleNamespace(app=app, lz=lz, one_at_a_time=by_name, **jobs)
