"""Jobs that write the records which release 0.2 added. Their stages must stay as they are."""

import threading
from collections import Counter

from celery import Celery
from pydantic import BaseModel

from lazaretto import Lazaretto, Poison, RetryLater, current_unit

app = Celery("released-0.2", set_as_current=False)
lz = Lazaretto(app)
# What goes wrong while a store is being written, and the calls that have been made since.
faults, ran = {}, []


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


def call(what, n):
    unit = current_unit()
    ran.append((unit.job_id, what, n))
    if fault := faults.get((unit.job_id, what, n)) or faults.get(("any", what, n)):
        fault()
    return n


def tenfold(n: int) -> int:
    return 10 * call(current_unit().stage, n)


def tenfolds(batch: list[int]) -> list[int]:
    return [tenfold(n) for n in batch]


def weigh(row: dict) -> int:
    current_unit().spent(usd=1)
    return tenfold(row["n"])


def in_steps() -> int:
    unit = current_unit()
    for chunk in range(unit.saved or 0, 3):
        call("chunk", chunk)
        unit.save(chunk + 1)
    return unit.step("a", call, "step", 1) + unit.step("b", call, "step", 2, idempotent=False)


def adopt() -> Cat | Dog:
    return Dog(name="Rex")


@lz.job(name="newer", version="1", max_cost_usd=10)
def newer(job, pet: Cat | Dog):
    stages = [
        job.map("flaky", tenfold, [1, 2, 3]),
        job.map("batches", tenfolds, [1, 2, 3, 4], batch_size=4),
        job.map("outage", tenfold, [*range(1, 8)], on_poison="skip", max_attempts=1),
        job.map("once", tenfold, [1, 2], concurrency=2, idempotent=False),
        job.map("many", tenfold, [*range(1, 12)], on_poison="defer", max_poisoned=11),
        job.map("rows", weigh, [{"n": n} for n in (1, 2, 3)], on_poison="defer"),
        job.map("shared", tenfold, [1, 2, 3], reuse="released"),
    ]
    inner = job.step("inner", in_steps)
    job.sleep("nap", 30)
    return {
        "sums": [sum(outputs) for outputs in stages],
        "inner": inner,
        "pets": [type(each).__name__ for each in (pet, job.step("adopt", adopt))],
        "paid": job.wait_for("paid", returns=int),
    }


def throw(error, times=10**6):
    """Each job meets it that many times."""
    met = Counter()

    def fault():
        met[current_unit().job_id] += 1
        if met[current_unit().job_id] <= times:
            raise error

    return fault


def poison_after(action):
    def fault():
        action()
        raise Poison("bad input")

    return fault


def die_together(count):
    everyone = threading.Barrier(count)

    def fault():
        everyone.wait(30)
        raise KeyboardInterrupt

    return fault


FAULTS = {
    ("any", "flaky", 2): throw(ValueError("once"), 1),
    ("any", "flaky", 3): throw(RetryLater(after=1), 1),
    ("any", "batches", 4): throw(ValueError("once"), 1),
    **{("any", "outage", n): throw(ConnectionError("down"), 1) for n in range(1, 7)},
    ("any", "step", 2): throw(RetryLater(after=1), 1),
    ("new-inside", "chunk", 2): throw(KeyboardInterrupt()),
    ("new-in-step", "step", 2): throw(KeyboardInterrupt()),
    **dict.fromkeys([("new-unknown", "once", 1), ("new-unknown", "once", 2)], die_together(2)),
    **{("new-retried", "many", n): throw(Poison("bad row"), 1) for n in range(1, 12)},
    ("new-suspect", "outage", 1): throw(KeyboardInterrupt(), 1),
    ("new-patched", "rows", 2): throw(Poison("bad row"), 1),
    ("new-over-budget", "rows", 1): lambda: current_unit().spent(usd=20),
}
