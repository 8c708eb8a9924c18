"""Listing and grouping 10,000 parked jobs against 1,000, on real Redis and a directory store."""

import tempfile
from functools import partial
from pathlib import Path

from celery import Celery
from measuring import compare, milliseconds, sized
from servers import Redis

from lazaretto import Lazaretto
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.quarantine.selection import EntryList, Selection

BUGS = 20
SIZES = sized((1000, 10_000), (500, 5000), (20, 100))


def parked(folder, redis, count):
    app = Celery(broker=redis.url, set_as_current=False)
    lz = Lazaretto(app, store=(folder / str(count)).as_uri())
    dispatcher = lz._wiring.dispatcher
    place = ev.Place(part="unit", stage="s", unit=1, key="1")
    dispatcher.rebuild.begin([])
    for number in range(count):
        log = dispatcher.catalog.create(ev.Created(id=f"job-{number}", task="bench"), "bench")
        evidence = ev.Evidence(detail=f"row {number}", error=f"Bug{number % BUGS}")
        log.append(
            rules.charge(log.state, place, "exception", evidence, ev.Policy(), 0, hopeless=True)
        )
        dispatcher.sync(log)
    assert [group.count for group in lz.quarantine.groups()] == [count // BUGS] * BUGS
    return lz.quarantine


def main():
    with tempfile.TemporaryDirectory() as scratch:
        redis = Redis(Path(scratch))
        try:
            queues = [parked(Path(scratch), redis, count) for count in SIZES]
            print(f"| parked jobs | {SIZES[0]:,} | {SIZES[1]:,} | ratio |")
            for title, work in {
                "the first page of 50": lambda queue: queue.list(limit=50),
                "the tenth page": lambda queue: queue.list(offset=450, limit=50),
                "a page of one group": lambda queue: queue.list(
                    limit=50, fingerprint=queue.list(limit=1)[0].fingerprint
                ),
                "grouping": lambda queue: queue.groups(),
                "grouping, with errors": lambda queue: EntryList(
                    queue._operator.channel, Selection()
                ).page_of_groups(0, None),
                "a search for a job": lambda queue: queue.list(job="job-77", limit=50),
            }.items():
                timers = (partial(milliseconds, partial(work, queue)) for queue in queues)
                compare(title, "ms", *timers, rounds=101)
        finally:
            redis.kill()


if __name__ == "__main__":
    main()
