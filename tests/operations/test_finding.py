"""The list of jobs and its search, against a plain reading of what was sent."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from cluster import HOSTILE
from console_jobs import LONG_NAME
from servers import wait_for

from lazaretto.dispatch import rows as listing
from lazaretto.model import events as ev
from lazaretto.model.search import Details, Search, has_words, searched_text
from lazaretto.model.summary import QuarantineEntry, summarize
from lazaretto.operations.client import Client
from lazaretto.operations.jobs import find_jobs
from lazaretto.operations.upkeep.retention import Collector
from lazaretto.storage.cache import index

NAMES = ["Acme Corp", "Müller & Söhne", "東京商事", 'say "hi"', "C:\\data\\in", "a*b?[c]", HOSTILE]
ENDED = ev.Ended(outcome="succeeded", result=ev.Stored(value=1)), ev.Delivered()


def send(cluster, *args, task="invoices", **options):
    return getattr(cluster.shop, task).apply_async(args, countdown=600, **options).id


def listed(cluster, *options):
    return [job["id"] for job in cluster.json("jobs", *options)]


def test_a_search_finds_just_the_jobs_that_have_the_text(cluster):
    rng = random.Random(1)
    sent = {}
    for number in range(40):
        customer = f"{rng.choice(NAMES)} no. {number}"
        task = rng.choice(["invoices", "long_name"])
        sent[send(cluster, customer, task=task)] = customer, task
    without_redis = cluster.lz._client.without_redis()
    for text in [*NAMES, "MÜLLER", "京", "no. 1", "17 no.", "corp acme", '"hi"', "zebra"]:
        words = text.lower().split()
        meant = [i for i, (name, _) in sent.items() if all(w in name.lower() for w in words)]
        assert listed(cluster, "--search", text) == meant, text
    assert listed(cluster, "--search=sohne muller") == listed(cluster, "--search=MÜLLER") != []
    assert [job.id for job in find_jobs(without_redis, Search("no. 1")).jobs][::-1] == listed(
        cluster, "--search=no. 1"
    )
    long = [job_id for job_id, (_, task) in sent.items() if task == "long_name"]
    assert listed(cluster, "--task=RECONCIL") == listed(cluster, "--search=reconcil") == long
    assert listed(cluster, "--task=no. 1") == []
    for part in (long[0], long[0][:8], long[0][-12:].upper()):
        assert listed(cluster, "--search", part) == long[:1]
    assert listed(cluster, "--limit=3", "--task", LONG_NAME) == long[-3:]

    for search, meant in {Search(): [*sent], Search(task="reconcil"): long}.items():
        pages = [
            find_jobs(cluster.lz._client, search, offset, 7) for offset in range(0, len(meant), 7)
        ]
        assert [job.id for page in pages for job in page.jobs] == meant[::-1]
        assert [page.has_more for page in pages] == [*[True] * (len(pages) - 1), False]


def test_secrets_are_neither_listed_nor_found_nor_kept_in_redis(cluster):
    details = {"ssn": "078-05-1120", "url": "postgres://ann:swordfish@db/shop"}
    job_id = send(cluster, "Acme", "hunter22", task="long_name", kwargs=details)
    hidden = send(cluster, "Initech", argsrepr="(<hidden>,)")
    row, other = cluster.json("jobs")
    assert (row["args"], row["kwargs"]["ssn"]) == (["Acme", "***"], "***")
    assert cluster.json("show", job_id)["args"] == row["args"]
    assert (other["id"], other["args"]) == (hidden, "(<hidden>,)")
    redis = cluster.redis.client
    kept = str([redis.hgetall(key) for key in redis.scan_iter("*:rows:*", _type="hash")])
    assert "Acme" in kept
    for secret in ("hunter22", "078-05", "swordfish", "Initech"):
        assert secret.lower() not in kept.lower() + cluster.cli("jobs").output.lower()
        assert listed(cluster, "--search", secret) == []


def test_the_list_reads_no_log_and_mends_itself_after_redis_is_emptied(cluster, proxy):
    cluster.start_worker()
    done = [cluster.shop.invoices.delay(name) for name in ("one", "three")]
    waiting = send(cluster, "two")
    for job in done:
        job.get(60)
        cluster.delivered(job)
    wait_for(lambda: len(listed(cluster, "--state=succeeded")) == 2)
    cluster.workers[0].kill()
    truth = [(job.id, job.state, job.result) for job in cluster.lz.jobs.list()]
    for _ in range(2):
        cluster.json("jobs")
        proxy.requests.clear()
        assert [(j["id"], j["state"], j["result"]) for j in cluster.json("jobs")] == truth
        assert listed(cluster, "--search=thr") == [done[1].id]
        assert listed(cluster, "--state=waiting") == [waiting]
        assert not [path for _, path in proxy.requests if "logs" in path]
        cluster.redis.client.flushall()


def test_without_redis_a_page_reads_a_finished_job_once(cluster, proxy):
    cluster.start_worker()
    cluster.delivered(done := cluster.shop.invoices.delay("one"))
    held = cluster.shop.member.delay(1)
    cluster.wait_for_state(held, "running")
    alone = Client.on_store(cluster.dispatcher.catalog.store)

    def page():
        return {job.id: job.state for job in find_jobs(alone, Search(), 0, 50, hurry=True).jobs}

    assert page() == {done.id: "succeeded", held.id: "running"}
    cluster.set("go")
    cluster.delivered(held)
    cluster.workers[0].kill()
    proxy.requests.clear()
    assert page() == {done.id: "succeeded", held.id: "succeeded"}
    read = " ".join(path for _, path in proxy.requests)
    assert held.id in read and done.id not in read


def test_a_job_sent_by_name_is_listed_while_it_waits_for_a_busy_worker(shared):
    busy = shared.shop.member.delay(1)
    shared.wait_for_state(busy, "running")
    assert listed(shared) == [busy.id]
    by_name = shared.shop.app.send_task("console_jobs.invoices", ("Acme",))
    wait_for(lambda: listed(shared, "--state=queued", "--search=acme") == [by_name.id])


def test_what_is_done_without_redis_reaches_the_list(cluster):
    first, second = (send(cluster, name) for name in ("one", "two"))
    assert listed(cluster) == [first, second]
    alone = Client.on_store(cluster.dispatcher.catalog.store)
    alone.submit(ev.Created(id="Late Job", task="other"))
    alone.jobs.pause(second)
    assert listed(cluster) == [first, second, "Late Job"]
    assert listed(cluster, "--state=paused") == [second]

    alone.jobs.cancel(first)
    log = alone.catalog.view(first)
    log.append(ev.Delivered())
    for item in alone.catalog.inbox.all():
        alone.catalog.inbox.remove(item)
    assert Collector(alone.catalog, alone.channel, 0, "test").collect([first]).deleted == [first]
    assert listed(cluster) == [second, "Late Job"]


def stored(cluster, job_id, *events, **fields):
    """Write a job's log as a worker would, without telling Redis."""
    created = ev.Created(id=job_id, task="t", call=ev.Call(args=[job_id]), **fields)
    log = cluster.dispatcher.catalog.create(created, "test")
    for event in events:
        log.append(event)
    cluster.dispatcher.catalog.update_markers(log.state)
    return log


