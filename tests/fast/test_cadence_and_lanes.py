"""Shared checkpoints, calls at once and shards give what a plain loop gives."""

import asyncio
import sys
import threading
from collections import Counter
from functools import wraps
from itertools import islice

import pytest
from inline import Bench, as_job

from lazaretto import Cost, Fail, LazarettoError, RetryLater, UnitFailed, current_unit, sources
from lazaretto.operations.costs import costs
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.checkpoint_policy import CheckpointPolicy
from lazaretto.tasks.units import concurrent_runner

AUTO = {"checkpoint": "auto", "checkpoint_after": Cost(ms=10**7)}
WAYS = [
    AUTO,
    {"concurrency": 4},
    {"shards": 3},
    {"concurrency": 3, "shards": 2, **AUTO},
    {"batch_size": 12, "concurrency": 2},
    {"batch_size": 5, "shards": 2, **AUTO},
]


def checkpoints(bench):
    return [record for record in bench.jobs.log("job") if record["kind"] == "checkpoint"]


def mapping(lz, fn, items, *, restless=False, **options):
    unit = (lambda batch: [*map(fn, batch)]) if "batch_size" in options else fn
    return Bench(lz, lambda job: [*job.map("s", unit, items, **options).items()], restless=restless)


@pytest.mark.parametrize("restless", [False, True])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_outputs_come_in_order_and_each_unit_runs_once(lz, way, restless):
    ran = []
    bench = mapping(
        lz, lambda n: ran.append(n) or {"n": [n]}, range(60), restless=restless, key=hex, **way
    )
    assert bench.result() == [[hex(n), {"n": [n]}] for n in range(60)]
    assert (sorted(ran), bench.run().units_done) == ([*range(60)], 60)


@pytest.mark.parametrize("policy", ["park", "defer", "skip"])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_bad_units_are_blamed_alone_and_take_their_places_when_mended(lz, way, policy):
    ran, bad = Counter(), {7, 8, 31}

    def unit(n):
        ran[n] += 1
        return 1 // (n not in bad) * n

    bench = mapping(lz, unit, range(1, 41), on_poison=policy, **way)
    seen = set()
    while bench.run().state == "quarantined":
        for entry in bench.queue.list():
            assert (entry.job_id, entry.attempts) == ("job", 3)
            seen.add(entry.unit)
            bench.queue.supply("job", entry.unit, unit=entry.unit)
    kept = [n for n in range(1, 41) if policy != "skip" or n not in bad]
    assert bench.result() == [[str(n), n] for n in kept]
    assert seen | {entry.unit for entry in bench.run().quarantine} == bad
    assert all(3 <= ran[n] <= 4 for n in bad)
    assert max(ran[n] for n in ran.keys() - bad) <= (2 if "batch_size" in way else 1)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_later_stage_resumes_in_the_middle_of_shared_outputs(lz, way):
    def body(job):
        fn = list if "batch_size" in way else int
        return [*job.map("b", int, job.map("a", fn, range(40), returns=int, **way))]

    assert Bench(lz, body, restless=True).result() == [*range(40)]


def test_cheap_units_and_steps_share_one_checkpoint(lz):
    def body(job):
        numbers = [job.step(f"s{n}", int, n) for n in range(50)]
        return sum(job.map("m", int, numbers * 400))

    bench = Bench(lz, body, **AUTO)
    assert (bench.result(), len(checkpoints(bench))) == (1225 * 400, 1)
    assert next(bench.jobs.outputs("job", "s7"))["output"] == 7


