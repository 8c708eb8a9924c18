"""Enrich rows through an HTTP API that has a rate limit, random errors and rows that it rejects.

    python examples/enrich_server.py 8700 &
    lazaretto run examples/enrich.py:enrich http://127.0.0.1:8700 3000

The job has no retry loop. A 500 costs its row an attempt and a wait, while the others go on. A 429
pauses everyone who uses the limit. A row that always fails is skipped, and listed in quarantine.
"""

import json
from functools import partial
from typing import Any
from urllib.error import HTTPError
from urllib.request import urlopen

from celery import Celery

from lazaretto import Job, Lazaretto, Limit, Poison, RetryLater

app = Celery("enrich")
lz = Lazaretto(app)

PROVIDER = Limit("provider", rate="200/s", concurrent=16)


def look_up(url: str, row: dict[str, int]) -> dict[str, Any]:
    try:
        with urlopen(f"{url}/companies/{row['id']}", timeout=30) as reply:
            return {**row, **json.load(reply)}
    except HTTPError as error:
        if error.code == 429:
            raise RetryLater("too many requests", after=int(error.headers["Retry-After"])) from None
        if error.code == 422:
            raise Poison(f"the provider rejects company {row['id']}") from None
        raise


@lz.job(limit=PROVIDER, max_attempts=4, on_poison="skip", max_poisoned="1%")
def enrich(job: Job, url: str, count: int) -> dict[str, Any]:
    rows = [{"id": number} for number in range(1, count + 1)]
    found = job.map("look up", partial(look_up, url), rows, concurrency=16, checkpoint="auto")
    return {"enriched": len(found), "skipped": found.skipped}
