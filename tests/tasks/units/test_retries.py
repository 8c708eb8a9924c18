"""A unit that raises is tried again where it stands, and the job and the others go on."""

import asyncio
import functools
import io
import random
import threading
from collections import Counter
from dataclasses import dataclass

import pytest
from faults import fault, hold, retry_later, segfault, sigkill, value_error
from inline import AUTO, Bench, mapping, throw
from pydantic import BaseModel
from servers import wait_for
from shop import expected

from lazaretto import Poison, RetryLater, current_unit, sources, unit_failed

WAYS = [{}, AUTO, {"concurrency": 4}, {"concurrency": 4, **AUTO}, {"concurrency": 4, "async": True}]


class Counted:
    """A job of one map over a generator, which counts its runs, reads and calls."""

    def __init__(self, lz, fn, items, **options):
        self.runs = self.reads = 0
        self.calls = []

        def read():
            self.reads += 1
            yield from items

        def unit(item):
            self.calls.append(item)
            return fn(item)

        async def awaited(item):
            await asyncio.sleep(0)
            return unit(item)

        chosen = awaited if options.pop("async", False) else unit

        def body(job):
            self.runs += 1
            return [*job.map("s", chosen, read(), **options)]

        self.bench = Bench(lz, body)


def failing(times):
    """A unit that raises `times[item]` times for each item."""
    left = Counter(times)

    def unit(n):
        left[n] -= 1
        if left[n] >= 0:
            raise ValueError(n)
        return n * n

    return unit


def plain_loop(fn, items, attempts):
    calls, outputs = [], []
    for item in items:
        for _ in range(attempts):
            calls.append(item)
            try:
                outputs.append(fn(item))
                break
            except ValueError:
                pass
    return calls, outputs


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_the_job_runs_once_and_reads_its_source_once(lz, way):
    job = Counted(lz, failing(dict.fromkeys(range(0, 200, 10), 1)), range(200), **way)
    assert job.bench.result() == [n * n for n in range(200)]
    assert (job.runs, job.reads, len(job.calls)) == (1, 1, 220)
    assert sorted(each["place"]["unit"] for each in job.bench.records("failure")) == [
        *range(1, 201, 10)
    ]


@pytest.mark.parametrize("restless", [False, True])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("way", [*WAYS[:4], {"concurrency": 3, "shards": 2}], ids=str)
def test_random_failures_give_what_a_plain_loop_with_retries_gives(lz, way, seed, restless):
    dice = random.Random(seed)
    # Spaced, so that they are never taken for an outage, in which a unit gets one more try.
    times = {n + dice.randrange(4): dice.choice([1, 1, 2, 3]) for n in range(0, 60, 15)}
    wanted_calls, wanted = plain_loop(failing(times), range(60), 3)
    fn, calls = failing(times), []
    bench = mapping(
        lz,
        lambda n: calls.append(n) or fn(n),
        range(60),
        restless=restless,
        on_poison="skip",
        **way,
    )
    assert [output for _, output in bench.result()] == wanted
    assert (sorted(calls) if "concurrency" in way else calls) == wanted_calls
    skipped = {entry.unit - 1: entry.attempts for entry in bench.queue.list()}
    assert skipped == {n: 3 for n, count in times.items() if count == 3}


@pytest.mark.parametrize("way", WAYS[:4], ids=str)
def test_a_failure_is_stored_before_the_next_attempt(lz, way):
    seen = []

    def unit(n):
        if n == 2:
            seen.append((current_unit().attempt, len(bench.records("failure"))))
            raise ValueError

    bench = mapping(lz, unit, range(5), max_attempts=4, **way)
    assert bench.parked().attempts == 4
    assert seen == [(1, 0), (2, 1), (3, 2), (4, 3)]


def test_a_unit_that_waits_leaves_its_place_to_the_others(lz):
    together = threading.Barrier(2)

    def unit(n):
        if n == 0 and current_unit().attempt == 1:
            raise ValueError
        return together.wait(30) * 0 + n

    assert Counted(lz, unit, range(4), concurrency=2).bench.result() == [0, 1, 2, 3]


class Order(BaseModel):
    lines: list[int]


@dataclass
class Basket:
    lines: list


@pytest.mark.parametrize("way", [{}, AUTO, {"concurrency": 2}], ids=str)
@pytest.mark.parametrize(
    ("make", "lines", "runs"),
    [
        (lambda: [1, 2], lambda item: item, 1),
        (lambda: {"a": {"b": [1, 2]}}, lambda item: item["a"]["b"], 1),
        (lambda: Order(lines=[1, 2]), lambda item: item.lines, 1),
        (lambda: (Basket([1, 2]),), lambda item: item[0].lines, 1),
        (lambda: iter([1, 2]), list, 2),
        (lambda: {"file": io.BytesIO(b"\1\2")}, lambda item: [*item["file"].read()], 2),
    ],
)
def test_each_attempt_gets_the_item_as_the_source_gave_it(lz, way, make, lines, runs):
    started, seen = [], []

    def unit(item):
        found = lines(item)
        seen.append([*found])
        found.clear()
        if len(seen) < 3:
            raise ValueError

    def body(job):
        started.append(job.id)
        job.map("s", unit, [make()], max_attempts=4, **way)

    Bench(lz, body).result()
    assert (seen, len(started)) == ([[1, 2]] * 3, 1 if runs == 1 else 3)


