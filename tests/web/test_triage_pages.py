"""Going through many parked rows in Flower."""

import html
import json
import os
import re
import subprocess
import sysconfig
from contextlib import suppress

import pytest
import requests
import triage_jobs
from cluster import CELERY, HOSTILE, LAZARETTO
from faults import fault, poison
from playwright.sync_api import expect
from servers import wait_for

PATH = {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}


@pytest.fixture
def base(cluster):
    cluster.module = triage_jobs
    cluster.start_worker(slots=2)
    return cluster.start_flower("--url-prefix=ops", LAZARETTO_FLOWER_ALLOW_CHANGES="true") + "/ops"


def load(cluster, job_id, amounts, on_poison="defer"):
    job = cluster.shop.load.apply_async((amounts, on_poison), task_id=job_id)
    bad = sum(not isinstance(amount, int) for amount in amounts)
    wait_for(lambda: len(cluster.lz.quarantine.list(job=job_id)) == bad)
    cluster.wait_for_state(job, "succeeded" if on_poison == "skip" else "quarantined")
    return job


@pytest.mark.long
def test_in_a_browser_go_through_the_rows_of_a_job(cluster, base, page):
    job = load(cluster, "import", [1, "a", "b", 4, "c", "d", "e"])
    outcome, current = page.locator("[data-last-outcome]"), page.locator("#others li[aria-current]")
    page.goto(f"{base}/quarantine/import?unit=3")
    first = page.url
    expect(current).to_contain_text("unit 3")
    expect(page.locator("#others li")).to_have_count(5)

    page.locator("#value").fill('{"amount": "still bad", "ssn": "219-09-9999"}')
    page.get_by_role("button", name="Change these fields").click()
    expect(outcome).to_contain_text('Patched stage "Booking", unit 3. amount: "b" → "still bad"')
    expect(current).to_contain_text("unit 5")
    assert "219-09" not in page.content()

    for unit in (5, 6):
        page.get_by_label(f'Select stage "Booking", unit {unit}').press("Space")
    page.get_by_role("button", name="Skip selected").press("Enter")
    expect(current).to_contain_text("unit 7")
    page.get_by_role("button", name="Skip", exact=True).click()
    expect(current).to_contain_text("unit 2")
    page.get_by_role("button", name="Skip", exact=True).click()
    # Unit 3 has failed again, but it was not passed over.
    expect(page.locator("#others")).to_have_count(0)
    expect(outcome).to_contain_text("unit 2")

    wait_for(lambda: [each.unit for each in cluster.lz.quarantine.list()] == [3])
    cluster.parked(job)
    page.goto(first)
    expect(page.locator("#changes tbody tr").first).to_have_text(
        re.compile('amount.*"b".*"still bad"', re.S)
    )
    released = f"{base}/quarantine/import?token={cluster.parked(job).token}"
    page.locator("#value").fill('{"amount": 3}')
    page.get_by_role("button", name="Change these fields").click()
    expect(page).to_have_url(f"{base}/jobs/import")
    expect(page.locator("td", has_text='changed amount: "still bad" → 3')).to_be_visible()
    assert job.get(60) == [1, 3, 4]

    page.goto(released)
    page.get_by_label("Note").fill(f"one\n{HOSTILE}")
    page.get_by_role("button", name="Keep the note").click()
    expect(page.locator("#notes .lz-lines")).to_contain_text("<img src=x")
    assert page.locator("#notes .lz-lines").inner_text().startswith("one\n<img")
    load(cluster, "again", ["f"])
    page.goto(f"{base}/quarantine")
    expect(page.locator("#entries tbody tr")).to_contain_text("has notes")


