"""The apps of plain_tasks.py: stock Celery, the same with `quarantine_tasks`, and Relier.

As a script it sends so many of one task, between two that note the time.
"""

import os
import sys
import time

from celery import Celery
from redis import Redis

KIND, REDIS = os.environ["KIND"], os.environ["REDIS"]

if KIND == "relier":
    from relier import rl_task as task
    from relier.tasks.app import celery_app as app
else:
    app = Celery("no_op_tasks", broker=REDIS, backend=REDIS)
    task = app.task
if os.environ.get("SAFE"):
    app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True)
    app.conf.update(task_track_started=True, worker_prefetch_multiplier=1)
if KIND == "watched":
    from lazaretto import Lazaretto

    Lazaretto(app, store=os.environ["STORE"], quarantine_tasks=True)


@task()
def nothing(number):
    return number


@task()
def failing(number):
    raise ValueError(f"{number} is bad")


@task()
def note_time():
    Redis.from_url(REDIS).rpush("done", time.time())


def send(name, count):
    def push(each, *args):
        each.push(*args) if KIND == "relier" else each.delay(*args)

    app.backend.on_task_call = lambda *args: None  # Nobody waits for a result.
    push(note_time)
    for number in range(count):
        push(globals()[name], number)
    push(note_time)


if __name__ == "__main__":
    import no_op_tasks  # so that the tasks have the names that the worker knows

    no_op_tasks.send(sys.argv[1], int(sys.argv[2]))
