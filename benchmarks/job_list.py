"""A page of the Jobs list, and a search, among 10,000 jobs against 1,000.

With `50000 directory` it takes as many jobs as Redis lists, in a store that fills sooner.
Flower and the command line are real processes, on Redis and MinIO. Nine in ten jobs have ended.
"""

import random
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import requests
from console_jobs import LONG_NAME
from measuring import compare, milliseconds, scaled
from rig import rigs

from lazaretto.model import events as ev

CITIES = ["Bern", "Lagos", "Osaka", "Quito", "Tromsø"]


def fill(rig, count):
    """The records that a worker would write, and what it would then tell Redis."""
    dispatcher = rig.dispatcher
    rng = random.Random(count)

    def store(number):
        task = LONG_NAME if number < count // 10 else "console_jobs.invoices"
        call = ev.Call(args=[f"customer-{number:05}"], kwargs={"city": rng.choice(CITIES)})
        wait = ev.Wait(why="scheduled for later", seconds=86400)
        created = ev.Created(id=str(uuid.uuid4()), task=task, call=call, wait=wait)
        log = dispatcher.catalog.create(created, "bench")
        if number % 10:
            log.append(ev.Ended(outcome="succeeded", result=ev.Stored(value=number)))
            log.append(ev.Delivered())
        dispatcher.sync(log)

    store(0)
    with ThreadPoolExecutor(4) as threads:
        [*threads.map(store, range(1, count))]
    assert len(rig.json("jobs", "--search=customer-00007")) == 1
    assert len(rig.json("jobs")) == count
    return rig


def main(large=10_000, store="minio"):
    small, large = scaled(1000), scaled(int(large))
    with rigs() as make:
        both = [fill(make(store), count) for count in (small, large)]
        flowers = [rig.start_flower() for rig in both]
        session = requests.Session()
        print(f"| jobs | {small:,} | {large:,} | ratio |")
        for title, query in {
            "the first page": "",
            "the tenth page": "offset=450",
            "a search for one job's argument": "search=customer-00007",
            "a search that a fifth match": "search=osaka",
            "a search that none match": "search=nairobi",
            "the same, of three letters": "search=xyz",
            "two words, without their accent": "search=tromso+00007",
            "part of a task's name, of the oldest tenth": "task=reconcil",
            "one state": "state=waiting",
        }.items():

            def load(base, query=query):
                session.get(f"{base}/jobs?{query}").raise_for_status()

            timers = (partial(milliseconds, partial(load, base)) for base in flowers)
            compare(f"page: {title}", "ms", *timers, rounds=51)
        for options in (["--limit=100"], ["--search=customer-00007"], [], ["--json"]):
            calls = (partial(rig.cli_process, "jobs", *options) for rig in both)
            timers = (partial(milliseconds, call) for call in calls)
            compare(f"`{' '.join(['lazaretto jobs', *options])}`", "ms", *timers, rounds=5)
        keys = both[1].redis.client.scan_iter("*:rows:*")
        used = sum(both[1].redis.client.memory_usage(key, samples=0) for key in keys)
        print(f"Redis holds {used / large:.0f} bytes a job in its row.")


if __name__ == "__main__":
    main(*sys.argv[1:])