@pytest.mark.parametrize(
    ("options", "spend", "written"),
    [
        ({"cost": Cost(usd=0.002)}, None, 4),
        ({"cost": Cost(usd=0.002)}, 0.005, 10),
        ({"cost": Cost(ms=10**6)}, None, 2),
        ({"checkpoint_after": Cost(ms=10**7, usd=0.1)}, 0.01, 2),
        ({"cost": Cost(human=True)}, None, 20),
        ({"idempotent": False}, None, 20),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does nothing here")
def test_a_checkpoint_is_written_when_unsaved_work_is_worth_it(lz, options, spend, written):
    bench = mapping(
        lz, lambda n: spend and current_unit().spent(usd=spend), range(20), **AUTO | options
    )
    bench.result()
    assert len(checkpoints(bench)) == written + 1
    assert bench.run().usd == pytest.approx(20 * (spend or options.get("cost", Cost()).usd or 0))


def test_cheap_steps_are_saved_before_a_unit_that_is_not_cheap_and_before_a_wait(lz):
    ran = []

    def dear():
        ran.append(bench.jobs.show("job").units_done)

    def body(job):
        job.step("a", ran.append, "a")
        job.step("dear", dear, cost=Cost(human=True))
        job.step("b", ran.append, "b")
        if "waited" not in ran:
            ran.append("waited")
            raise RetryLater(after=0)

    bench = Bench(lz, body, **AUTO)
    bench.result()
    assert ran == ["a", 1, "b", "waited"]


def test_a_slow_store_stretches_the_window_and_one_outage_does_not():
    options, cadence = StageOptions(checkpoint="auto"), CheckpointPolicy(0.001)
    cadence.saved(120)
    assert cadence.window(options) == 0.5
    for _ in range(3):
        cadence.saved(0.03)
    assert 0.03 / cadence.window(options) < 0.02


def test_calls_overlap_on_threads_and_on_one_event_loop(lz):
    barrier, loops = threading.Barrier(8), set()

    async def connect():
        loops.add(asyncio.get_running_loop())
        return asyncio.Barrier(8)

    async def meet(n: int, together) -> int:
        loops.add(asyncio.get_running_loop())
        await together.wait()
        return current_unit().number

    async def alone() -> bytes:
        loops.add(asyncio.get_running_loop())
        return current_unit().stage.encode()

    def body(job):
        threads = job.map(
            "t", lambda n: barrier.wait(30) * 0 + current_unit().number, range(16), concurrency=8
        )
        tasks = job.map("a", meet, range(16), concurrency=8, setup=connect)
        wrapped = job.map("w", lambda n: alone(), range(2), concurrency=2, returns=bytes)
        return [*threads], [*tasks], [*wrapped, job.step("one", alone)] == [b"w", b"w", b"one"]

    assert Bench(lz, body).result() == [[*range(1, 17)], [*range(1, 17)], True]
    assert len(loops) == 1


def test_a_job_with_async_units_can_be_called_from_async_code(lz):
    task = as_job(lz, lambda job: [*job.map("s", lambda n: asyncio.sleep(0, n), range(3))])

    async def caller():
        return task()

    assert asyncio.run(caller()) == [0, 1, 2]


def test_the_others_get_only_so_far_past_a_slow_unit(lz, monkeypatch):
    monkeypatch.setattr(concurrent_runner, "MOST_AHEAD", 50)
    started, reached = [], threading.Event()

    def unit(n):
        started.append(n)
        if n == 53:
            reached.set()
        return (reached.wait(30) and max(started)) if n == 0 else n

    assert mapping(lz, unit, range(200), concurrency=4).result()[0] == ["1", 53]


def test_an_item_that_moved_under_a_unit_done_ahead_is_not_passed_over(lz):
    items, last = [*"!abc"], threading.Event()

    def unit(item):
        if item == "c":
            last.set()
        if item == "!":
            raise ValueError(last.wait(30))
        return item

    bench = mapping(lz, unit, items, concurrency=4)
    bench.parked()
    items.insert(1, "new")
    bench.queue.skip("job")
    assert (bench.parked().cause, bench.parked().unit) == ("source_changed", 2)
    bench.queue.retry("job")
    assert [output for _, output in bench.result()] == ["new", "a", "b", "c"]


def test_shards_read_earlier_stages_and_keep_the_parents_identity(lz):
    ran = []

    def body(job):
        base = job.step("base", lambda: ran.append("base") or 100)
        found = job.map(
            "s", lambda n: [base + n, job.id, current_unit().idempotency_key], range(4), **options
        )
        return job.step("end", lambda: ran.append("end") or [*found])

    options = {"shards": 2}
    sharded = Bench(lz, body).result()
    assert ran == ["base", "end"]
    options = {}
    assert sharded == Bench(lz, body, name="plain").result()


def test_a_row_that_arrives_between_two_shards_readings_doubles_and_loses_no_other(lz, tmp_path):
    for name in "bcdefg":
        (tmp_path / name).touch()

    def unit(path):
        (tmp_path / "a").touch()
        return path.name

    names = [name for _, name in mapping(lz, unit, sources.files(tmp_path, "*"), shards=2).result()]
    assert sorted(name for name in names if name != "a") == [*"bcdefg"]


def test_shards_that_read_different_lists_park_their_job(lz):
    items = [1, 2, 3, 4]
    runs = []

    def body(job):
        runs.append(1)
        return [*job.map("s", int, items[::-1] if len(runs) == 3 else items, shards=2)]

    bench = Bench(lz, body)
    assert bench.parked().cause == "source_changed"
    bench.queue.restart("job")
    assert bench.result() == items


def test_a_stage_that_a_deploy_adds_before_the_shards_runs_once(lz):
    ran, deployed = [], []

    def body(job):
        if deployed:
            job.step("new", ran.append, "new")
        return [*job.map("s", lambda n: n // len(deployed), [1, 2], shards=2, max_attempts=1)]

    bench = Bench(lz, body)
    bench.run()
    deployed.append(True)
    bench.queue.release("retry", bench.queue.list())
    assert (bench.result(), ran) == ([1, 2], ["new"])


def test_a_shard_ends_or_raises_in_its_parent(lz):
    def stop(n):
        raise Fail("enough")

    def body(job):
        try:
            job.map("a", lambda n: 1 // n, [1, 0], shards=2, on_poison="raise")
        except UnitFailed:
            job.map("b", stop, [1, 2], shards=2)

    report = Bench(lz, body).run()
    assert (report.state, report.why) == ("failed", "enough")


@pytest.mark.parametrize("way", [{"concurrency": 2}, {"batch_size": 2}])
def test_units_that_must_not_run_twice_do_not_run_together(lz, way):
    assert "Use shards=" in mapping(lz, int, [1], idempotent=False, **way).parked().detail


def test_costs_are_read_from_the_logs(lz):
    tries = []

    def paid(n):
        current_unit().spent(usd=0.5)
        tries.append(n)
        return 1 // (len(tries) != 2)

    def body(job):
        job.map("paid", paid, range(3), shards=2)
        job.map("cheap", int, range(5000), **AUTO)

    bench = Bench(lz, body)
    assert bench.run().usd == 2
    dear, cheap = costs(bench.catalog, "job", 10, 0.05).stages
    assert (dear.units, dear.usd, dear.failure_rate, dear.best_checkpoint) == (3, 2, 0.25, "each")
    assert (cheap.units, cheap.checkpoints, cheap.best_checkpoint) == (5000, 1, "auto")
    with pytest.raises(LazarettoError, match="There are: inline"):
        costs(bench.catalog, "nothing", 10, 0.05)


def test_the_rest_of_an_iterator_follows_a_sharded_part_of_it(lz):
    def body(job):
        items = iter(range(8))
        return [*job.map("a", int, islice(items, 4), shards=2), *job.map("b", int, items)]

    assert Bench(lz, body).result() == [*range(8)]


def test_an_exit_in_a_units_own_task_is_charged_to_that_unit(lz):
    async def leave(n):
        sys.exit(3) if n == 2 else None

    async def unit(n):
        await asyncio.gather(leave(n))

    entry = mapping(lz, unit, [1, 2, 3], concurrency=3).parked()
    assert (entry.unit, entry.cause) == (2, "exit")


def test_a_plain_wrapper_of_an_async_function_runs_on_a_thread(lz):
    unit = wraps(asyncio.sleep)(lambda n: asyncio.run(asyncio.sleep(0, n)))
    assert mapping(lz, unit, [5], concurrency=2, max_attempts=1).result() == [["1", 5]]


@pytest.mark.parametrize("repeated", "abcdef")
def test_a_repeated_key_is_noticed_whichever_shards_resume(lz, tmp_path, repeated):
    (tmp_path / "in").write_text("\n".join("abcdef" + repeated))
    bench = mapping(lz, str, sources.lines(tmp_path / "in"), restless=True, key=str, shards=2)
    assert bench.parked().unit == 7


def test_large_batches_at_once_keep_records_small(lz):
    bench = mapping(lz, lambda n: f"{n}" * 2000, range(120), batch_size=40, concurrency=2)
    assert bench.result() == [[str(n + 1), f"{n}" * 2000] for n in range(120)]
    assert max(len(str(record)) for record in checkpoints(bench)) < 40_000


def test_shards_have_one_max_poisoned_between_them_and_restart_together(lz):
    mended = []
    bench = mapping(
        lz,
        lambda n: "new" if mended else 1 // (n > 3),
        range(12),
        shards=4,
        on_poison="skip",
        max_poisoned=2,
    )
    assert (bench.run().state, bench.run().skipped) == ("quarantined", 2)
    mended.append(True)
    bench.queue.restart("job", unit=4)
    assert [output for _, output in bench.result()] == ["new"] * 12
    assert bench.queue.list() == []
