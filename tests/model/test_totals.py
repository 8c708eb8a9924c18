"""Each stage's totals, against what its units said that they spent and a clock that we hold."""

from datetime import UTC, datetime, timedelta

import pytest
from inline import Bench

from lazaretto import Poison, current_unit
from lazaretto.model import events as ev
from lazaretto.model import records
from lazaretto.model.state import JobState
from lazaretto.operations.reports.costs import costs
from lazaretto.storage.backends.base import all_names

START = datetime(2027, 1, 1, tzinfo=UTC)
CLAIM = ev.Claimed(owner=ev.Owner(lease="a", run="a", worker="a", pid=1))


def end_of(stage, **fields):
    return ev.Checkpoint(stage=stage, cursor=ev.Cursor(), sealed=True, **fields)


def test_a_stage_has_the_time_since_the_one_before_it_and_what_a_lost_run_spent():
    events = {
        0: ev.Created(id="job", task="task"),
        100: CLAIM,
        103: end_of("first"),
        104: ev.Requeued(why="it died", died=True, usd=2),
        110: CLAIM,
        120: end_of("third", ms=4000, steps=[end_of("second", usd=1)]),
    }
    state = JobState(id="job")
    for seq, (second, event) in enumerate(events.items(), 1):
        at = START + timedelta(seconds=second)
        state.apply(records.Record(seq=seq, at=at, by="", writer="", event=event), "")
    found = {name: (e.seconds, e.usd, e.crashes) for name, e in state.totals.stages.items()}
    assert found == {"first": (3, 0, 0), "second": (13, 3, 1), "third": (4, 0, 0)}


def paying(usd, bad=None):
    def unit(number):
        current_unit().spent(usd=usd)
        if number == bad:
            raise Poison("no")

    return unit


@pytest.fixture
def long_job(lz):
    def body(job):
        job.map("long", paying(1, bad=200), range(400), on_poison="skip")
        job.map("shared", paying(2), range(150), shards=2)
        job.map("stopped", paying(4, bad=299), range(300))

    bench = Bench(lz, body)
    assert bench.run().state == "quarantined"
    return bench


def strip_snapshots(store):
    """Make them as format 1 had them."""
    keys = [f"logs/job/snapshots/{name}" for name in all_names(store, "logs/job/snapshots")]
    assert len(keys) > 5
    for key in keys:
        fields = records.checked_fields(store.get(key))
        del fields["totals"]
        store.delete(key)
        store.create(key, records.with_checksum(fields))


def test_totals_are_the_same_from_snapshots_that_lack_them(long_job):
    def figures():
        shown = [(s.name, s.usd, s.seconds) for s in long_job.jobs.show("job").stages]
        return shown, costs(long_job.catalog, "job", 10, 0.05)

    shown, cost = figures()
    assert [each[:2] for each in shown] == [("long", 400), ("shared", 300), ("stopped", 1200)]
    counted = [(s.units, s.usd, s.failures) for s in cost.stages]
    assert counted == [(399, 400, 1), (150, 300, 0), (299, 1200, 1)]
    strip_snapshots(long_job.store)
    assert not long_job.log().state.totals.is_whole
    assert figures() == (shown, cost)


@pytest.mark.parametrize(("is_old", "most"), [(False, 80), (True, 350)])
def test_show_reads_little_of_a_long_log(long_job, monkeypatch, is_old, most):
    if is_old:
        strip_snapshots(long_job.store)
    decoded = []
    decode = records.decode
    monkeypatch.setattr(records, "decode", lambda *given: decoded.append(1) or decode(*given))
    assert long_job.jobs.show("job").seq > 700
    assert len(decoded) < most
