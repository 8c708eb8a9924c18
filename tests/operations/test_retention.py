"""Deleting takes only what is finished, may be cut short, and lets nothing come back."""

import pytest
from inline import Bench

from lazaretto import Governance, LazarettoError, settings
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.operations.upkeep.retention import Collector
from lazaretto.storage.log.writer import Log

CLAIM = ev.Claimed(owner=ev.Owner(lease="", run="", worker="w", pid=1))


def collect(bench, seconds=0, *, dry_run=False, **options):
    collector = Collector(bench.catalog, bench.client.channel, seconds, "test", **options)
    return collector.collect(bench.catalog.ids("jobs"), dry_run=dry_run)


def keys(bench):
    return sorted(key for key, _ in bench.store.objects() if "-bell/" not in key)


def busy(lz):
    @lz.job
    def child(job, n):
        return job.step("s", str, "secret" * 9000)[:n]

    def body(job):
        job.map("m", int, range(300), shards=2)
        return job.delegate("d", child, 6), job.review("r", "secret")

    return Bench(lz, body)


def test_a_family_goes_together_and_only_once_it_is_finished_and_old(lz):
    bench = busy(lz)
    bench.run()
    assert collect(bench).kept == {"unfinished": 1, "part of a job that is kept": 3}
    bench.reviews.answer("job", 1)
    bench.result()
    before = keys(bench)
    assert (collect(bench, 60).deleted, len(collect(bench, dry_run=True).deleted)) == ([], 4)
    assert keys(bench) == before
    assert len(collect(bench).deleted) == 4
    assert (len(keys(bench)), bench.jobs.list()) == (4, [])
    with pytest.raises(LazarettoError, match="has been deleted"):
        bench.jobs.show("job")


def test_governed_jobs_listed_units_and_notes_stay(lz):
    governance = Governance("a", "1", "p", "r")
    bench = Bench(
        lz, lambda job: job.step("s", lambda: 1 // 0), on_poison="skip", governance=governance
    )
    bench.result()
    note = bench.queue.note("job", "never again")
    assert collect(bench, governed=True).kept == {"still listed in quarantine": 1}
    bench.queue.dismiss("job")
    assert collect(bench).kept == {"governed": 1}
    assert collect(bench, governed=True).deleted == ["job"]
    assert bench.queue.notes(note.fingerprint) == [note]


def test_a_collection_may_die_before_any_of_its_writes(lz):
    bench = busy(lz)
    bench.run()
    bench.reviews.answer("job", 1)
    result, store = bench.result(), bench.store
    delete, left = store.delete, [0]

    def mortal(*doomed):
        for key in doomed:
            left[0] -= 1
            if left[0] < 0 and store.get(key) is not None:
                raise KeyboardInterrupt
            delete(key)

    store.delete = mortal
    for _ in range(1000):
        left[0] = 12
        try:
            collect(bench)
            break
        except KeyboardInterrupt:
            assert [job.result for job in bench.jobs.list() if job.id == "job"] in ([], [result])
    assert len(keys(bench)) == 4


@pytest.mark.parametrize("losses", [1, 2])
def test_neither_a_late_message_nor_a_stale_worker_brings_a_deleted_job_back(lz, losses):
    bench = Bench(lz, lambda job: job.step("s", int))
    store = bench.store
    about_to_claim, owners = Log(store, "job", "w").load(), []
    for _ in range(losses):
        owners.append(Log(store, "job", "w").load())
        owners[-1].append(CLAIM)
        Log(store, "job", "s").load().update(lambda s: rules.worker_lost(s, 0, was_stopping=False))
    bench.result()
    collect(bench)
    before = keys(bench)

    assert not about_to_claim.append(CLAIM)
    for owner in owners:
        assert owner.update(lambda _: ev.Checkpoint(stage="s", cursor=ev.Cursor(unit=1))) is None
        bench.catalog.update_markers(owner.state)
    with pytest.raises(LazarettoError, match="deleted job"):
        bench.catalog.create(ev.Created(id="job", task=bench.task.name), "late")
    assert not rules.claimable(bench.log("w").state, 1)
    assert keys(bench) == before


def test_a_governed_job_stays_though_it_never_saved_anything(lz):
    bench = Bench(lz, lambda job: None, governance=Governance("a", "1", "p", "r"))
    bench.result()
    assert collect(bench).kept == {"governed": 1}


def test_a_retention_must_say_of_what():
    assert settings.resolve({"retention": "30d"}, {}).retention == 30 * 86400
    with pytest.raises(LazarettoError, match="such as 30d"):
        settings.resolve({"retention": "30"}, {})
