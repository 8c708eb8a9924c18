"""The store may go back in time: by a failover to a replica that is behind, or by a restore."""

from contextlib import nullcontext

import pytest
from cases import long
from chaos.backups import BucketBackup
from faults import fault, hold, poison
from servers import Postgres, wait_for
from shop import expected

from lazaretto.errors import CorruptLog, UnknownJob
from lazaretto.model import events as ev
from lazaretto.storage.backends import base
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log import writer
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.ownership import OwnedLog, Suspended

INTENT = ev.Intent(place=ev.Place(part="code"), policy=ev.Policy())


@pytest.fixture
def database(cluster, postgres):
    server = Postgres(programs_in=postgres.programs_in)
    cluster.use_postgres(server)
    yield server
    server.stop()


def outputs(cluster, job, stage="square"):
    return [row["output"] for row in cluster.lz.jobs.outputs(job.id, stage)]


def lose_records_after(cluster, job, seq):
    reader = LogReader(store := cluster.dispatcher.catalog.store, job.id)
    store.delete(*(reader.slot(each) for each in [*reader.loose_seqs()] if each > seq))


@pytest.mark.long
@pytest.mark.parametrize("replica_has", ["seven units", "no job"])
def test_an_owner_writes_again_what_a_failover_has_lost(cluster, database, replica_has):
    worker = cluster.start_worker().ready()
    if replica_has == "no job":
        cluster.start(1).get(60)
        database.replicate()
    faults = {8: fault(hold), 25: fault(hold, until="failed-over")}
    job = cluster.start(40, faults, idempotent=False)
    cluster.wait_for_unit(8, job)
    if replica_has == "seven units":
        database.replicate()
    cluster.set("go")
    cluster.wait_for_unit(25, job)
    database.fail_over()
    cluster.set("failed-over")

    assert job.get(60) == expected(40)
    assert outputs(cluster, job) == [n * n for n in range(1, 41)]
    assert cluster.units(job) == [*range(1, 41)]
    assert "have been written again" in worker.output
    wait_for(lambda: (job.id, "succeeded") in {(j.id, j.state) for j in cluster.lz.jobs.list()})


@pytest.mark.parametrize("kind", ["s3", long("postgres")])
def test_an_owner_finds_records_missing_though_no_connection_broke(cluster, request, kind):
    if kind == "postgres":
        cluster.use_postgres(request.getfixturevalue("postgres"))
    cluster.start_worker()
    job = cluster.start(40, {25: fault(hold)})
    cluster.wait_for_unit(25)
    lose_records_after(cluster, job, 9)
    cluster.set("go")
    assert job.get(60) == expected(40)
    assert outputs(cluster, job) == [n * n for n in range(1, 41)]
    assert cluster.units() == [*range(1, 41)]


def owner_of_a_new_job(store, run="first"):
    Catalog(store).create(ev.Created(id="job", task="t"), "test")
    log = Log(store, "job", run).load(is_new=True)
    assert log.append(ev.Claimed(owner=ev.Owner(lease=run, run=run, worker=run, pid=1)))
    return OwnedLog(log)


def backed_up(store):
    """Return what puts the store back to how it is now."""
    kept = dict(store.objects())
    return lambda: store.delete(*(dict(store.objects()).keys() - kept.keys()))


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(base, "_TRUSTED_SECONDS", 0)
    return MemoryStore()


def test_large_values_and_markers_are_written_again_with_their_records(store):
    restore = backed_up(store)
    owned = owner_of_a_new_job(store)
    for letter in "abc":
        owned.log.reader.values.keep(letter * 100_000)
        owned.append(INTENT)
    whole = dict(store.objects())
    restore()
    owned.append(INTENT)
    assert whole.items() < dict(store.objects()).items()
    assert Log(store, "job", "").view().state == owned.log.state


