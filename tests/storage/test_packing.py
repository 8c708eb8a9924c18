"""Packing changes no record, and opens no slot to a writer that is behind."""

import threading
from collections import Counter
from contextlib import suppress

import pytest
from faults import fault, sigkill
from hypothesis import given
from hypothesis import strategies as st
from servers import wait_for
from shop import expected

from lazaretto.model import events as ev
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.log import segments
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.rows import rows
from lazaretto.storage.log.writer import Log, Packer

CLAIM = ev.Claimed(owner=ev.Owner(lease="", run="", worker="w", pid=0))


class Death(BaseException):
    pass


class Mortal(MemoryStore):
    """Dies before the given write or deletion of a packing."""

    left = None

    def _count(self):
        if self.left is not None:
            self.left -= 1
            if self.left < 0:
                self.left = None
                raise Death

    def create(self, key, data):
        if "/segments/" in key:
            self._count()
        return super().create(key, data)

    def delete(self, *keys):
        for key in keys:
            self._count()
            super().delete(key)


def claimed(store):
    log = Log(store, "job", "owner").load()
    log.append(ev.Requeued(why="") if log.state.seq else ev.Created(id="job", task="t"))
    assert log.append(CLAIM)
    return log


def work(log, until):
    for n in range(log.state.units_done + 1, until + 1):
        unit = ev.Settled(unit=n, key=str(n), value=n)
        assert log.append(ev.Checkpoint(stage="s", units=[unit], cursor=ev.Cursor(unit=n)))


def outputs(store):
    return [row.output for row in rows(Log(store, "job", "").view(), "s")]


def test_every_record_reads_back_exactly_from_far_fewer_bytes():
    store, written = MemoryStore(), []
    log = claimed(store)
    for n in range(1, 1001):
        work(log, n)
        written.append(log.reader.loose(log.state.seq))
    assert [data for _, data in LogReader(store, "job").fetch_range(3, 1002)] == written
    assert [LogReader(store, "job").fetch(seq) for seq in (3, 256, 257)] == [
        written[i] for i in (0, 253, 254)
    ]
    packed = [store.get(f"logs/job/segments/{name}") for name in store.names("logs/job/segments")]
    assert len(packed) == 3
    assert sum(map(len, packed)) < sum(map(len, written[:768])) / 8


def test_a_stale_owner_is_still_fenced_after_its_successor_has_packed():
    store = MemoryStore()
    work(stale := claimed(store), 10)
    work(claimed(store), 600)
    assert not stale.append(ev.Checkpoint(stage="s", cursor=ev.Cursor(unit=11)))
    assert outputs(store) == [*range(1, 601)]


@pytest.mark.parametrize("dies", [False, True])
def test_a_supervisor_that_strays_into_a_freed_slot_changes_nothing(dies):
    store = Mortal()
    work(owner := claimed(store), 10)
    behind = Log(store, "job", "supervisor").load()
    work(owner, 600)
    store.left = 0 if dies else None
    with suppress(Death):
        assert not behind.append(ev.Requeued(why="taken for dead"))
    assert bool(owner.reader.loose(13)) == dies
    assert LogReader(store, "job").read(13).event.kind == "checkpoint"
    assert LogReader(store, "job").state_at(20)[0].units_done == 18
    assert outputs(store) == [*range(1, 601)]
    assert behind.catch_up() and behind.state == owner.state


@pytest.mark.parametrize("step", [0, 1, 100])
def test_a_death_in_packing_loses_nothing_and_the_next_owner_finishes_it(step):
    store = Mortal()
    store.left = step
    with pytest.raises(Death):
        work(claimed(store), 300)
    assert outputs(store) == [*range(1, 256)]
    work(claimed(store), 520)
    assert outputs(store) == [*range(1, 521)]
    assert len(store.names("logs/job/records")) < 20


def test_a_slow_packing_goes_on_to_the_blocks_that_were_filled_meanwhile():
    class Slow(MemoryStore):
        def delete(self, *keys):
            written.wait(60)
            super().delete(*keys)

    written = threading.Event()
    log = claimed(store := Slow())
    log.packer = Packer(log.reader, in_background=True)
    work(log, 800)
    written.set()
    wait_for(lambda: len(store.names("logs/job/records")) < 40)
    assert outputs(store) == [*range(1, 801)]


def test_a_damaged_segment_is_reported_and_not_guessed_at():
    store = MemoryStore()
    work(claimed(store), 300)
    [name] = store.names("logs/job/segments")
    sound = store.get(key := f"logs/job/segments/{name}")
    for index in range(0, len(sound), 97):
        broken = sound[:index] + bytes([sound[index] ^ 4]) + sound[index + 1 :]
        assert segments.unpack(broken) in (None, segments.unpack(sound))
    store.delete(key)
    store.create(key, sound[:-9])
    with pytest.raises(Exception, match="Record 3 of the log is missing"):
        outputs(store)


@given(st.lists(st.none() | st.binary(max_size=200), min_size=1, max_size=8))
def test_a_segment_keeps_damaged_records_as_they_are(odd):
    block = (odd * segments.RECORDS)[: segments.RECORDS]
    assert segments.unpack(segments.pack(block)) == block


@pytest.mark.long
def test_a_long_log_is_packed_with_one_write_a_unit_and_resumes_from_its_segments(cluster, proxy):
    cluster.start_worker()
    job = cluster.start(600, {258: fault(sigkill, times=1)})
    assert job.get(120) == expected(600)
    assert cluster.starts(job) == Counter([*range(1, 601), 258])
    cluster.delivered(job)
    store, home = cluster.dispatcher.catalog.store, f"logs/{job.id}"
    wait_for(lambda: len(store.names(f"{home}/records")) < 120)
    assert len(store.names(f"{home}/segments")) == 2
    writes = sum(method == "PUT" and "/records/" in path for method, path in proxy.requests)
    assert [record["seq"] for record in cluster.records(job)] == [*range(1, writes + 1)]
    assert writes < 610