@pytest.mark.long
def test_in_a_browser_a_live_list_acts_only_on_what_was_shown(cluster, base, page):
    queue = cluster.lz.quarantine
    load(cluster, "monday-skipped", ["a", "b"], "skip")
    monday = load(cluster, "monday-deferred", ["a", 2])
    load(cluster, "tuesday", ["a", "c"])
    outcome, group = page.locator("[data-last-outcome]"), page.locator("#groups tbody tr")
    page.goto(f"{base}/quarantine")
    expect(group.locator("li")).to_have_text(
        [re.compile(f"{n} . .* is {e}") for n, e in ("3a", "1b", "1c")]
    )
    for label, text in {"Task": "INVOICES", "Stage": "book", "Job": " Monday"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#entries tbody tr")).to_have_count(3)

    load(cluster, "monday-late", ["d"])
    expect(group).to_contain_text("These buttons leave them out", use_inner_text=True)
    group.get_by_role("button", name="Skip all").click()
    expect(outcome).to_contain_text("Skip: 1 done, 0 refused")
    assert monday.get(60) == [2]
    group.get_by_role("button", name="Dismiss all").click()
    expect(outcome).to_contain_text("Dismiss: 2 done")
    assert [entry.job_id for entry in queue.list()] == ["tuesday", "tuesday", "monday-late"]

    page.get_by_role("link", name="Clear").click()
    page.get_by_label("Select these 3").check()
    queue.skip("monday-late")
    late = load(cluster, "wednesday", ["e"])
    expect(page.locator("#entries")).to_contain_text("wednesday")
    expect(page.locator("#selection")).to_contain_text("2 selected")
    page.get_by_role("button", name="Cancel selected").click()
    expect(outcome).to_contain_text("Cancel: 1 done, 0 refused")
    assert [entry.job_id for entry in queue.list()] == [late.id]

    load(cluster, "thursday", ["f"])
    page.get_by_role("button", name="Include them").click()
    group.get_by_role("button", name="Skip all").click()
    expect(outcome).to_contain_text("Skip: 2 done")


@pytest.mark.long
def test_in_a_browser_an_entry_stays_itself_while_others_act(cluster, base, page):
    load(cluster, "import", ["a", "b", "c", "d"])
    others = page.locator("#others li")
    page.goto(f"{base}/quarantine/import")
    page.locator("#value").fill("a draft")
    page.get_by_label('Select stage "Booking", unit 3').check()
    cluster.lz.quarantine.skip("import", unit=2)
    expect(others).to_have_count(3)
    expect(others.filter(has=page.locator(":checked"))).to_contain_text("unit 3")
    expect(page.locator("#value")).to_have_value("a draft")

    cluster.lz.quarantine.skip("import", unit=1)
    expect(page.get_by_text('has been released: stage "Booking", unit 1')).to_be_visible()
    expect(page.locator("#release")).to_have_count(0)
    expect(others).to_have_count(2)
    cluster.lz.jobs.cancel("import")
    expect(others).to_have_count(0)
    expect(page.locator("#lz-stale")).to_be_hidden()


def printed(url, verb):
    page = requests.get(url).text
    commands = html.unescape(re.search('<pre id="commands">(.*?)</pre>', page, re.S)[1])
    return next(line for line in commands.splitlines() if f" {verb} " in line)


@pytest.mark.long
@pytest.mark.parametrize("started_by", [(*LAZARETTO, "-A", "shop_app"), CELERY])
def test_a_command_on_a_page_runs_as_printed(shared, started_by):
    shared.parked(job := shared.start(2, {2: fault(poison)}))
    (config := shared.folder / "flowerconfig.py").write_text("import lazaretto.web.plugin\n")
    base = shared.start_flower(f"--conf={config}", "--address=127.0.0.1", command=started_by)
    command = printed(f"{base}/quarantine/{job.id}", "skip")
    assert command.startswith("lazaretto -A shop_app ")
    subprocess.run(command, shell=True, check=True, env=os.environ | shared.environment | PATH)
    assert job.get(60) == 1


APP = """
from celery import Celery
from lazaretto import Lazaretto

lz = Lazaretto(Celery("mine"), {})

@lz.job(max_attempts=1)
def divide(job):
    return [*job.map("divide", lambda n: 1 // n, [0, 1])]
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "start"), [("", "lazaretto -A mine"), ("store='file:///nowhere'", "lazaretto")]
)
def test_under_dev_a_command_reaches_the_local_store(here, settings, start):
    (here.path / "mine.py").write_text(APP.format(settings))
    dev = here.start("-A", "mine", "dev", "--port", 0, "--json")
    flower = json.loads(dev.stdout.readline())["flower"]
    job = here.json("enqueue", "divide")["id"]
    here.cli("watch", job, expect=3)

    def flower_answers():
        with suppress(requests.ConnectionError):
            return requests.get(flower).ok

    wait_for(flower_answers)
    command = printed(f"{flower}/quarantine/{job}", "skip")
    assert command.startswith(f"{start} quarantine ")
    here.cli(command, program=["sh", "-c"], **PATH)
    assert here.json("watch", job)["result"] == [1]
