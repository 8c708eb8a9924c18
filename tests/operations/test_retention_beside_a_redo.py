"""Whichever way a deletion and a redo cross, the redo is refused or has its original."""

from datetime import timedelta
from itertools import count

import pytest
from inline import Bench

from lazaretto import LazarettoError, shared_clock
from lazaretto.operations.retention import Collector
from lazaretto.storage.log.reader import LogReader


def finished(lz):
    lz.app.tasks.pop("inline.job", None)
    bench = Bench(lz, lambda job: [*job.map("s", abs, [1, 2])])
    bench.run()
    return bench


def collect(bench):
    return Collector(bench.catalog, bench.client.channel, 0, "test").collect(["job"]).deleted


def redo(bench):
    try:
        return bench.jobs.redo("job", keys=["1"])
    except LazarettoError:
        return None


def interrupt(store, nth, action):
    """Call `action` before the store's nth request. Returns a list that gets its result."""
    requests = count()
    results = []

    def counted(method):
        def request(*args, **options):
            if next(requests) == nth:
                results.append(action())
            return method(*args, **options)

        return request

    for name in ("create", "get", "delete", "names"):
        setattr(store, name, counted(getattr(store, name)))
    return results


@pytest.mark.parametrize(("first", "second"), [(collect, redo), (redo, collect)])
def test_one_comes_before_any_request_of_the_other(lz, first, second):
    outcomes = set()
    for nth in count():
        bench = finished(lz)
        between = interrupt(bench.store, nth, lambda bench=bench: second(bench))
        results = {first: first(bench)}
        if not between:
            break
        results[second] = between[0]
        outcomes.add(bool(results[redo]))
        if results[redo]:
            assert not results[collect]
            assert bench.run(results[redo]).result == [1, 2]
            assert redo(bench), "a notice was left behind"
        else:
            assert results[collect] == ["job"]
            assert [key for key, _ in bench.store.objects() if "logs/job/records" not in key] in (
                [],
                ["list-bell/deleted"],
            )
    assert outcomes == {True, False}


@pytest.mark.parametrize(("minutes", "is_accepted"), [(1, False), (11, True)])
def test_the_notice_of_a_collector_that_died_runs_out(lz, minutes, is_accepted):
    bench = finished(lz)
    then = shared_clock.now() - timedelta(minutes=minutes)
    LogReader(bench.store, "job").add_deletion_notice(then)
    assert bool(redo(bench)) == is_accepted
