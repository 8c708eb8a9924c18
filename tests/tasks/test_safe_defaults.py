"""A user who has missed a sentence of the manual still gets no double effect or wrong result."""

import functools
import subprocess
import sys
from collections import Counter

import pytest
from faults import fault, hog_memory, sigkill, sleep_long
from inline import AUTO, Bench, mapping, poisoned, throw

from lazaretto import LazarettoError, Limit, RetryLater, current_unit
from lazaretto.tasks.definition import job_uses

UNIX_TIME = "1800000000"


@pytest.mark.parametrize("options", [{}, {"on_poison": "skip"}, {"concurrency": 2}, AUTO], ids=str)
@pytest.mark.parametrize("count", [1, 8])
def test_a_batch_that_asks_for_one_key_parks_its_job_at_once(lz, options, count):
    calls = []

    def credit(rows):
        calls.append(rows)
        return [current_unit().idempotency_key] * len(rows)

    bench = Bench(lz, lambda job: job.map("s", credit, range(count), batch_size=8, **options))
    assert ".batch" in bench.parked().detail
    assert (len(calls), len(bench.queue.list())) == (1, 1)


def test_each_row_of_a_batch_has_its_key_however_the_batch_is_cut(lz):
    applied = Counter()

    def credit(rows):
        applied.update(
            zip(rows, (unit.idempotency_key for unit in current_unit().batch), strict=True)
        )
        return poisoned() if 5 in rows else None

    Bench(lz, lambda job: len(job.map("s", credit, range(8), batch_size=8, on_poison="skip"))).run()
    assert len(applied) == len({key for _, key in applied}) == 8 < applied.total()


