"""Watching a process's writes to the store.

That gives each record a time on a true clock, tells which run a process is in, and lets a log be
copied before retention deletes it.
"""

import json
import os
import re
import threading

from chaos.trace import folder, trace
from lazaretto.storage.backends.postgres import PostgresStore
from lazaretto.storage.backends.s3 import S3Store
from lazaretto.storage.log.reader import LogReader

RECORD = re.compile(r"logs/([^/]+)/records/\d+-(\d+)")
TOMBSTONE = 10**12 - 1
# Not a global, since a reused function that names one is parked whenever that changes.
CLAIM = "CHAOS_CLAIM"


def current_claim():
    """The name of the claim that this process has written last. A pool process has one run."""
    return os.environ.get(CLAIM)


def name_of(record):
    return record["sha256"][:16]


def watch(store_url):
    store_class = S3Store if store_url.startswith("s3") else PostgresStore
    for name in {"create", "create_after"} & vars(store_class).keys():
        setattr(store_class, name, _watched(getattr(store_class, name)))


def _watched(create):
    def watched_create(store, key, data, *condition):
        if not (data and (found := RECORD.fullmatch(key))):
            return create(store, key, data, *condition)
        job_id = found[1]
        if int(found[2]) == TOMBSTONE:
            copy_log(store, job_id)
            trace("deleting", log=job_id)
            return create(store, key, data)
        record = json.loads(data)
        if record["body"]["kind"] == "claimed":
            os.environ[CLAIM] = name_of(record)
        trace("writing", record=name_of(record), claim=current_claim())
        created = create(store, key, data, *condition)
        trace("written", record=name_of(record), log=job_id, seq=int(found[2]), created=created)
        return created

    return watched_create


def copy_log(store, job_id):
    """Keep its records as they are stored, one to a line."""
    reader = LogReader(store, job_id)
    if (last := reader.last_seq()) in (0, TOMBSTONE):
        return
    records = [data or b"null\n" for _, data in reader.fetch_range(1, last)]
    if not reader.is_deleted():
        new = folder() / f"copy-{os.getpid()}-{threading.get_ident()}"
        new.write_bytes(b"".join(records))
        new.rename(folder() / "logs" / job_id)
