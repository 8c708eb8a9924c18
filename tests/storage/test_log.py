"""The log: bounded reads, and never a guess about damage."""

import pytest
from inline import Bench

from lazaretto.errors import NewerFormat
from lazaretto.model import events as ev
from lazaretto.model import records
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.log.reader import snapshot_of
from lazaretto.storage.log.writer import Log


def test_damage_that_no_worker_has_met_can_be_released(lz):
    bench = Bench(lz, lambda job: job.map("m", lambda n: 1 // n, [1, 1, 0]), max_attempts=1)
    bench.parked()
    bench.store.delete(bench.log("").reader.slot(3))
    assert bench.queue.entry("job").cause == "corrupt_log"
    assert not bench.queue.release("retry", bench.queue.list())[0].refused
    assert bench.parked().unit == 3


class Counting(MemoryStore):
    reads = 0

    def get(self, key):
        self.reads += 1
        return super().get(key)


def log_with(units):
    log = Log(Counting(), "job", "test")
    log.append(ev.Created(id="job", task="t"))
    for n in range(1, units + 1):
        unit = ev.Settled(unit=n, key=str(n), value=n)
        log.append(ev.Checkpoint(stage="s", units=[unit], cursor=ev.Cursor(unit=n)))
    return log


def reopened(log):
    return Log(log.reader.store, "job", "other")


def overwrite(log, seq, data):
    log.reader.store.delete(log.reader.slot(seq))
    log.reader.store.create(log.reader.slot(seq), data)


@pytest.mark.parametrize("units", [0, 63, 64, 200, 3000])
def test_opening_a_log_takes_a_bounded_number_of_reads(units):
    log = log_with(units)
    log.reader.store.reads = 0
    assert reopened(log).load().state == log.state
    assert log.reader.store.reads < 70


def test_lost_snapshots_cost_only_time():
    log = log_with(200)
    store = log.reader.store
    for name in store.names("logs/job/snapshots"):
        store.delete(f"logs/job/snapshots/{name}")
    store.create("logs/job/snapshots/192", b"rubbish")
    assert reopened(log).load().state == log.state


def test_a_snapshot_has_its_failures_under_the_name_that_format_1_gave_them(lz):
    bench = Bench(lz, lambda job: job.map("m", lambda n: 1 // n, [1, 0]), max_attempts=1)
    bench.parked()
    state = bench.log().state
    stored = records.checked_fields(snapshot_of(state))
    assert len(stored["troubles"]) == 1
    assert type(state).model_validate(stored).failed_places == state.failed_places


def test_every_changed_byte_is_noticed():
    log = log_with(3)
    sound = log.reader.fetch(3)
    for index in range(len(sound)):
        overwrite(log, 3, sound[:index] + bytes([sound[index] ^ 1]) + sound[index + 1 :])
        state = reopened(log).view().state
        assert (state.name, state.parked[0].cause) == ("quarantined", "corrupt_log")
        assert state.units_done == 1
    assert log.reader.last_seq() == 4, "looking must write nothing"


def test_a_sound_record_from_elsewhere_is_noticed():
    log = log_with(5)
    overwrite(log, 4, log_with(5).reader.fetch(4))
    state = reopened(log).load().state
    assert state.name == "quarantined"
    assert state.units_done < 3


def test_damage_fences_the_owner_and_voids_what_followed_it():
    log = log_with(10)
    overwrite(log, 6, b"")
    other = reopened(log).load()
    assert not log.append(ev.Delivered())
    assert [record.seq for record in other.reader.scan(other.state, 1, 12)] == [1, 2, 3, 4, 5, 12]
    assert reopened(log).load().state == other.state


def test_a_field_from_a_later_release_is_not_damage():
    log = log_with(1)
    overwrite(log, 2, records.with_checksum(log.reader.read(2).flat() | {"novelty": 1}))
    with pytest.raises(NewerFormat):
        reopened(log).load()