def test_a_row_of_a_file_is_tried_again_unchanged_and_shown_unchanged(lz, write):
    seen = []

    def unit(row):
        seen.append(row.pop("name"))
        raise ValueError

    entry = mapping(lz, unit, sources.csv(write("name\nAnn\n"))).parked()
    assert (seen, entry.input) == (["Ann"] * 3, {"name": "Ann"})


@pytest.mark.parametrize("way", WAYS[:3], ids=str)
def test_the_last_attempt_gets_what_the_jobs_own_code_has_opened_anew(lz, way):
    connections = []

    def body(job):
        connections.append(connection := {"is_open": True})

        def unit(n):
            if n == 3 and len(connections) == 1:
                connection["is_open"] = False
            return n if connection["is_open"] else throw(ConnectionError())

        return [*job.map("s", unit, range(30), **way)]

    assert (Bench(lz, body).result(), len(connections)) == ([*range(30)], 2)


@pytest.mark.parametrize(("error", "runs"), [(Poison, 1), (ValueError, 2)])
@pytest.mark.parametrize("way", WAYS[:3], ids=str)
def test_rows_that_always_fail_restart_the_job_once_at_most(lz, way, error, runs):
    options = {"on_poison": "skip", "max_poisoned": 50, **way}
    job = Counted(lz, lambda n: n if n % 50 else throw(error("bad")), range(1, 201), **options)
    assert job.bench.result() == [n for n in range(1, 201) if n % 50]
    assert (job.runs, job.reads) == (runs, runs)


@pytest.mark.parametrize("way", [*WAYS, {"concurrency": 32}], ids=str)
def test_an_outage_ends_as_one_entry(lz, way):
    is_down = [True]
    job = Counted(lz, lambda n: throw(OSError()) if n >= 40 and is_down else n, range(500), **way)
    job.bench.parked()
    assert len(job.bench.queue.list()) == 1
    assert len(job.calls) < 140
    is_down.clear()
    job.bench.queue.retry("job")
    assert job.bench.result() == [*range(500)]


@pytest.mark.parametrize("policy", ["skip", "defer"])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_units_that_an_outage_has_poisoned_get_another_try(lz, way, policy):
    failures = []

    def unit(n):
        if n >= 10 and len(failures) < 24:
            failures.append(n)
            raise OSError
        return n

    job = Counted(lz, unit, range(60), on_poison=policy, **way)
    assert job.bench.result() == [*range(60)]
    assert job.bench.records("second_try")
    assert job.bench.queue.list() == []


def test_a_run_of_poison_is_no_outage(lz):
    options = {"on_poison": "skip", "max_poisoned": 30, "concurrency": 4}
    job = Counted(lz, lambda n: throw(Poison("no")) if n < 30 else n, range(40), **options)
    assert job.bench.result() == [*range(30, 40)]
    assert sorted(job.calls) == [*range(40)]


@pytest.mark.parametrize("bad", [0, 137, 250, 499])
def test_a_batch_that_raises_is_halved_until_the_bad_row_stands_alone(lz, bad):
    def unit(batch):
        return throw(ValueError()) if bad in batch else batch

    job = Counted(lz, unit, range(500), batch_size=500, on_poison="skip")
    assert job.bench.result() == [n for n in range(500) if n != bad]
    assert len(job.calls) <= 22
    assert [(each.unit, each.attempts) for each in job.bench.queue.list()] == [(bad + 1, 3)]


def test_a_long_wait_frees_the_worker_once_the_others_are_done(lz):
    later = [RetryLater(after=600)]
    job = Counted(lz, lambda n: throw(later.pop()) if later else n, range(20), concurrency=4)
    assert job.bench.result() == [*range(20)]
    assert (job.runs, len(job.calls), job.bench.records("failure")) == (2, 21, [])


@pytest.mark.parametrize("way", WAYS[:3], ids=str)
def test_the_signal_is_sent_for_each_charged_attempt(lz, way):
    raised, heard = [], []

    def unit(n):
        if n == 1 and not raised:
            raised.append(None)
            raise RetryLater(after=0)
        if n == 2:
            raised.append((current_unit().idempotency_key, ValueError()))
            raise raised[-1][1]

    def listen(unit, cause, exception, **_):
        heard.append((unit.number, unit.attempt, cause, unit.idempotency_key, exception))

    unit_failed.connect(listen)
    try:
        mapping(lz, unit, [1, 2], **way).parked()
    finally:
        unit_failed.disconnect(listen)
    wanted = enumerate(filter(None, raised), 1)
    assert heard == [(2, attempt, "exception", *each) for attempt, each in wanted]


