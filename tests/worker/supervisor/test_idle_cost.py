"""What supervisors ask of S3 while there is nothing to do. Rounds are counted, and not timed."""

from datetime import UTC, datetime, timedelta

from parking import PARKING
from servers import wait_for

from lazaretto.model import events as ev
from lazaretto.storage.cache.workers import Lease
from lazaretto.storage.catalog import Catalog
from lazaretto.worker.supervisor.census import Census
from lazaretto.worker.supervisor.expiry import Expiry
from lazaretto.worker.supervisor.finding import InboxReader, Sweeper
from lazaretto.worker.supervisor.heartbeat import Heartbeat, StoreContact
from lazaretto.worker.supervisor.supervisor import Supervisor

DAY = 86400
OWNER = ev.Owner(lease="", run="", worker="w", pid=1)


def add_job(dispatcher, job_id, *, parked=False):
    log = dispatcher.catalog.create(ev.Created(id=job_id, task="t"), "test")
    last = [PARKING] if parked else [ev.Ended(outcome="succeeded"), ev.Delivered()]
    for event in (ev.Claimed(owner=OWNER), *last):
        log.append(event)
    dispatcher.sync(log)


def part_of_a_supervisor(cluster, kind):
    dispatcher = cluster.dispatcher
    heartbeat = Heartbeat(dispatcher, lambda: Lease(id="l", worker="w"))
    settings = cluster.lz._settings
    supervisor = Supervisor(dispatcher, settings, heartbeat, "w")
    return kind(dispatcher, settings.lease_seconds, supervisor.examine)


def test_an_idle_store_with_retention_costs_under_three_dollars_a_month(
    cluster, proxy, monkeypatch
):
    cluster.given["lease_seconds"] = 10
    dispatcher = cluster.dispatcher
    for number in range(40):
        add_job(dispatcher, f"job-{number}", parked=number % 4 == 0)
    # Each periodic work runs when a turn of its own length has passed, on a clock of the test's.
    now, next_turn = 0, {}

    def turn(work, every):
        if is_due := now >= next_turn.get(work, 0):
            next_turn[work] = now + every
        return is_due

    monkeypatch.setattr(dispatcher.cache, "try_lock", turn)
    reader, sweeper = (part_of_a_supervisor(cluster, kind) for kind in (InboxReader, Sweeper))
    expiry = Expiry(dispatcher, 30 * DAY, "w")
    proxy.requests.clear()
    while (now := now + 1) <= 1800:
        reader.read()
        sweeper.sweep()
        expiry.collect()
    assert 0.5 < proxy.bill().dollars * 30 * DAY / 1800 < 3


def test_an_item_in_the_inbox_is_seen_in_the_next_round(cluster):
    dispatcher, reader = cluster.dispatcher, part_of_a_supervisor(cluster, InboxReader)
    reader.read()
    inbox = Catalog(dispatcher.catalog.store).inbox
    for job_id in ("rings", "follows-too-closely-to-ring"):
        dispatcher.catalog.create(ev.Created(id=job_id, task="t"), "test")
        inbox.leave(job_id)
        dispatcher.cache.unlock("inbox")
        reader.read()
        assert dispatcher.index.get(job_id)


def test_retention_gets_past_jobs_that_must_stay_and_is_not_misled_by_a_copy(cluster, monkeypatch):
    dispatcher = cluster.dispatcher
    for number in range(30):
        add_job(dispatcher, f"job-{number:02}", parked=number < 7)
    expiry = Expiry(dispatcher, 0.001, "w")

    def left_after(rounds):
        for _ in range(rounds):
            dispatcher.cache.unlock("retention")
            expiry.collect()
        return len([*dispatcher.catalog.ids("jobs")])

    assert left_after(8) == 7
    for number in range(30):
        add_job(dispatcher, f"copied-{number:02}")
    tomorrow, times = datetime.now(UTC) + timedelta(1), dispatcher.catalog.store.times

    def just_copied(*args, **options):
        return {name: tomorrow for name in times(*args, **options) if name.startswith("copied")}

    monkeypatch.setattr(dispatcher.catalog.store, "times", just_copied)
    assert left_after(2) == 7


def test_workers_that_join_during_a_census_start_no_other_and_are_found_by_the_next(cluster):
    cluster.given["lease_seconds"] = 600
    dispatcher, sizes = cluster.dispatcher, []
    leases, read_all = dispatcher.leases, dispatcher.leases.all
    heartbeat = Heartbeat(dispatcher, lambda: Lease(id="l", worker="w"))
    heartbeat.beat()
    heartbeat.steady = lambda: True
    contact = StoreContact(dispatcher.catalog.store, 600)
    first, second = (Census(dispatcher, heartbeat, contact, bool) for _ in range(2))

    def while_workers_join():
        sizes.append(len(found := read_all()))
        for number in range(20 if len(sizes) == 1 else 0):
            leases.renew(Lease(id=f"new-{number}", worker="w"), 600)
            second.take()
        return found

    leases.all = while_workers_join
    first.take()
    assert sizes == [1]
    wait_for(second.take)
    assert sizes == [1, 21]


def test_the_sweep_reads_a_running_job_only_if_its_worker_does_not_answer_for_it(cluster):
    dispatcher, examined = cluster.dispatcher, []
    log = dispatcher.catalog.create(ev.Created(id="job", task="t"), "test")
    log.append(ev.Claimed(owner=OWNER.model_copy(update={"lease": "l"})))
    dispatcher.sync(log)
    for held, expected in ((["job"], []), ([], ["job"])):
        dispatcher.leases.renew(Lease(id="l", worker="w", held=held), 60)
        dispatcher.cache.unlock("sweep")
        Sweeper(dispatcher, 10, examined.append).sweep()
        assert examined == expected
