"""The list of jobs and its search, against a plain reading of what was sent."""

import random

from cluster import HOSTILE
from console_jobs import LONG_NAME
from servers import wait_for

from lazaretto.model import events as ev
from lazaretto.model.search import Search
from lazaretto.operations.client import Client
from lazaretto.operations.retention import Collector
from lazaretto.storage.cache import job_list

NAMES = ["Acme Corp", "Müller & Söhne", "東京商事", 'say "hi"', "C:\\data\\in", "a*b?[c]", HOSTILE]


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
    without_redis = cluster.lz._client.without_redis().finder
    for text in [*NAMES, "MÜLLER", "京", "no. 1", "no. 17", "me co", "zebra"]:
        meant = [i for i, (customer, _) in sent.items() if text.lower() in customer.lower()]
        assert listed(cluster, "--search", text) == meant, text
    assert [job.id for job in without_redis.find(Search("no. 1")).jobs][::-1] == listed(
        cluster, "--search=no. 1"
    )
    long = [job_id for job_id, (_, task) in sent.items() if task == "long_name"]
    assert listed(cluster, "--task=RECONCIL") == listed(cluster, "--search=reconcil") == long
    assert listed(cluster, "--task=no. 1") == []
    for part in (long[0], long[0][:8], long[0][-12:].upper()):
        assert listed(cluster, "--search", part) == long[:1]
    assert listed(cluster, "--limit=3", "--task", LONG_NAME) == long[-3:]

    finder = cluster.lz._client.finder
    for search, meant in {Search(): [*sent], Search(task="reconcil"): long}.items():
        pages = [finder.find(search, offset, 7) for offset in range(0, len(meant), 7)]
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
    kept = str([redis.hgetall(key) for key in redis.keys("*list:calls")])
    assert "Acme" in kept
    for secret in ("hunter22", "078-05", "swordfish", "Initech"):
        assert secret not in kept + cluster.cli("jobs").output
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
        return {job.id: job.state for job in alone.finder.find(Search(), 0, 50, hurry=True).jobs}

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


def test_a_full_list_drops_the_oldest_ended_jobs_and_says_so(cluster, monkeypatch):
    monkeypatch.setattr(job_list, "MOST_JOBS", 4)
    monkeypatch.setattr(job_list, "_DROPPED_AT_ONCE", 1)
    sent = [send(cluster, f"customer {number}") for number in range(4)]
    for job_id in sent[1:3]:
        cluster.lz.jobs.cancel(job_id)
    sent += [send(cluster, f"customer {number}") for number in (4, 5)]
    assert listed(cluster, "--limit=9") == [sent[0], *sent[3:]]
    assert "older ones are left out" in cluster.cli("jobs", "--limit=9").stderr
    # The last has the number, and so the bits, of one that was dropped.
    assert listed(cluster, "--limit=9", "--search=customer 5") == sent[5:]
    assert listed(cluster, "--limit=9", "--state=cancelled") == []
    assert listed(cluster) == sent
