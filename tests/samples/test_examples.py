"""The examples, run as their readers would."""

import re
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter

import pytest
import sqlalchemy as sa
from cluster import ROOT
from PIL import Image
from servers import listens, wait_for

from lazaretto.local.stack import free_port
from lazaretto.operations.client import Client
from lazaretto.storage.backends.urls import open_store

EXAMPLES = ROOT / "examples"


@pytest.mark.long
def test_thumbnails(here):
    photos = here.path / "photos"
    photos.mkdir()
    for name in ("a.png", "cut.png", "z.jpg"):
        Image.effect_noise((600, 400), 50).save(photos / name)
    (photos / "cut.png").write_bytes((photos / "cut.png").read_bytes()[:5000])
    Image.new("1", (15_000, 15_000)).save(photos / "bomb.png")

    job = here.json("run", f"{EXAMPLES}/thumbnails.py:thumbnails", "photos", "thumbs")
    assert job["result"] == {"made": 2, "skipped": ["bomb.png", "cut.png"]}
    assert Image.open(here.path / "thumbs/z.jpg.jpg").size == (256, 171)
    bomb, cut = here.json("quarantine", "list")
    assert ("decompression bomb" in bomb["detail"], "truncated" in cut["detail"]) == (True, True)


@pytest.mark.long
def test_csv_import(here):
    shutil.copy(EXAMPLES / "orders.csv", here.path)
    command = ("run", f"{EXAMPLES}/csv_import.py:import_orders", "orders.csv", "orders.db")
    job = here.json(*command, expect=3)
    assert "Line 4 of orders.csv has '03/04/2024'" in job["quarantine"][0]["detail"]
    mended = '{"id": 3, "product": "Coffee", "day": "2024-04-03", "total": "3.20"}'
    assert here.json("quarantine", "patch", job["id"], "--input", mended)["checked"]
    assert here.json(*command)["result"] == 4
    days = sqlite3.connect(here.path / "orders.db").execute("SELECT day FROM orders ORDER BY id")
    assert [day for (day,) in days] == ["2024-03-01", "2024-03-14", "2024-04-03", "2024-04-20"]


@pytest.mark.long
def test_backfill_writes_once_through_a_pilot_and_a_kill(here, postgres):
    engine = sa.create_engine(postgres.url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    command = ("run", f"{EXAMPLES}/backfill.py:add_bonus", 10)
    with engine.connect() as db:
        db.execute(sa.text("CREATE TABLE accounts AS SELECT generate_series(1, 20) id, 0 balance"))
        here.cli(*command, "--pilot", 3, expect=3, DATABASE_URL=postgres.url)
        assert db.scalar(sa.text("SELECT sum(balance) FROM accounts")) == 30
        with engine.connect() as holder:
            holder.execute(sa.text("BEGIN; SELECT * FROM accounts WHERE id = 12 FOR UPDATE"))
            here.start(*command, DATABASE_URL=postgres.url)
            wait_for(lambda: db.scalar(sa.text("SELECT sum(balance) FROM accounts")) == 110)
            here.kill_all()
        assert here.json(*command, DATABASE_URL=postgres.url)["result"] == 20
        assert db.scalars(sa.text("SELECT DISTINCT balance FROM accounts")).all() == [10]


def killed_midway(here, trace, *command):
    """Runs an example, kills its whole worker at its third paid call, and starts it again."""

    def calls():
        return (here.path / trace).read_text().splitlines() if (here.path / trace).exists() else []

    here.start("run", *command)
    wait_for(lambda: len(calls()) >= 3, 120)
    here.kill_all()
    client = Client.on_store(open_store(here.store))
    jobs = client.jobs
    [job] = jobs.list()
    assert job.state == "running"
    return here.start("run", *command), job.id, calls, jobs, client.reviews


@pytest.mark.long
def test_title_search_pays_for_nothing_twice(here):
    command = f"{EXAMPLES}/title_search.py:title_report", " 12 elm st, austin, tx"
    process, job_id, calls, jobs, reviews = killed_midway(here, "recorder-bill.txt", *command)
    assert wait_for(reviews.list)[0].payload["to_clear"] == ["mortgage", "lien"]
    refused = here.cli("review", "answer", job_id, "--value", '"yes"', expect=1)
    assert "does not fit" in refused.stderr
    here.cli("review", "answer", job_id, "--value", '{"insurable": true}')
    assert process.wait(60) == 0
    job = jobs.show(job_id)
    assert job.result == "12 Elm St, Austin: insurable. To clear: mortgage, lien."
    assert (len(calls()), job.usd) == (5, 7.5)
    audit = here.json("audit", job_id)
    told = [
        each["kind"] for each in audit["trace"] if each["kind"] in ("access", "decision", "action")
    ]
    assert (audit["intact"], told) == (True, [*["access"] * 5, "decision", "action", "decision"])


@pytest.mark.long
def test_the_langgraph_graph_goes_on_at_its_next_node(here):
    command = f"{EXAMPLES}/langgraph_report.py:report", "tides"
    process, job_id, calls, jobs, reviews = killed_midway(here, "model-calls.txt", *command)
    wait_for(reviews.list)
    reviews.answer(job_id, True)
    assert process.wait(60) == 0
    assert jobs.show(job_id).result.startswith("Tides follow the moon.")
    assert (calls()[:3], calls()[-1], len(calls()) <= 5) == (
        ["plan", "research", "draft"],
        "edit",
        True,
    )


@pytest.mark.long
def test_the_autogen_team_goes_on_with_its_next_speaker(here):
    command = f"{EXAMPLES}/autogen_team.py:slogan", "a bakery"
    process, job_id, calls, jobs, _ = killed_midway(here, "model-calls.txt", *command)
    assert (process.wait(90), jobs.show(job_id).result) == (0, "Still warm.")
    turns = [f"{'writer' if n % 2 else 'critic'}-{n}" for n in range(1, 7)]
    assert ([*dict.fromkeys(calls())], len(calls()) <= 7) == (turns, True)


@pytest.mark.long
def test_enrich_gets_every_row_that_the_provider_has_with_no_retry_loop(here):
    port = free_port()
    with open(here.path / "provider.log", "w") as log:
        command = [sys.executable, EXAMPLES / "enrich_server.py", str(port)]
        server = subprocess.Popen(command, stderr=log)
    try:
        wait_for(lambda: listens(port))
        job = here.json("run", f"{EXAMPLES}/enrich.py:enrich", f"http://127.0.0.1:{port}", 3000)
    finally:
        server.kill()
        server.wait()
    assert job["result"] == {"enriched": 2997, "skipped": ["404", "777", "1999"]}
    replies = re.findall(
        r'/companies/(\d+) HTTP/1.1" (\d+)', (here.path / "provider.log").read_text()
    )
    statuses = Counter(status for _, status in replies)
    assert (statuses["200"], statuses["422"]) == (2997, 2)
    assert statuses["500"] > 30 > statuses["429"] >= 2
