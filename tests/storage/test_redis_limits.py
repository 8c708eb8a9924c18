"""What hosted and other Redis servers allow of a client. The server's own MONITOR is the judge."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from faults import fault, poison
from servers import wait_for

from lazaretto.model import events as ev
from lazaretto.model.summary import QuarantineEntry, summarize
from lazaretto.storage.cache import connecting
from lazaretto.storage.cache.job_sets import JobSet


@contextmanager
def monitored(server):
    """Gives a list that has each command once the block ends, as its sender and its words."""
    commands = []

    def listen():
        for each in monitor.listen():
            if each["command"] == "ECHO end":
                return
            # The name of an entry is JSON, with a space after each comma.
            commands.append((each["client_type"], each["command"].replace(", ", ",").split(" ")))

    with server.client.monitor() as monitor:
        (listener := threading.Thread(target=listen)).start()
        try:
            yield commands
        finally:
            server.client.echo("end")
            listener.join()


@pytest.fixture
def patient(monkeypatch):
    """On a busy machine, starting 150 threads can take longer than a client waits."""
    monkeypatch.setitem(connecting._TIMEOUTS, "socket_timeout", 60)
    monkeypatch.setitem(connecting._TIMEOUTS, "socket_connect_timeout", 60)


def test_more_than_a_hundred_threads_can_wait_for_redis_at_once(patient, cluster):
    cache = cluster.dispatcher.cache
    cache.ping()
    with ThreadPoolExecutor(150) as threads, cache.redis() as client:
        popped = [threads.submit(client.blpop, "gate", 2) for _ in range(150)]
        assert [each.result() for each in popped] == [None] * 150


@pytest.mark.long
def test_many_callers_outlast_a_short_pause(patient, cluster):
    cluster.start(1)
    with ThreadPoolExecutor(150) as threads:
        cluster.redis.signal(signal.SIGSTOP)
        sent = [threads.submit(cluster.start, 1) for _ in range(150)]
        threading.Timer(1, cluster.redis.signal, [signal.SIGCONT]).start()
        assert len({each.result().id for each in sent}) == 150
    assert cluster.redis.client.llen("celery") == 151


def test_no_command_has_more_arguments_than_elasticache_serverless_takes(cluster):
    dispatcher = cluster.dispatcher
    index = dispatcher.index
    job = summarize(dispatcher.catalog.create(ev.Created(id="job", task="t"), "test").state)
    facts = {"job_id": "job", "task": "t", "part": "unit", "stage": "s", "cause": "exception"}
    facts |= {"attempts": 1, "fingerprint": "f", "detail": "", "at": datetime.now(UTC)}
    entries = [QuarantineEntry(**facts, unit=n, key=str(n)) for n in range(5000)]
    ids = [f"child-{n}" for n in range(5000)]
    with monitored(cluster.redis) as commands:
        index.put(job.model_copy(update={"entries": entries}))
        assert {each.unit for each in index.entries(None, 0, None)} == {*range(5000)}
        index.told(index.news(5000))
        index.put(job.model_copy(update={"entries": entries[4500:]}))
        assert len(index.entries(None, 0, None)) == 500
        index.put(job.model_copy(update={"entries": entries}))
        index.forget("job")
        assert (index.groups(), index.news(1)) == ([], [])
        assert ([*index.summaries(ids)], index.running(ids)) == ([], [])
        assert index.ids(ids) == set()
        assert dispatcher.stop_requests.take(ids) == []
        JobSet(dispatcher.cache, "children", "job").fill("label", ids)
    assert 1000 < max(len(words) for _, words in commands) < 3999


def test_scripts_use_only_the_keys_that_they_are_given(cluster):
    with monitored(cluster.redis) as commands:
        cluster.start_worker(slots=2)
        limited = cluster.start(2, limit={"name": "api", "concurrent": 1})
        family = cluster.shop.delegating.delay("shop.squares", [1] * 20)
        taking_turns = [cluster.shop.nightly.delay(1) for _ in range(4)]
        cluster.parked(parked := cluster.start(1, {1: fault(poison)}))
        cluster.lz.quarantine.skip(parked.id)
        for job in (limited, *taking_turns, parked):
            job.get(90)
        wait_for(lambda: [each.job_id for each in cluster.lz.reviews.list()] == [family.id])
        wait_for(lambda: cluster.json("gc", "--older-than", "0s")["deleted"])
    given, used = set(), set()
    for sender, words in commands:
        keys = {word for word in words if word.startswith("lazaretto:")}
        if sender == "lua":
            assert keys <= given, words
            used |= keys
        else:
            given = keys
    assert any(":due-backlogs:" in key for key in used)
