"""What a unit costs, beside a bare write and the peers.

The first argument is the peers' Python. Any others name the parts to run.
"""

import sys
import time
import uuid
from functools import partial

from botocore import handlers
from measuring import milliseconds, scaled
from rig import interleaved, peer, report, run_parts, spread
from servers import BUCKET, Postgres

from lazaretto.storage.backends.directory import DirectoryStore
from lazaretto.storage.backends.postgres import PostgresStore

WRITES = scaled(1000)


def bare_put(client, count=WRITES):
    home = uuid.uuid4().hex

    def put():
        for n in range(count):
            client.put_object(Bucket=BUCKET, Key=f"{home}/{n}", Body=b"x" * 500, IfNoneMatch="*")

    return milliseconds(put) / count


def bare_write(store, count=WRITES):
    home = uuid.uuid4().hex

    def write():
        for n in range(count):
            store.create(f"{home}/{n}", b"x" * 500)

    return milliseconds(write) / count


def plain_tasks(rig, count=WRITES):
    return milliseconds(lambda: [rig.send("one_unit", n) for n in range(count)][-1].get(60)) / count


def per_unit(rig, units, unit="nothing", **options):
    return rig.timed(unit, scaled(units), **options)["seconds"] * 1000 / scaled(units)


def no_op_units(make):
    local, s3 = make("directory").with_workers(), make("minio").with_workers()
    # As our own client does: without this the bare PUT would be an easier one to beat.
    s3.minio.client.meta.events.unregister("before-call.s3", handlers.add_expect_header)
    ms = interleaved(
        7,
        put=partial(bare_put, s3.minio.client),
        each_minio=partial(per_unit, s3, 1000),
        dbos=lambda: peer("dbos", f"sqlite:///{local.folder}/{uuid.uuid4()}"),
        file=partial(bare_write, DirectoryStore(local.folder / "bare")),
        each_directory=partial(per_unit, local, 2000),
        auto_directory=partial(per_unit, local, 300_000, checkpoint="auto"),
        auto_minio=partial(per_unit, s3, 300_000, checkpoint="auto"),
        auto_with_dicts=partial(per_unit, s3, 100_000, "row", checkpoint="auto"),
        langgraph=lambda: peer("langgraph", local.folder / uuid.uuid4().hex),
        celery=partial(plain_tasks, local),
    )
    for name, samples in ms.items():
        print(f"| {name}, ms a unit | {spread(samples)} |")
    report("each on MinIO / bare PUT", ms["each_minio"], ms["put"], "at most 1.1")
    report("each on a directory / a bare file", ms["each_directory"], ms["file"], "at most 1.4")
    report("DBOS / each on a directory", ms["dbos"], ms["each_directory"], "")
    report("DBOS / auto on MinIO", ms["dbos"], ms["auto_minio"], "at least 300")
    report("DBOS / auto on MinIO, with dicts", ms["dbos"], ms["auto_with_dicts"], "")


def on_postgres(make):
    server = Postgres(syncs=True)
    try:
        url = server.url.replace("+psycopg", "")
        rig = make("directory")
        rig.given["store"] = url
        rig.with_workers()
        ms = interleaved(
            7,
            dbos=partial(peer, "dbos", url),
            each=partial(per_unit, rig, 2000),
            row=partial(bare_write, PostgresStore(url)),
        )
    finally:
        server.stop()
    report("DBOS / each, on one PostgreSQL", ms["dbos"], ms["each"], "at least 2.5")
    report("DBOS / a bare row", ms["dbos"], ms["row"], "")


def requests_a_unit(make):
    rig = make("proxy").with_workers()
    job = rig.send("timed", "nothing", units := scaled(2000))
    job.get(600)
    ours = [(method, path) for method, path in rig.proxy.requests if job.id in path]
    records = sum(method == "PUT" and "/records/" in path for method, path in ours)
    upkeep = sum("/snapshots/" in path or "segments" in path for _, path in ours)
    upkeep += sum(method == "POST" for method, _ in rig.proxy.requests)
    print(
        f"| {units:,} units | {records} records | {upkeep} for upkeep | {len(ours)} with its id |"
    )


def slow_store(make):
    rig = make("proxy", delay=0.03).with_workers()
    waits = range(scaled(400))
    ms = interleaved(
        3,
        plain=lambda: milliseconds(lambda: [time.sleep(0.05) for _ in waits]) / len(waits),
        auto=partial(per_unit, rig, 400, "wait", seconds=0.05, checkpoint="auto"),
        one=partial(per_unit, rig, 30, "wait", seconds=0.2),
        many=partial(per_unit, rig, 960, "wait", seconds=0.2, concurrency=32),
    )
    report("50 ms units, auto / plain loop", ms["auto"], ms["plain"], "at most 1.02")
    report("200 ms waits, one / 32 at once", ms["one"], ms["many"], "at least 24")


if __name__ == "__main__":
    run_parts(no_op_units, on_postgres, requests_a_unit, slow_store, names=sys.argv[2:])
