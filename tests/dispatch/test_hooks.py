"""The table of hooks and signals in docs/reference/celery.md."""

from collections import Counter

import hooked
import pytest
from faults import fault, give_up, hold, poison, segfault
from servers import wait_for


@pytest.mark.long
def test_each_fires_when_the_docs_say(cluster):
    def heard(job):
        cluster.drain()
        return Counter(each["name"] for each in cluster.traced("hook", job))

    def for_runs(runs, crashed=0):
        each = ("task_received", "task_prerun", "before_start")
        return dict.fromkeys(each, runs) | {"task_postrun IGNORED": runs - crashed - 1}

    cluster.module = hooked
    cluster.start_worker()
    job = cluster.shop.hooked.delay(3, {1: fault(segfault, times=1), 2: fault(poison)})
    cluster.parked(job)
    cluster.lz.quarantine.skip(job.id)
    job.get(60)
    last = ("task_success", "on_success", "after_return", "task_postrun SUCCESS")
    assert heard(job) == Counter(for_runs(3, crashed=1)) + Counter(last) + Counter(unit_failed=2)

    failed = cluster.shop.hooked.delay(1, {1: fault(give_up)})
    failed.get(60, propagate=False)
    last = ("task_failure", "on_failure", "after_return", "task_postrun FAILURE")
    assert heard(failed) == Counter(for_runs(1)) + Counter(last)

    cluster.wait_for_unit(1, revoked := cluster.shop.hooked.delay(1, {1: fault(hold)}))
    revoked.revoke()
    wait_for(lambda: cluster.records(revoked, "delivered"))
    assert heard(revoked).keys() == for_runs(2).keys()
