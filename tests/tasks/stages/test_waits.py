"""`job.sleep`, and `job.wait_for` with `send`."""

import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from faults import fault, hold, retry_later
from inline import Bench, as_job
from pydantic import BaseModel
from servers import wait_for

from lazaretto import UnitFailed, testing
from lazaretto.errors import Refused
from lazaretto.storage.log.sent_values import SentValues

DAY = 86400


class Payment(BaseModel):
    cents: int


@pytest.mark.parametrize(
    "until", [lambda: DAY, lambda: timedelta(1), lambda: datetime.now(UTC) + timedelta(1)]
)
def test_a_sleep_is_one_wait_however_often_the_job_runs(lz, until):
    bench = Bench(lz, lambda job: job.sleep("nap", until()), restless=True)
    assert bench.result() is None
    [waiting] = bench.records("waiting")
    assert waiting["wait"]["seconds"] == pytest.approx(DAY, abs=100)


def test_a_job_may_poll_for_long_but_not_under_names_that_change(lz):
    def body(job):
        for n in range(20):
            job.sleep(f"nap:{uuid.uuid4() if changing else n}", 60)

    changing = False
    job = as_job(lz, body)
    assert testing.run_job(job).state == "succeeded"
    changing = True
    assert "do stage names change" in testing.run_job(job).why


@pytest.mark.parametrize("until", [0, -5, datetime(2020, 1, 1, tzinfo=UTC)])
def test_a_time_that_has_passed_is_no_wait(lz, until):
    bench = Bench(lz, lambda job: job.sleep("nap", until))
    assert (bench.result(), bench.records("waiting")) == (None, [])


@pytest.mark.parametrize(
    ("until", "message"),
    [(datetime(2030, 1, 1), "no zone"), ("1h", "needs seconds"), (1e30, "9999"), (None, "needs")],
)
def test_a_wrong_time_parks(lz, until, message):
    assert message in Bench(lz, lambda job: job.sleep("nap", until)).parked().detail


@pytest.mark.parametrize("early", [True, False])
def test_the_first_value_counts_whenever_it_comes(lz, early):
    bench = Bench(lz, lambda job: job.wait_for("paid", returns=Payment).cents)
    assert early or bench.run().state == "waiting"
    bench.jobs.send("job", "paid", {"cents": 1}, dry_run=True)
    for _ in range(2):
        bench.jobs.send("job", "paid", {"cents": 5, "id": "x"})
        bench.jobs.send("job", "paid", {"id": "x", "cents": 5})
        with pytest.raises(Refused, match="another value"):
            bench.jobs.send("job", "paid", {"cents": 6})
        assert bench.result() == 5
    with pytest.raises(Refused, match="waits for nothing"):
        bench.jobs.send("job", "other", 1)


def test_none_is_a_value(lz):
    bench = Bench(lz, lambda job: job.wait_for("paid", timeout=DAY, default="nobody"))
    bench.jobs.send("job", "paid", None)
    assert bench.result() is None


def test_a_value_that_comes_after_the_timeout_is_refused(lz):
    bench = Bench(lz, lambda job: [job.wait_for("a", timeout=DAY, default=0), job.wait_for("b")])
    assert bench.run().current_stage == "b"
    with pytest.raises(Refused, match="its time was up"):
        bench.jobs.send("job", "a", 1)
    bench.jobs.send("job", "b", 2)
    assert bench.result() == [0, 2]


def test_a_value_that_does_not_fit_parks_the_job_until_one_is_supplied(lz):
    bench = Bench(lz, lambda job: job.wait_for("paid", returns=Payment).cents)
    bench.jobs.send("job", "paid", {"cents": "many"})
    entry = bench.parked()
    assert (entry.input, "was sent is refused" in entry.detail) == ({"cents": "many"}, True)
    bench.queue.supply("job", {"cents": 3})
    assert bench.result() == 3


