"""PostgreSQL as people run it: behind a pooler, with a locked table, and with many callers."""

import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import psycopg
import pytest
from servers import PgBouncer, needed_program, wait_for

from lazaretto.errors import Unavailable
from lazaretto.storage.backends.base import Patience, Preceding, create_after
from lazaretto.storage.backends.urls import open_store, probe

pytestmark = pytest.mark.long

# What the server itself has in force as each transaction of ours commits.
WATCH_COMMITS = """
CREATE TABLE {0}_commits (setting text);
CREATE FUNCTION {0}_note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO {0}_commits VALUES (current_setting('synchronous_commit')); RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER note AFTER INSERT OR DELETE ON {0} INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION {0}_note()"""


@pytest.fixture(params=["direct", "pgbouncer"])
def url(request, postgres):
    if request.param == "direct":
        yield postgres.url.replace("+psycopg", "")
        return
    pooler = PgBouncer(postgres, needed_program("pgbouncer"))
    yield pooler.url
    pooler.kill()


@pytest.fixture
def table():
    return f"t{uuid.uuid4().hex}"


@pytest.fixture
def admin(postgres):
    with psycopg.connect(postgres.url.replace("+psycopg", ""), autocommit=True) as connection:
        yield connection


def sessions(admin, table):
    select = "SELECT pid FROM pg_stat_activity WHERE query LIKE %s AND pid <> pg_backend_pid()"
    return [pid for (pid,) in admin.execute(select, [f"%{table}%"])]


@pytest.mark.parametrize(("given", "wanted"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_every_commit_is_durable_and_no_setting_is_left_for_others(
    url, admin, table, given, wanted
):
    admin.execute(f"ALTER ROLE test SET synchronous_commit = {given}")
    try:
        probe(store := open_store(f"{url}?table={table}"))
        admin.execute(WATCH_COMMITS.format(table))
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as other:
            for number in range(10):
                assert store.create(f"a/{number}", b"first")
                assert other.execute("SHOW synchronous_commit").fetchone() == (given,)
                other.execute("DISCARD ALL")
                assert create_after(
                    store, f"b/{number}", b"", Preceding(f"a/{number}", b"f", [], 0)
                )
                store.delete(f"a/{number}")
    finally:
        admin.execute("ALTER ROLE test RESET synchronous_commit")
    assert admin.execute(f"SELECT setting FROM {table}_commits").fetchall() == [(wanted,)] * 30


def test_a_locked_table_is_an_outage_and_leaves_no_session_waiting(url, admin, table):
    probe(store := open_store(f"{url}?table={table}"))
    with admin.transaction():
        admin.execute(f"LOCK TABLE {table}")
        with pytest.raises(Unavailable, match="may be locked"):
            store.create("a/b", b"")
        wait_for(lambda: not admin.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)
    assert store.create("a/b", b"")


def test_a_frozen_session_is_given_up_for_a_new_one(postgres, admin, table):
    probe(store := open_store(f"{postgres.url}?table={table}"))
    [frozen] = map(psutil.Process, sessions(admin, table))
    frozen.send_signal(signal.SIGSTOP)
    try:
        assert store.get("a/b") is None
    finally:
        frozen.send_signal(signal.SIGCONT)


def test_more_threads_than_the_server_has_connections_all_get_through(
    postgres, admin, table, monkeypatch
):
    # On a busy machine, starting the threads can take longer than a caller waits.
    monkeypatch.setattr(Patience, "seconds", 60)
    probe(store := open_store(f"{postgres.url}?table={table}"))
    with ThreadPoolExecutor(150) as threads:
        with admin.transaction():
            admin.execute(f"LOCK TABLE {table}")
            created = threads.map(lambda number: store.create(f"a/{number}", b""), range(150))
            waiting = "SELECT FROM pg_locks WHERE NOT granted"
            wait_for(lambda: admin.execute(waiting).rowcount == 8)
        assert [*created] == [True] * 150


def test_a_write_is_refused_if_anything_that_it_rests_on_is_missing(url, table):
    store = open_store(f"{url}?table={table}")
    store.create("a/1", b"first")
    store.create("values/x", b"")
    for key, head, others in [("a/0", b"", []), ("a/1", b"other", []), ("a/1", b"f", ["values/y"])]:
        assert not create_after(store, "a/2", b"", Preceding(key, head, others, 0))
    assert store.names("a") == ["1"]
    assert create_after(store, "a/2", b"", Preceding("a/1", b"fir", ["values/x"], 0))


def test_a_table_that_was_analysed_while_small_is_not_read_whole_for_each_write(
    postgres, admin, table
):
    open_store(f"{postgres.url}?table={table}").create("a/0", b"")
    admin.execute(f"VACUUM ANALYZE {table}")
    store = open_store(f"{postgres.url}?table={table}")
    for number in range(1, 301):
        assert create_after(store, f"a/{number}", b"", Preceding(f"a/{number - 1}", b"", [], 0))
    for pid in sessions(admin, table):  # which report their counts as they end
        admin.execute("SELECT pg_terminate_backend(%s)", [pid])
    counts = f"SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = '{table}'"
    [read] = wait_for(lambda: admin.execute(f"{counts} AND n_tup_ins = 301").fetchone())
    assert read < 300
