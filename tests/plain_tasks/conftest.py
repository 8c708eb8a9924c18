import uuid

import plain_shop
import pytest
from servers import RabbitMq, wait_for


class Tasks:
    """A cluster that runs the app of plain tasks, with what its tests keep asking."""

    def __init__(self, cluster):
        self._cluster = cluster
        cluster.module = plain_shop

    def __getattr__(self, name):
        return getattr(self._cluster, name)

    @property
    def watched(self):
        return self.shop.watched

    @property
    def quarantine(self):
        return self.lz.quarantine

    def runs(self, task):
        return self.traced("run", task)

    def entry(self, task):
        def is_listed():
            return task.id in self.listed() and self.quarantine.list(job_id=task.id)

        wait_for(is_listed, what=f"an entry for {task.id}")
        return self.quarantine.show(task.id)

    def result(self, task):
        """Wait for a success. `get` would raise a failure that this process has been sent."""
        backend = self.shop.app.backend
        wait_for(lambda: backend.get_task_meta(task.id, cache=False)["status"] == "SUCCESS")
        return backend.get_task_meta(task.id)["result"]

    def listed(self):
        return sorted(each.job_id for each in self.quarantine.list())

    def waiting(self):
        """The failures that workers have yet to store."""
        return [*self.folder.glob("lazaretto-worker-*/failed/*")]

    def settle(self):
        """Return once a worker of one slot has stored all that has failed so far."""
        last = self.watched.early.delay("key_error")
        self.entry(last)
        wait_for(lambda: not self.waiting())
        self.quarantine.dismiss(last.id)

    def bring_back(self):
        """Do what Redis's visibility timeout would, to the messages of workers that are dead."""
        if self.given["broker"].startswith("redis"):
            with self.shop.app.connection_for_write() as connection:
                for tag in self.redis.client.hkeys("unacked"):
                    connection.default_channel.qos.restore_by_tag(tag)


@pytest.fixture
def tasks(cluster):
    return Tasks(cluster)


@pytest.fixture(scope="module")
def rabbit(tmp_path_factory):
    yield from RabbitMq(tmp_path_factory.mktemp("rabbitmq")).serving()


@pytest.fixture(params=["redis", pytest.param("rabbitmq", marks=pytest.mark.long)])
def on_each_broker(request, tasks):
    if request.param == "rabbitmq":
        name = uuid.uuid4().hex
        conf = {"task_default_queue": name, "control_exchange": name}
        conf["lazaretto_redis_url"] = tasks.redis.url
        tasks.given.update(broker=request.getfixturevalue("rabbit").url, conf=conf)
    return tasks
