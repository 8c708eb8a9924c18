"""Whichever way a deletion and a redo cross, the redo is refused or has its original."""

from datetime import timedelta
from itertools import count

import pytest
from inline import Bench

from lazaretto import LazarettoError, shared_clock
from lazaretto.errors import Unavailable
from lazaretto.operations.upkeep.retention import Collector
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


def move_clock(monkeypatch, minutes):
    later = shared_clock.now() + timedelta(minutes=minutes)
    monkeypatch.setattr(shared_clock, "now", lambda: later)


def test_a_redo_that_fails_at_any_request_does_not_keep_its_original_for_ever(lz, monkeypatch):
    def outage():
        raise Unavailable("The store is down.")

    cancelled = 0
    for nth in count():
        bench = finished(lz)
        create, requests = bench.store.create, count()
        bench.store.create = lambda *args, c=create, r=requests, n=nth: (
            outage() if next(r) == n else c(*args)
        )
        has_started = redo(bench)
        bench.store.create = create
        named = LogReader(bench.store, "job").redos()
        with monkeypatch.context() as patch:
            if named:
                move_clock(patch, 1)
                assert collect(bench) == []
            move_clock(patch, 11)
            if has_started or {*named} & {*bench.catalog.ids("jobs")}:
                assert collect(bench) == [], "it only waits for a worker"
            else:
                assert collect(bench) == ["job"]
                for redo_id in named:
                    assert redo_id in bench.catalog.inbox.reminded()
                    assert bench.run(redo_id).state == "cancelled"
                    cancelled += 1
        if has_started:
            break
    assert cancelled


@pytest.mark.parametrize(("minutes", "is_accepted"), [(1, False), (11, True)])
def test_the_notice_of_a_collector_that_died_runs_out(lz, minutes, is_accepted):
    bench = finished(lz)
    then = shared_clock.now() - timedelta(minutes=minutes)
    LogReader(bench.store, "job").add_deletion_notice(then)
    assert bool(redo(bench)) == is_accepted
