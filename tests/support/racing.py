"""For `worker --include racing`: has a worker lose the races that Celery and kombu seldom lose."""

from celery.worker.control import control_command
from faults import folder, is_set
from kombu.transport.redis import Channel
from redis import ReadOnlyError

bind = Channel._queue_bind


def bind_at_the_end_of_an_outage(channel, *args):
    if is_set("refuse-once"):
        (folder() / "flag-refuse-once").unlink()
        raise ReadOnlyError("You can't write against a read only replica.")
    return bind(channel, *args)


Channel._queue_bind = bind_at_the_end_of_an_outage


@control_command()
def notice_a_death_early(state):
    """As the pool does when a process has closed its files, and cannot be collected yet."""
    pool = state.consumer.pool._pool
    pool._untrack_child_process(pool._pool[0], state.consumer.hub)
    return True