def test_a_crash_among_failures_is_blamed_on_its_own_unit(shared):
    faults = {n: fault(value_error, times=1) for n in (2, 5, 9)} | {7: fault(segfault)}
    job = shared.start(12, faults, concurrency=4, on_poison="skip")
    assert job.get(90) == expected(12, without=[7])
    [entry] = shared.lz.quarantine.list()
    assert (entry.unit, entry.cause, entry.attempts) == (7, "signal", 3)
    crashes = [each for each in shared.records(job, "failure") if each["cause"] == "signal"]
    assert {each["place"]["unit"] for each in crashes} == {7}


@pytest.mark.parametrize("way", [{}, {"concurrency": 2}], ids=str)
def test_a_kill_during_a_wait_costs_no_attempt_and_cuts_no_wait_short(shared, way):
    job = shared.start(1, {1: fault(retry_later, times=1, seconds=3)}, max_attempts=1, **way)
    wait_for(lambda: shared.records(job, "waiting"))
    shared.kill_process_of_unit(job)
    assert job.get(60) == expected(1)
    first, second = shared.traced("unit", job)
    assert (second["attempt"], shared.records(job, "failure")) == (1, [])
    assert second["at"] - first["at"] >= 3


def test_failures_in_place_count_through_a_kill(shared):
    faults = {1: fault(value_error), 2: fault(sigkill, times=1, after_flag="kill")}
    job = shared.start(3, faults | {3: fault(hold, until="kill")}, concurrency=3)
    wait_for(lambda: len(shared.records(job, "failure")) == 2)
    shared.set("kill")
    entry = shared.parked(job)
    assert (entry.unit, entry.attempts, shared.starts(job)[1]) == (1, 3, 3)


@pytest.mark.parametrize(("spoils", "runs"), [(False, 1), (True, 6)])
def test_a_step_is_retried_where_it_stands_unless_it_has_changed_an_argument(lz, spoils, runs):
    started = []

    def step(row):
        found = row["n"]
        if found % 20 == 0 and current_unit().attempt == 1:
            if spoils:
                row["n"] = -1
            raise ValueError("once")
        return found

    def body(job):
        started.append(1)
        return [job.step(f"step:{n}", step, {"n": n}) for n in range(100)]

    assert Bench(lz, body).result() == [*range(100)]
    assert len(started) == runs


def test_a_step_that_has_used_up_an_iterator_gets_a_new_one(lz):
    def add(numbers):
        total = sum(numbers)
        if current_unit().attempt == 1:
            raise ValueError("once")
        return total

    assert Bench(lz, lambda job: job.step("add", add, iter([1, 2, 3]))).result() == 6


TODO = []
HOLDER = {}
TRIED = set()


def fail_first(value):
    if current_unit().attempt == 1:
        raise ValueError("once")
    return value


def take_from_global():
    return fail_first(TODO.pop())


def fill_global():
    TODO.clear()
    TODO.extend([1, 2, 3])


def in_a_cached_closure(job):
    todo = [1, 2, 3]
    return job.step("take", functools.cache(lambda: fail_first(todo.pop())))


def in_a_local_class(job):
    rows = iter([3, 2, 1])

    class Reader:
        def read(self):
            return next(rows)

    return job.step("take", lambda: fail_first(Reader().read()))


def in_an_attribute(job):
    def take():
        return fail_first(take.todo.pop())

    take.todo = [1, 2, 3]
    return job.step("take", take)


def in_a_global(job):
    TODO[:] = [1, 2, 3]
    return job.step("take", take_from_global)


def in_a_global_that_a_helper_fills(job):
    fill_global()
    return job.step("take", lambda: take_from_global())


def in_an_iterator_that_a_global_holds(job):
    HOLDER["rows"] = iter([3, 2, 1])
    return job.step("take", lambda: fail_first(next(HOLDER["rows"])))


@pytest.mark.parametrize(
    "body",
    [
        in_a_cached_closure,
        in_a_local_class,
        in_an_attribute,
        in_a_global,
        in_a_global_that_a_helper_fills,
        in_an_iterator_that_a_global_holds,
    ],
)
def test_a_retried_step_finds_anew_what_the_jobs_code_has_set_up(lz, body):
    assert Bench(lz, body).result() == 3


def fail_if_untried(number):
    if number not in TRIED:
        TRIED.add(number)
        raise ValueError("once")
    return number


def test_a_global_that_only_the_step_changes_does_not_start_the_job_again(lz):
    TRIED.clear()
    started = []

    def body(job):
        started.append(1)
        return [job.step(f"step:{n}", fail_if_untried, n) for n in range(5)]

    assert (Bench(lz, body).result(), len(started)) == ([*range(5)], 1)
