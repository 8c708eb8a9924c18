"""The jobs in the released stores. Their stages must stay as they are."""

from decimal import Decimal

from celery import Celery

from lazaretto import Cost, Fail, Governance, Lazaretto, RetryLater, current_unit

app = Celery("released", set_as_current=False)
lz = Lazaretto(app)
# What goes wrong while a store is being written, and the units that have run since.
faults, ran = {}, []


def price(n: int) -> Decimal:
    unit = current_unit()
    ran.append((unit.job_id, unit.stage, n))
    if fault := faults.get((unit.job_id, unit.stage, n)):
        fault()
    if n == 1:
        unit.decided("priced", inputs=n)
        unit.accessed("prices", "read", [n])
    return Decimal(n) / 4


def note(notes: list[str]) -> list[str]:
    return [*notes, f"note {len(notes)} " * 200]


@lz.job(name="double", version="1")
def double(job, n: int) -> int:
    return job.step("twice", lambda: 2 * n)


@lz.job(name="everything", version="1", governance=Governance("agent", "1", "policy", "rules"))
def everything(job, units: int):
    auto = {"checkpoint": "auto", "checkpoint_after": Cost(ms=10**6)}
    stages = [
        job.map("each", price, range(1, units + 1)),
        job.map("auto", price, [*range(1, 41)], key=hex, **auto),
        job.map("together", price, range(1, 7), concurrency=3),
        job.map("shards", price, range(1, 7), shards=2, on_poison="defer"),
    ]
    return {
        "sums": [str(sum(outputs)) for outputs in stages],
        "large": len(job.step("large", lambda: "x" * 40_000)),
        "notes": len(job.loop("notes", note, [], lambda notes: len(notes) == 7)),
        "children": job.delegate_map("children", double, [1, 2]),
        "signed": job.review("sign", {"units": units}, returns=bool),
    }


def throw(error):
    def fault():
        raise error

    return fault


FAULTS = {
    ("quarantined", "together", 2): throw(ValueError("bad input")),
    ("deferred", "shards", 3): throw(ValueError("bad input")),
    ("failed", "auto", 30): throw(Fail("give up")),
    ("waiting", "each", 2): throw(RetryLater(after=600)),
    ("running", "each", 260): throw(KeyboardInterrupt()),
}