def test_a_loss_beyond_what_the_owner_remembers_parks_the_job(store, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_BYTES", 2000)
    owned = owner_of_a_new_job(store)
    restore = backed_up(store)
    for _ in range(30):
        owned.append(INTENT)
    restore()
    with pytest.raises(Suspended):
        owned.append(INTENT)
    assert not owned.give_up()
    [parked] = Log(store, "job", "").view().state.parked
    assert "Record 3 of the log is missing, as are all up to 32" in parked.detail


def test_a_loss_in_the_middle_of_a_read_is_not_taken_for_damage(store, monkeypatch):
    owned = owner_of_a_new_job(store)
    restore = backed_up(store)
    for _ in range(5):
        owned.append(INTENT)
    list_names = store.names

    def list_and_go_back(*args, **options):
        names = list_names(*args, **options)
        restore()
        return names

    monkeypatch.setattr(store, "names", list_and_go_back)
    state = Log(store, "job", "reader").load().state
    assert (state.seq, state.phase, state.parked) == (2, "running", [])


@pytest.mark.parametrize("records", [0, 2, 5, 9])
def test_an_owner_adds_nothing_once_another_has_claimed_the_job_in_its_place(store, records):
    restore = backed_up(store)
    first = owner_of_a_new_job(store)
    for _ in range(5):
        first.append(INTENT)
    restore()
    second = owner_of_a_new_job(store, "second")
    for _ in range(records):
        second.append(INTENT)
    before = dict(store.objects())
    with pytest.raises(Suspended):
        first.append(INTENT)
    assert not first.give_up()
    assert dict(store.objects()) == before


@pytest.mark.parametrize("is_the_latest", [True, long(False)])
def test_a_waiting_job_whose_newest_record_is_lost_goes_on(cluster, is_the_latest):
    cluster.start_worker()
    job = cluster.shop.asking.delay("Why?")
    cluster.wait_for_state(job, "waiting")
    cluster.drain()
    if not is_the_latest:
        cluster.redis.client.delete(cluster.dispatcher.cache.key("latest-records"))
    lose_records_after(cluster, job, cluster.records(job)[-1]["seq"] - 1)
    assert cluster.state(job) == "running"
    cluster.wait_for_state(job, "waiting")
    wait_for(lambda: [each.job_id for each in cluster.lz.reviews.list()] == [job.id])
    assert not cluster.records(job, "failure")


@pytest.mark.parametrize("kind", ["plain", "shards"])
def test_a_message_stands_in_for_a_lost_first_record_only_if_it_says_all(cluster, kind):
    job = cluster.start(6, **({"shards": 2} if kind == "shards" else {}))
    blocker = cluster.start(1, {1: fault(hold)})
    lost = [job.id]
    if kind == "shards":
        worker = cluster.start_worker()
        cluster.wait_for_unit(1, blocker)
        lost = cluster.records(job, "spawned")[0]["children"]
    for job_id in lost:
        LogReader(cluster.dispatcher.catalog.store, job_id).erase()
    cluster.set("go")
    if kind == "plain":
        worker = cluster.start_worker()
    assert job.get(60) == expected(6)
    assert sorted(cluster.units(job)) == [*range(1, 7)]
    assert ("so it is not run" in worker.output) == (kind == "shards")


def test_a_gap_that_the_job_itself_reads_is_mended_and_parks_nothing(store):
    owned = owner_of_a_new_job(store)
    restore = backed_up(store)
    owned.append(INTENT)
    restore()
    with pytest.raises(Suspended):
        owned.suspend(CorruptLog(3, "is missing"))
    assert owned.give_up()
    kinds = [each["kind"] for each in LogReader(store, "job").flat_records()]
    assert kinds == ["created", "claimed", "intent", "released"]


@pytest.mark.parametrize("is_its_owner", [True, False])
def test_a_job_whose_ending_is_lost_before_its_marker_goes_is_not_left_unmarked(
    cluster, store, is_its_owner
):
    dispatcher = cluster.dispatcher
    log = owner_of_a_new_job(dispatcher.catalog.store).log
    for event in (ev.Ended(outcome="succeeded"), ev.Delivered()):
        log.append(event)
    if not is_its_owner:
        log = dispatcher.catalog.view("job")
    lose_records_after(cluster, log.state, 2)
    dispatcher.sync(log)
    phase, live = ("finished", []) if is_its_owner else ("running", ["job"])
    assert dispatcher.catalog.view("job").state.phase == dispatcher.index.get("job").phase == phase
    assert [*dispatcher.catalog.ids("live")] == live


def test_a_supervisor_finds_a_job_that_has_lost_its_ending_and_its_marker(cluster):
    cluster.start_worker()
    cluster.delivered(job := cluster.start(2))
    cluster.drain()
    lose_records_after(cluster, job, 1)
    wait_for(lambda: cluster.units() == [1, 2, 1, 2])
    cluster.delivered(job)


@pytest.mark.parametrize("kind", ["s3", long("postgres")])
def test_the_lists_are_put_right_after_a_restore(cluster, minio, request, kind):
    if kind == "s3":
        bucket = BucketBackup(minio, cluster.prefix, closed=nullcontext)
        back_up, restore = bucket.take, bucket.restore
    else:
        database = request.getfixturevalue("database")
        back_up, restore = database.replicate, database.fail_over
    lz = cluster.lz
    worker = cluster.start_worker()
    released, still = cluster.park(2, poison)
    cluster.drain()
    worker.kill()
    queued = cluster.start(3)
    back_up()

    worker = cluster.start_worker()
    lz.quarantine.skip(released.id)
    [newer] = cluster.park(1, poison)
    finished = cluster.start(1)
    for job in (released, queued, finished):
        cluster.delivered(job)
    cluster.drain()
    assert {entry.job_id for entry in lz.quarantine.list()} >= {still.id, newer.id}
    assert len(lz.jobs.list()) == 5
    worker.kill()
    restore()
    # No supervisor has noticed yet.
    early = cluster.cli("quarantine", "retry", "--all", "--dry-run", expect=None).output
    assert still.id[:8] in early

    worker = cluster.start_worker()
    wait_for(lambda: f"no longer has job {newer.id}" in worker.output)
    wait_for(cluster.dispatcher.rebuild.complete)
    cluster.delivered(queued)
    parked = {(entry.job_id, entry.status) for entry in lz.quarantine.list()}
    assert parked == {(released.id, "parked"), (still.id, "parked")}
    wanted = {released.id: "quarantined", still.id: "quarantined", queued.id: "succeeded"}
    wait_for(lambda: {row["id"]: row["state"] for row in cluster.json("jobs")} == wanted)
    with pytest.raises(UnknownJob):
        lz.jobs.show(finished.id)
    cluster.set("fixed")
    cluster.cli("quarantine", "retry", "--all", "--yes")
    for job in (released, still):
        cluster.wait_for_state(job, "succeeded")
    assert "stuck_jobs" not in cluster.doctor()
