"""What `lazaretto costs` reads from the logs."""

import pytest
from inline import AUTO, Bench

from lazaretto import LazarettoError, current_unit
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.operations.reports.costs import costs
from lazaretto.storage.naming import task_log_id


def test_costs_are_read_from_the_logs(lz):
    tries = []

    def paid(n):
        current_unit().spent(usd=0.5)
        tries.append(n)
        return 1 // (len(tries) != 2)

    def body(job):
        job.map("paid", paid, range(3), shards=2)
        job.map("cheap", int, range(5000), **AUTO)

    bench = Bench(lz, body)
    assert bench.run().usd == 2
    dear, cheap = costs(bench.catalog, "job", 10, 0.05).stages
    assert (dear.units, dear.usd, dear.failure_rate, dear.best_checkpoint) == (3, 2, 0.25, "each")
    assert (cheap.units, cheap.checkpoints, cheap.best_checkpoint) == (5000, 1, "auto")
    message = ev.TaskMessage(task_id="id", whole=ev.Stored())
    failure = rules.task_failure("a.plain.task", "exception", ev.Evidence(detail="x"), told="all")
    created = ev.Created(
        id=task_log_id("id", "0" * 12), task="a.plain.task", message=message, failure=failure
    )
    bench.catalog.create(created, "test")
    with pytest.raises(LazarettoError, match=r"There are: inline\.job\.$"):
        costs(bench.catalog, "nothing", 10, 0.05)
