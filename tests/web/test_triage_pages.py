"""Going through many parked rows in Flower, on S3 and behind a real nginx."""

import html
import json
import os
import re
import subprocess
import sysconfig

import pytest
import requests
import triage_jobs
from cluster import CELERY, HOSTILE, LAZARETTO
from faults import fault, hold, poison
from playwright.sync_api import expect
from servers import wait_for

PATH = {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}


@pytest.fixture
def base(cluster, behind_nginx):
    cluster.module = triage_jobs
    cluster.start_worker(slots=2)
    return behind_nginx()


def load(cluster, job_id, amounts, on_poison="defer"):
    job = cluster.shop.load.apply_async((amounts, on_poison), task_id=job_id)
    bad = sum(not isinstance(amount, int) for amount in amounts)
    wait_for(lambda: len(cluster.lz.quarantine.list(job_id=job_id)) == bad)
    cluster.wait_for_state(job, "succeeded" if on_poison == "skip" else "quarantined")
    return job


@pytest.mark.long
def test_in_a_browser_go_through_the_rows_of_a_job(cluster, base, page):
    job = load(cluster, "import", [1, "a", "b", 4, "c", "d", "e"])
    outcome, current = page.locator("#outcome"), page.locator("#others li[aria-current]")
    page.goto(f"{base}/quarantine/import?unit=3")
    first = page.url
    expect(current).to_contain_text("unit 3")
    expect(page.locator("#others li")).to_have_count(5)

    page.locator("#value").fill('{"amount": "still bad", "ssn": "219-09-9999"}')
    page.get_by_role("button", name="Change these fields").click()
    expect(outcome).to_contain_text('amount: "b" → "still bad"')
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
    outcome, group = page.locator("#outcome"), page.locator("#groups tbody tr")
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
    expect(outcome).to_contain_text("monday-deferred")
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
    expect(outcome).to_contain_text("tuesday")
    assert [entry.job_id for entry in queue.list()] == [late.id]

    load(cluster, "thursday", ["f"])
    expect(group).to_contain_text("the amount is f")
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


@pytest.mark.long
def test_in_a_browser_one_dry_run_and_one_reason_hold_for_every_button(cluster, base, page):
    job = load(cluster, "batch-7", ["a", "b", "c"])
    other = load(cluster, "batch-70", ["a"])
    outcome, reason = page.locator("#outcome"), page.get_by_label("Reason")
    before = cluster.records(job)

    for path, count in {"quarantine/batch-7": 10, "jobs/batch-7": 2, "quarantine": 6}.items():
        page.goto(f"{base}/{path}")
        page.get_by_label("Dry run").check()
        for field in page.locator("textarea").all():
            field.fill('{"amount": 1}')
        for box in page.locator("[data-select-all]").all():
            box.check()
        buttons = page.locator("[data-post]:visible")
        expect(buttons).to_have_count(count)
        for button in buttons.all():
            button.click()
            expect(outcome).to_be_visible()
            expect(outcome).to_contain_text("Dry run: nothing was changed.")
            page.get_by_label("Close this message").click()
    assert (cluster.records(job), page.questions) == (before, [])
    assert not cluster.lz.quarantine.show(job.id, unit=1).notes

    page.goto(f"{base}/quarantine/batch-7")
    page.get_by_role("link", name="Group them by failure").click()
    page.get_by_label("Stage", exact=True).fill("book")
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()
    page.get_by_label('Select stage "Booking", unit 1').check()
    reason.fill("only this one")
    page.get_by_role("button", name="Skip selected").click()
    expect(outcome).to_contain_text("unit 1")
    expect(reason).to_have_value("")
    page.get_by_role("button", name="Skip all").click()
    expect(outcome).to_contain_text("Skip: 2 done")
    assert job.get(60) == []
    first, *later = (each.get("why") for each in cluster.records(job, "action"))
    assert (first, any(later)) == ("only this one", False)
    assert cluster.state(other) == "quarantined"

    page.goto(f"{base}/jobs/batch-7")
    expect(page.locator("#fact-redo")).to_contain_text("redo batch-7")
    cluster.lz.jobs.redo(job.id)
    page.reload()
    expect(page.locator("#facts")).to_contain_text("Redone by")
    expect(page.locator("#fact-redo")).to_have_count(0)


@pytest.mark.long
def test_in_a_browser_a_wrong_patch_and_a_wrong_queue_can_be_undone(cluster, base, page):
    job = load(cluster, "import", ["a"])
    page.goto(f"{base}/quarantine/import")
    page.locator("#value").fill('{"amount": "worse"}')
    page.get_by_role("button", name="Patch the input").click()
    expect(page).to_have_url(f"{base}/jobs/import")
    assert "password" in page.questions.pop()

    wait_for(lambda: ["worse" in each.detail for each in cluster.lz.quarantine.list()] == [True])
    cluster.parked(job)
    page.goto(f"{base}/quarantine/import")
    page.get_by_label("Queue").fill("mistyped")
    page.get_by_role("button", name="Retry with the original input").click()
    expect(page.locator("#why")).to_contain_text("No worker takes from the queue mistyped")
    assert "mistyped" in page.questions.pop()

    page.get_by_label("Queue").fill(" celery ")
    page.get_by_role("button", name="Move to this queue").click()
    expect(page.locator("#fact-parked")).to_contain_text("the amount is a")
    expect(page.locator("#move")).to_have_count(0)


@pytest.mark.long
def test_in_a_browser_an_entry_says_that_an_action_on_it_is_pending(cluster, base, page):
    job = cluster.start(3, {1: fault(poison), 2: fault(poison), 3: fault(hold)}, on_poison="defer")
    cluster.wait_for_unit(3, job)
    wait_for(lambda: len(cluster.lz.quarantine.list()) == 2)
    cluster.lz.quarantine.skip(job.id, unit=1)
    page.goto(f"{base}/quarantine")
    pending = page.locator("[data-token]", has_text="skip pending")
    expect(pending).to_contain_text("unit 1")
    pending.get_by_role("link").click()
    expect(page.locator("#pending")).to_contain_text("“Skip” is pending")
    expect(pending).to_contain_text("unit 1")
    cluster.set("go")
    expect(page.locator("#released")).to_be_visible()
    expect(pending).to_have_count(0)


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
    assert requests.get(flower).ok
    command = printed(f"{flower}/quarantine/{job}", "skip")
    assert command.startswith(f"{start} quarantine ")
    here.cli(command, program=["sh", "-c"], **PATH)
    assert here.json("watch", job)["result"] == [1]
