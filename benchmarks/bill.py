"""What a real worker asks of S3, for one job and while idle, priced as on AWS."""

import time

from faults import fault, poison
from measuring import scaled, sized
from rig import rigs
from servers import wait_for

JOBS = scaled(100)
IDLE_SECONDS = scaled(300)
MONTH = 30 * 86400

with rigs() as make:
    rig = make("proxy")
    rig.given["retention"] = "30d"
    rig.with_workers(2)
    for job in [rig.start(1, {1: fault(poison)}) for _ in range(20)]:
        rig.parked(job)
    time.sleep(sized(5, 5, 0))

    rig.proxy.requests.clear()
    for job in [rig.shop.one_unit.delay() for _ in range(JOBS)]:
        job.get(600)
    wait_for(lambda: len([*rig.dispatcher.index.live()]) == 20)
    writes, reads, dollars = rig.proxy.bill(1 / JOBS)
    print(f"| a job of one unit | {writes:.1f} | {reads:.1f} | ${dollars * 1e6:.0f} a million |")

    for job in [rig.shop.one_unit.delay() for _ in range(2 * JOBS)]:
        job.get(600)
    time.sleep(sized(15, 15, 0))
    rig.proxy.requests.clear()
    time.sleep(IDLE_SECONDS)
    writes, reads, dollars = rig.proxy.bill(60 / IDLE_SECONDS)
    print(f"| an idle minute | {writes:.1f} | {reads:.1f} | ${dollars * MONTH / 60:.2f} a month |")
