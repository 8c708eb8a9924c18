"""What the local worker and Flower are given as `-A`: the user's app, pointed at the stack."""

from pathlib import Path

from celery import Celery

from lazaretto.local.connection import app_on
from lazaretto.local.drill_worker import Trace, observer
from lazaretto.local.home import RunningStack
from lazaretto.signals import job_quarantined
from lazaretto.tasks.definition import queues_of
from lazaretto.worker.pool.execution import Execution


def _local_app(stack: RunningStack) -> Celery:
    app = app_on(stack).app
    if stack.drill:
        Execution.recorder_class = observer(Trace(Path(stack.home)))
        job_quarantined.receivers.clear()  # nobody is to be paged for a drill
        return app
    queues = {app.conf.task_default_queue, *stack.queues}.union(*map(queues_of, app.tasks.values()))
    app.amqp.queues.select([name for name in {*queues, *app.amqp.queues} if name])
    return app


app = _local_app(RunningStack.of_this_process())