def test_a_value_is_refused_for_a_stage_that_does_not_wait_for_one(lz):
    bench = Bench(lz, lambda job: [job.step("s", int), job.review("sign", None)])
    bench.run()
    for name, message in {"s": "does not wait", "sign": "is a review", "": "Give the name"}.items():
        with pytest.raises(Refused, match=message):
            bench.jobs.send("job", name, 1)
    with pytest.raises(Refused, match="cannot be stored"):
        bench.jobs.send("job", "paid", threading.Lock())


def test_without_a_worker(lz):
    @lz.job
    def paying(job, nap, **options):
        job.sleep("nap", nap)
        return [job.step("s", int), job.wait_for("paid", **options)]

    limited = {"timeout": DAY, "default": None}
    assert testing.check_resumes(paying, [DAY], limited, answers={"paid": 5}).result == [0, 5]
    assert paying(0.01, **limited) == [0, None]
    with pytest.raises(UnitFailed, match="needs a worker"):
        paying(0.01)


@pytest.mark.long
def test_a_sleep_frees_the_worker_and_outlasts_it_and_redis(cluster):
    worker = cluster.start_worker()
    job = cluster.shop.napping.delay(6)
    cluster.wait_for_state(job, "waiting")
    until = cluster.lz.jobs.show(job.id).until
    cluster.drain()
    worker.signal(signal.SIGKILL)
    cluster.redis.client.flushall()
    cluster.start_worker()
    cluster.wait_for_state(job, "succeeded")
    before, after = cluster.traced("unit", job)
    assert after["at"] >= max(before["at"] + 6, until.timestamp() - 0.5)


def test_a_value_that_is_sent_with_no_worker_and_an_empty_redis_is_taken(cluster):
    worker = cluster.start_worker()
    job = cluster.shop.awaiting_payment.delay()
    cluster.wait_for_state(job, "waiting")
    worker.signal(signal.SIGKILL)
    cluster.cli("send", job.id, "paid", "--value", '{"cents": 5}')
    cluster.redis.client.flushall()
    cluster.start_worker()
    cluster.wait_for_state(job, "succeeded")
    assert cluster.lz.jobs.show(job.id).result == {"cents": 5}


def test_a_webhook_may_come_while_the_job_is_still_running(shared):
    job = shared.shop.awaiting_payment.delay(fault(hold))
    shared.wait_for_state(job, "running")
    shared.cli("send", job.id, "paid", "--value", "5")
    assert "another value" in shared.cli("send", job.id, "paid", "--value", "6", expect=1).output
    shared.set("go")
    assert job.get(60) == 5


def test_a_value_is_either_taken_or_refused_when_it_races_the_job_and_its_timeout(shared):
    def race(n):
        job = shared.shop.awaiting_payment.delay(timeout=0.001 + n % 4 / 10, default="late")
        wait_for(lambda: n % 3 == 0 or shared.records(job, "claimed"))
        try:
            shared.lz.jobs.send(job.id, "paid", "sent")
        except Refused:
            return job, "late"
        return job, "sent"

    assert shared.shop
    with ThreadPoolExecutor(4) as threads:
        raced = [*threads.map(race, range(12))]
    assert [job.get(60) for job, _ in raced] == [told for _, told in raced]


def test_show_says_until_when_a_job_sleeps_or_is_put_off(shared):
    jobs = [
        shared.shop.napping.delay(DAY),
        shared.start(1, {1: fault(retry_later, seconds=DAY)}, retry_for=2 * DAY),
    ]
    for job in jobs:
        shared.wait_for_state(job, "waiting")
        until = datetime.fromisoformat(shared.json("show", job.id)["until"])
        assert (until - datetime.now(UTC)).total_seconds() == pytest.approx(DAY, abs=300)
        assert f"{until.astimezone():%Y-%m-%d %H:%M:%S}" in shared.cli("show", job.id).stdout


def test_gc_deletes_what_was_sent(shared):
    job = shared.shop.awaiting_payment.delay()
    shared.lz.jobs.send(job.id, "paid", "secret")
    shared.delivered(job)
    values = SentValues(shared.dispatcher.catalog.view(job.id).reader)
    assert values.has("paid")
    shared.cli("gc", "--older-than", "0s")
    assert not values.has("paid")
