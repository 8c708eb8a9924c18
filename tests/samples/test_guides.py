"""The example that opens the README and each guide, saved and run as the page says."""

import csv
import json
import shutil
import sqlite3
import zlib
from collections import Counter
from contextlib import closing
from textwrap import indent

import fake_llm
import manual
import pytest
from cluster import NO_PLUGINS, ROOT
from servers import wait_for

BILLING = """
from types import SimpleNamespace

def load_customers(month):
    return [SimpleNamespace(id=n) for n in range(1, 6)]

def mail_invoice(customer, month):
    print("mail", customer.id, month, file=open("effects", "a"), flush=True)

def post_summary(month, count):
    print("summary", count, month, file=open("effects", "a"), flush=True)
"""


def opened(here, page):
    """Save the page's files. Returns a function that gives its commands, for the only job."""
    page = page if page == "README.md" else f"docs/guides/{page}"
    manual.save_files(page, here.path)

    def command(start):
        line = manual.command(page, start)
        return line.replace("7f3a", here.json("jobs")[0]["id"]) if "7f3a" in line else line

    return command


@pytest.mark.long
def test_the_readmes_job_is_parked_at_its_poison_input(here):
    command = opened(here, "README.md")
    [shown] = [text for kind, _, text in manual.blocks("README.md") if kind == "text"]
    assert shown in here.shell(command("lazaretto run"), expect=3)
    [job] = here.json("jobs")
    code = here.path / "tasks.py"
    code.write_text(code.read_text().replace(r"([a-z]+\.?)+@", "[a-z.]+@"))
    assert "No worker is running" in here.cli("quarantine", "retry", job["id"]).stderr
    here.shell(command("lazaretto run"))
    assert here.json("show", job["id"])["result"] == 2


@pytest.mark.long
def test_a_converted_task_and_its_tests(here):
    (here.path / "billing.py").write_text(BILLING)
    here.shell(opened(here, "converting.md")("lazaretto run"))
    effects = (here.path / "effects").read_text().splitlines()
    assert effects == [*(f"mail {n} 2024-05" for n in range(1, 6)), "summary 5 2024-05"]

    command = opened(here, "testing.md")
    assert "2 passed" in here.shell("python -m pytest -q -p lazaretto", **NO_PLUGINS)
    here.shell(command("lazaretto drill"))


@pytest.mark.long
def test_an_llm_batch(here):
    texts = ["busy", "flaky", "rambling", "refused", *["bug"] * 96]
    rows = "".join(f"t{n},{text}\n" for n, text in enumerate(texts))
    (here.path / "tickets.csv").write_text(f"id,text\n{rows}")
    calls = Counter()

    def reply_to(messages):
        text = messages[0]["content"].split()[-1]
        calls[text] += 1
        first = {"busy": 429, "flaky": 500, "rambling": {"content": "Well..."}, "refused": 400}
        return (calls[text] == 1 and first.get(text)) or {"content": '{"topic": "bug"}'}

    command = opened(here, "llm-batch.md")
    with fake_llm.serving(reply_to) as variables:
        here.shell(command("lazaretto run"), **variables)
    assert calls == {"busy": 2, "flaky": 2, "rambling": 2, "refused": 1, "bug": 96}

    for start in ("lazaretto outputs", "lazaretto failures", "lazaretto costs"):
        here.shell(command(start))
    labels, failed = (
        [*csv.DictReader((here.path / name).read_text("utf-8-sig").splitlines())]
        for name in ("labels.csv", "failed.csv")
    )
    assert Counter(row["topic"] for row in labels) == {"bug": 99}
    assert [row["key"] for row in failed] == ["t3"]
    assert here.json("show", here.json("jobs")[0]["id"])["usd"] == pytest.approx(100 * 0.001)


@pytest.mark.long
def test_an_agent(here):
    def reply_to(messages):
        if messages[-1]["role"] == "tool":
            return {"role": "assistant", "content": messages[-1]["content"]}
        call = {"id": "call-1", "function": {"name": "order_status", "arguments": '{"id": "1042"}'}}
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    command = opened(here, "agents.md")
    with fake_llm.serving(reply_to) as variables:
        running = here.start_shell(command("lazaretto run"), **variables)
        wait_for((here.path / ".lazaretto/store").exists)
        wait_for(lambda: "approve" in here.shell(command("lazaretto -A tasks review list")), 120)
        assert not (here.path / "outbox.txt").exists()
        here.shell(command("lazaretto -A tasks review answer"), **variables)
        assert running.wait(60) == 0
    assert (here.path / "outbox.txt").read_text() == "Order 1042 was shipped on Monday.\n"


