"""Small jobs that the tests of loops, delegation, forks and audits have in common."""

import random

from inline import GOVERNED, Bench
from pydantic import BaseModel

from lazaretto import Fail, current_unit
from lazaretto.worker.in_process import InProcessWorker


class Verdict(BaseModel):
    approved: bool


def talk(messages: list[str]) -> list[str]:
    messages.append(random.Random(len(messages)).randbytes(500).hex())
    return messages


def family(lz, ran, **options):
    @lz.job(name="child", **options)
    def child(job, n: int) -> Verdict:
        def work():
            ran.append(n)
            current_unit().spent(usd=1)
            current_unit().decided("ok", inputs=n)
            if n < 0:
                raise Fail("negative")
            return 1 // n

        return Verdict(approved=job.step("a", work) + job.step("b", int) > 0)

    return child


def pipeline(lz, ran, items, **options):
    def unit(item) -> int:
        ran.append((current_unit().stage, int(item)))
        current_unit().decided("kept", inputs={"n": item})
        return int(item)

    def body(job):
        first = job.map("a", unit, items, **options)
        return [*job.map("b", unit, first, **options)]

    return Bench(lz, body, governance=GOVERNED)


def finished(bench, job_id):
    InProcessWorker(bench.catalog, bench.task.app).drive(job_id)
    return bench.jobs.show(job_id)