def passing(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def with_a_step(fn):
    @functools.wraps(fn)
    def wrapper(job, *args):
        job.step("before", int)
        return fn(job, *args)

    return wrapper


@pytest.mark.parametrize(
    ("fn", "uses"),
    [
        (lambda job, x: x, set()),
        (lambda job, x: f"{job.id} {job.created_at}", set()),
        (lambda job, x: [job.id for _ in x], set()),
        (lambda job, x: (lambda job: job.map)(x), set()),
        (passing(lambda job, x: x), set()),
        (lambda job, x: [job.step(n, int) for n in x], {"step"}),
        (lambda job, x: x(job), {"*"}),
        (lambda job, x: lambda: print(job, x), {"*"}),
        (lambda job, x: locals(), {"*"}),
        (with_a_step(lambda job, x: x), {"step", "*"}),
    ],
)
def test_what_a_function_does_with_its_job(fn, uses):
    assert job_uses(fn) == uses


@pytest.mark.parametrize("name", ["plain", "helped", "staged"])
def test_a_job_with_no_stage_has_its_effect_once(lz, name):
    effects = []

    @lz.job(name="plain", idempotent=False)
    def plain(job):
        throw(ValueError(effects.append(job.id)))

    @lz.job(name="helped", idempotent=False)
    def helped(job):
        throw(ValueError(effects.append(job)))

    @lz.job(name="staged", idempotent=False)
    def staged(job):
        throw(ValueError(effects.append(job.step("first", int))))

    Bench(lz, None, task=name).parked()
    assert len(effects) == 1


def test_such_a_job_takes_its_arguments_as_any_other(lz):
    @lz.job
    def add(job, a, b=2, *more, c=3) -> tuple[int, ...]:
        return (a, b, *more, c, current_unit().attempt)

    assert (add(1), add(1, b=5), add(1, 5, 6, c=7)) == ((1, 2, 3, 1), (1, 5, 3, 1), (1, 5, 6, 7, 1))


def test_a_task_that_has_not_been_given_a_job_parameter_is_refused(lz):
    def charge(order: int, cents: int = 100): ...

    def ship(order_id, notify=True):
        print(order_id)

    for task in charge, ship:
        with pytest.raises(LazarettoError, match="must take the job first"):
            lz.job(task)


@pytest.mark.parametrize(
    ("name", "planned", "cause"),
    [
        ("once", fault(sigkill), "outcome_unknown"),
        ("bounded", fault(sleep_long), "timeout"),
        ("bounded", fault(hog_memory), "out_of_memory"),
    ],
    ids=["kill", "timeout", "memory"],
)
def test_its_limits_hold_on_a_real_worker(shared, name, planned, cause):
    job = getattr(shared.shop, f"{name}_task").delay(planned)
    assert (shared.parked(job).cause, len(shared.traced("effect", job))) == (cause, 1)


def test_a_memory_limit_is_refused_on_a_pool_that_cannot_enforce_it(cluster):
    cluster.start_worker("--pool", "threads")
    assert "--pool=prefork" in cluster.parked(job := cluster.start(2, unit_memory="1GiB")).detail
    assert cluster.units(job) == []


@pytest.mark.parametrize("options", [{}, {"on_poison": "skip"}, {"batch_size": 4}], ids=str)
def test_a_wait_past_retry_for_parks_the_job_at_once_and_pauses_no_limit(lz, monkeypatch, options):
    monkeypatch.setattr("lazaretto.model.limits.LimitState.pause_for", pytest.fail)
    calls = []

    def ask(n):
        calls.append(n)
        raise RetryLater("rate limited", after=UNIX_TIME)

    bench = mapping(lz, ask, range(4), limit=Limit("api", rate="100/s"), **options)
    detail = bench.parked().detail
    assert ("retry_for" in detail, "Unix time" in detail, calls) == (True, True, [0])


def test_waits_never_add_up_to_more_than_retry_for(lz):
    bench = mapping(lz, lambda n: throw(RetryLater(after=40)), [1], retry_for=100)
    assert "retry_for" in bench.parked().detail
    assert [each["wait"]["seconds"] for each in bench.records("waiting")] == [40, 40]


def without(skipped):
    return lambda n: poisoned() if n == skipped else n


@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        (lambda job, a: zip([1, 2, 3], a, strict=False), None),
        (lambda job, a: zip(a, iter(n for n in [1, 2, 3]), strict=False), None),
        (lambda job, a: zip(a, job.map("b", without(3), [1, 2, 3]), strict=False), None),
        (lambda job, a: zip(a, job.map("b", str, a), strict=False), [[1, "1"], [3, "3"]]),
        (lambda job, a: zip([1, 3], a, strict=False), [[1, 1], [3, 3]]),
        (lambda job, a: enumerate(a), [[0, 1], [1, 3]]),
    ],
)
def test_a_zip_never_pairs_outputs_with_the_wrong_items(lz, pair, expected):
    def body(job):
        return [[*each] for each in pair(job, job.map("a", without(2), [1, 2, 3]))]

    report = Bench(lz, body, on_poison="skip").run()
    assert report.result == expected
    assert expected or ".items()" in report.quarantine[0].detail


HUGE = """
import resource, dataclasses, pydantic
from lazaretto.errors import Rejected
from lazaretto.values.codec import Codec

resource.setrlimit(resource.RLIMIT_AS, (2 * 2**30, 2 * 2**30))
many = ["x" * 2**20] * 2000
Model = pydantic.create_model("Model", texts=(list[str], ...))
for value in many, {"a": (many,)}, Model(texts=many), dataclasses.make_dataclass("D", "a")(many):
    for codec in Codec(), Codec(type(value)), Codec(exact=False):
        try:
            codec.encode(value)
        except Rejected as error:
            print(error)
"""


def test_an_output_of_many_references_to_one_text_is_refused_before_it_is_copied():
    done = subprocess.run([sys.executable, "-c", HUGE], capture_output=True, text=True)
    assert done.stdout.count("past the limit of 256 MiB") == 12, done.stderr


@pytest.mark.parametrize(("verb", "name", "paid"), [("retry", "pay", 1), ("accept", "charge", 2)])
def test_renaming_a_stage_that_is_not_idempotent_does_not_repeat_it_unasked(lz, verb, name, paid):
    names, effects = ["pay"], []

    def pay():
        effects.append(1)

    def body(job):
        job.step(names[-1], pay, idempotent=False)
        job.step("ship", lambda: len(names) > 1 or poisoned())

    (bench := Bench(lz, body)).parked()
    names.append("charge")
    bench.queue.retry("job")
    assert 'has run as stage "pay"' in bench.parked().detail
    names.append(name)
    getattr(bench.queue, verb)("job")
    bench.result()
    assert len(effects) == paid