@pytest.mark.long
def test_a_long_unit(here):
    (here.path / "videos").mkdir()
    (here.path / "videos/a").write_bytes(data := b"frame" * 14 * 2**20)
    here.shell(opened(here, "long-units.md")("lazaretto run"))
    assert here.json("jobs")[0]["result"] == {"a": zlib.crc32(data)}


@pytest.mark.long
def test_the_rows_of_one_file(here):
    shutil.copy(ROOT / "examples/orders.csv", here.path)
    command = opened(here, "files.md")
    here.shell(command("lazaretto run orders.py"), expect=3)
    here.shell(command("lazaretto -A orders quarantine patch"))
    here.shell(command("lazaretto run orders.py"))
    assert here.json("jobs")[0]["result"] == 4


@pytest.mark.parametrize(
    ("page", "example"),
    [("files", "thumbnails"), ("files", "csv_import")],
)
def test_other_guides_have_the_code_of_a_tested_example(page, example):
    code = (ROOT / f"examples/{example}.py").read_text().partition('"""\n\n')[2]
    assert code in [text for _, _, text in manual.blocks(f"docs/guides/{page}.md")]


DJANGO_PROJECT = {
    "project.py": """
import os, celery, lazaretto
os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
app = celery.Celery("project")
app.autodiscover_tasks()
lz = lazaretto.Lazaretto(app)
""",
    "settings.py": """
INSTALLED_APPS = ["shop"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}}
""",
    "shop/models.py": """
from django.db import models
class Account(models.Model):
    balance = models.IntegerField()
""",
}


@pytest.mark.long
def test_the_backfill_in_django(here):
    page = "docs/guides/backfill.md"
    (here.path / "shop").mkdir()
    for name, text in DJANGO_PROJECT.items():
        (here.path / name).write_text(text)
    manual.save_files(page, here.path)
    with closing(sqlite3.connect(here.path / "db", isolation_level=None, timeout=60)) as db:
        db.execute("CREATE TABLE shop_account (id INTEGER PRIMARY KEY, balance INT)")
        db.executemany("INSERT INTO shop_account VALUES (?, 0)", ([n] for n in range(130)))
        here.start("-A", "project", "dev", "--port", 0, "--json").stdout.readline()
        here.shell(manual.command(page, "lazaretto -A project enqueue"))
        job_id = here.json("jobs")[0]["id"]
        watch, resume = (
            manual.command(page, f"lazaretto -A project {verb}").replace("ID", job_id)
            for verb in ("watch", "resume")
        )
        assert "Forecast for all 130 units" in here.shell(watch, expect=3)
        assert db.execute("SELECT sum(balance) FROM shop_account").fetchall() == [(1000,)]
        here.shell(f"{resume} && {watch}")
        assert db.execute("SELECT DISTINCT balance FROM shop_account").fetchall() == [(10,)]
    _, shown = (text for kind, _, text in manual.blocks(page) if kind == "python")
    assert indent(shown, "    ") in (ROOT / "examples/backfill.py").read_text()


@pytest.mark.long
def test_plain_tasks_are_held_kept_and_patched(here):
    page = "docs/guides/plain-tasks.md"
    manual.save_files(page, here.path)
    dev = here.start("-A", "tasks", "dev", "--port", 0, "--json")
    servers = dict.fromkeys(
        ["CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"], json.loads(dev.stdout.readline())["redis"]
    )
    ids = [
        here.shell(manual.command(page, f"celery call tasks.{name}"), **servers).strip()
        for name in ("thumb", "unit")
    ]
    wait_for(lambda: len(here.json("quarantine", "list")) == 2)
    shown = here.shell(
        manual.command(page, "lazaretto quarantine show").replace("7f3a", ids[0][:8])
    )
    assert "The task failed 3 times (signal)" in shown
    assert "ctypes.string_at(0)" in shown
    for task_id, field, result in zip(
        ids, ("args", "kwargs"), ("cat.png at 64", "5.0"), strict=True
    ):
        patch = manual.command(page, f"lazaretto quarantine patch 7f3a --set {field}")
        here.shell(patch.replace("7f3a", task_id))
        assert here.shell(f"celery result {task_id}", **servers).strip() == result
