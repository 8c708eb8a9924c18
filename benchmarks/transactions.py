"""What `transaction=` costs on one PostgreSQL, beside DBOS and plain loops.

The first argument is the peers' Python. Any others name the parts to run.
"""

import sys
from contextlib import contextmanager
from functools import partial

from bank import Bank
from measuring import scaled, sized
from rig import interleaved, peer, report, run_parts
from servers import Postgres

ROWS = sized(200_000, 100_000, 2000)


@contextmanager
def accounts():
    server = Postgres(syncs=True)
    try:
        bank = Bank(server.url)
        bank.open_accounts(ROWS)
        yield bank
    finally:
        server.stop()


def timed(rig, bank, task, how, count, **options):
    """Return the milliseconds for each row. Each measurement finds a table with no dead rows."""
    with bank.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql("VACUUM ANALYZE accounts")
    return rig.send(task, bank.url, how, count, **options).get(3600)


def one_by_one(make):
    near = make("minio").with_workers(jobs="transaction_jobs")
    far = make("proxy", delay=0.03).with_workers(jobs="transaction_jobs")
    count = scaled(6000)
    with accounts() as bank:
        ours, plain = (
            partial(timed, near, bank, "backfill"),
            partial(timed, near, bank, "plain_loop"),
        )
        ms = interleaved(
            7,
            dbos=partial(peer, "dbos_transaction", bank.url, scaled(1000)),
            each=partial(ours, "credit", count),
            far=partial(timed, far, bank, "backfill", "credit", count),
            plain=partial(plain, "credit", count),
            auto=partial(ours, "credit", count, checkpoint="auto"),
            django_plain=partial(plain, "credit_in_django", count // 2),
            django=partial(ours, "credit_in_django", count // 2),
            django_auto=partial(ours, "credit_in_django", count // 2, checkpoint="auto"),
        )
    report("DBOS / one UPDATE a unit", ms["dbos"], ms["each"], "at least 4")
    report("with 30 ms added to the store / without", ms["far"], ms["each"], "at most 1.2")
    report("one UPDATE a unit / a plain loop", ms["each"], ms["plain"], "")
    report("auto / a plain loop", ms["auto"], ms["plain"], "below 1")
    report("Django / its plain loop", ms["django"], ms["django_plain"], "")
    report("Django, auto / its plain loop", ms["django_auto"], ms["django_plain"], "below 1")


def in_batches(make):
    rig = make("minio").with_workers(jobs="transaction_jobs")
    with accounts() as bank:
        for how, title in (("credit_all", "ids from a range"), ("credit_rows", "sources.sql")):
            ms = interleaved(
                7,
                ours=partial(timed, rig, bank, "backfill", how, ROWS, batch_size=1000),
                plain=partial(timed, rig, bank, "plain_loop", how, ROWS),
            )
            report(f"batches, {title} / a plain loop", ms["ours"], ms["plain"], "at most 1.3")
        [(size,)] = bank.sql("SELECT pg_total_relation_size('lazaretto_commits')")
        print(f"| our table afterwards | {bank.our_rows()} rows | {size / 2**20:.1f} MiB |")


if __name__ == "__main__":
    run_parts(one_by_one, in_batches, names=sys.argv[2:])
