"""What `lazaretto costs` reads from the logs."""

import pytest
from inline import AUTO, Bench

from lazaretto import LazarettoError, current_unit
from lazaretto.operations.reports.costs import costs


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
    with pytest.raises(LazarettoError, match="There are: inline"):
        costs(bench.catalog, "nothing", 10, 0.05)