def test_a_full_list_drops_the_jobs_that_finished_first_and_says_so(cluster, monkeypatch):
    for module in (index, listing):
        monkeypatch.setattr(module, "MOST_JOBS", 4)
    sync = cluster.dispatcher.sync
    sync(stored(cluster, "parent"))
    sync(stored(cluster, "child", *ENDED, parent=ev.Parent(id="parent", stage="s")))
    for name in ("a", "b", "c", "d"):
        sync(stored(cluster, name, *ENDED))
    assert listed(cluster, "--limit=9") == ["parent", "child", "c", "d"]
    assert "older ones are left out" in cluster.cli("jobs", "--limit=9").stderr
    assert listed(cluster, "--limit=9", "--state=succeeded", "--search=b") == []
    assert listed(cluster) == ["parent", "child", "a", "b", "c", "d"]


def test_a_reader_leaves_workers_all_that_they_have_to_do_and_no_row_goes_back(cluster):
    dispatcher = cluster.dispatcher
    dispatcher.sync(log := stored(cluster, "job"))
    first = summarize(log.state)
    for event in ENDED:
        log.append(event)
    dispatcher.catalog.update_markers(log.state)
    assert listed(cluster, "--state=succeeded") == ["job"]
    # Only a rebuild would now give it its result back, and that goes by what Redis takes for open.
    assert dispatcher.index.open_ids() == {"job"}
    assert dispatcher.index.put(first).phase == "finished"
    assert dispatcher.index.put(summarize(log.state)) == first
    assert (dispatcher.index.open_ids(), listed(cluster, "--state=queued")) == (set(), [])


def test_redis_pages_and_groups_entries_as_a_sorted_list_does(cluster):
    rng = random.Random(2)
    rows = cluster.dispatcher.index
    jobs = {name: summarize(stored(cluster, name).state) for name in ("a", "a b", "ü\n{")}
    held = {name: [] for name in jobs}
    facts = {"task": "t", "part": "unit", "stage": "s", "cause": "exception", "attempts": 1}
    times = [datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=n / 4) for n in range(200)]
    rng.shuffle(times)
    for number, at in enumerate(times):
        name = rng.choice([*jobs])
        about = {"unit": number, "key": HOSTILE, "detail": "x:\n", "at": at, "job_id": name}
        entry = QuarantineEntry(**facts, **about, fingerprint=rng.choice(["f", "f0", "e"]))
        held[name] = [*(each for each in held[name] if rng.random() < 0.95), entry]
        rows.put(jobs[name].model_copy(update={"entries": held[name]}))
        every = sorted((each for some in held.values() for each in some), key=lambda e: e.at)
        chosen = rng.choice([None, ["f"], ["e", "f0"], []])
        meant = [each for each in every if chosen is None or each.fingerprint in chosen]
        offset, limit = rng.randrange(4), rng.choice([None, 0, 1, 5])
        assert rows.entries(chosen, offset, limit) == meant[offset:][:limit]
        groups = [[each for each in every if each.fingerprint == f] for f in ("e", "f", "f0")]
        found = sorted(rows.groups(), key=lambda group: group[0].fingerprint)
        assert found == [(group[0], len(group), group[-1].at) for group in groups if group]
        assert rows.get(name).entries == held[name]


@pytest.mark.parametrize(
    ("text", "search", "is_found"),
    [
        ("Café Zoë", "zoe CAFE", True),
        ("cafe", "CAFE\u0301", True),
        ("Tromsø, Łódź", "lodz tromso", True),
        ("STRASSE", "straße", True),
        ("İstanbul", "istanbul", True),
        ("Ελλάδα", "ΕΛΛΑΔΑ", True),
        ("Café Zoë", "cafe bar", False),
        ("がき", "かき", False),
        ("한국", "하", False),
    ],
)
def test_words_match_whatever_their_case_and_accents(text, search, is_found):
    assert has_words(text, search) is is_found
    assert Search(search).matches(searched_text("1", "t", Details(args=[text]))) is is_found
