"""The Reviews page in a browser, with real workers."""

import bare_shop
import pytest
import review_jobs
from cluster import HOSTILE, LAZARETTO
from playwright.sync_api import expect
from review_jobs import Line, Refund
from servers import wait_for

pytestmark = pytest.mark.long

OPEN = {"LAZARETTO_FLOWER_ALLOW_CHANGES": "true"}
LARGE = 2**70 + 1


@pytest.fixture
def ask(cluster):
    cluster.module = review_jobs

    def ask(*args, **options):
        job = cluster.shop.asks.delay(*args, **options)
        wait_for(lambda: job.id in [each.job_id for each in cluster.lz.reviews.list()])
        return job

    return ask


def card_of(page, job):
    return page.locator(".lz-review", has_text=job.id)


def test_a_form_is_filled_in_corrected_and_confirmed(cluster, ask, page):
    cluster.start_worker()
    base = cluster.start_flower("--url-prefix=ops", **OPEN)
    payload = {"letter": f"Dear all,\n{HOSTILE}", "rows": [{HOSTILE: LARGE}], "long": "x" * 30_000}
    job = ask(payload, "refund")
    other = ask("another")
    page.goto(f"{base}/ops/reviews")
    card = card_of(page, job)
    assert "Dear all,\n<img src=x" in card.locator("[data-payload]").inner_text()
    expect(card.get_by_role("cell")).to_have_text(str(LARGE))
    card.get_by_label("Amount").fill("12.345")
    card.get_by_role("link", name="Read all of it").click()
    expect(card_of(page, other)).to_have_count(0)
    expect(card.locator("[data-payload]")).to_contain_text("x" * 30_000)

    card.get_by_role("button", name="Add to Lines").click()
    page.keyboard.type("ink")
    card.get_by_role("button", name="Add to Lines").click()
    page.keyboard.type("gold")
    card.get_by_role("button", name="Remove Lines 1").click()
    page.get_by_label("Amount").press("Enter")
    expect(card.get_by_role("radio", name="approve")).to_be_focused()
    expect(card.locator(".lz-fault:not(:empty)")).to_have_count(6)
    expect(card.get_by_label("Article")).to_have_accessible_description(
        "At most 40 characters. We do not sell gold."
    )

    for name in ("approve", "Yes", "Very High (2)", "Voucher"):
        card.get_by_role("radio", name=name).check()
    for name in ("Notify", "damaged", "Approver", "Deputy"):
        card.get_by_role("checkbox", name=name).first.click()
    typed = {"Amount": "12.30", "Ledger number": str(LARGE), "Article": "pen", "Remarks": "a\nb"}
    typed |= {"Pay On": "2027-02-28", "Call At": "2027-03-01T09:30", "Extra": f'{{"n": {LARGE}}}'}
    for label, text in typed.items():
        card.get_by_label(label).fill(text)
    card.get_by_label("Time zone").select_option("UTC")
    for number, name in enumerate(("Ann", "Bo")):
        card.get_by_label("Name").nth(number).fill(name)
    card.get_by_role("button", name="Answer").click()
    expect(card.locator(".lz-fault:not(:empty)")).to_have_text(["A fraud cannot be approved."])
    card.get_by_role("radio", name="No", exact=True).check()
    card.get_by_role("button", name="Answer").click()
    expect(card.get_by_role("status")).to_contain_text(f"for job {job.id}: decision: approve")
    meant = Refund(
        decision="approve",
        is_fraud=False,
        amount="12.30",
        ledgerNumber=LARGE,
        urgency=2,
        notify=False,
        remarks="a\nb",
        pay_on="2027-02-28",
        call_at="2027-03-01T09:30Z",
        flags=["damaged", "late"],
        lines=[{"article": "pen"}],
        payment={"by": "voucher"},
        approver={"name": "Ann", "deputy": {"name": "Bo"}},
        extra={"n": LARGE},
    )
    assert job.get(60) == repr(meant)
    page.get_by_role("link", name="All reviews").click()
    expect(card_of(page, other)).to_be_visible()


def test_cards_come_and_close_around_a_draft(cluster, ask, page):
    cluster.start_worker()
    base = cluster.start_flower(**OPEN)
    elsewhere = ask("first", "line")
    free = ask("second", timeout=3600, default="nobody came")
    drafted = ask("third", "line")
    page.goto(f"{base}/reviews")
    expect(card_of(page, free)).to_contain_text("GMT+5:45, the job takes its default: nobody came")
    expect(card_of(page, drafted)).to_contain_text("GMT+5:45")  # the browser's zone
    assert '"nobody came"' in cluster.cli("review", "list", "--job", free.id).stdout
    card_of(page, elsewhere).get_by_label("Article").fill("too late")
    article = card_of(page, drafted).get_by_label("Article")
    article.fill("in")

    cluster.lz._client.acting_as("Ann").reviews.answer(elsewhere.id, {"article": "pen"})
    second = cluster.cli("review", "answer", elsewhere.id, "--value", "{}", expect=1)
    assert "was answered first by Ann" in second.output
    route = f"{base}/api/lazaretto/reviews/{elsewhere.id}/answer"
    token = {"X-XSRFToken": page.locator("[data-xsrf]").get_attribute("data-xsrf")}
    reply = page.request.post(route, data={"value": {}}, headers=token)
    assert "was answered first by Ann" in reply.text()
    late = ask("fourth", "bool")
    expect(card_of(page, elsewhere).get_by_role("status")).to_contain_text("closed. Ann answered")
    expect(card_of(page, elsewhere).get_by_role("status")).to_contain_text("GMT+5:45")
    expect(card_of(page, elsewhere).get_by_label("Article")).to_have_value("too late")
    expect(card_of(page, late)).to_be_visible()
    page.keyboard.type("k")

    card = card_of(page, free)
    card.get_by_label("The answer, as JSON").fill("no")
    card.get_by_role("button", name="Answer").click()
    expect(card).to_contain_text("Press Yes or No, or send it as text")
    card.get_by_role("button", name="No").click()
    assert free.get(60) == "False"
    card_of(page, late).get_by_role("button", name="Yes").click()
    assert late.get(60) == "True"
    article.press("Enter")
    assert drafted.get(60) == repr(Line(article="ink"))


def test_without_the_code_a_workers_refusal_comes_back_to_the_form(cluster, ask, page):
    cluster.start_worker()
    base = cluster.start_flower(command=LAZARETTO, LAZARETTO_STORE=cluster.given["store"], **OPEN)
    job = ask("anything", "line")
    page.goto(f"{base}/reviews")
    article = page.get_by_label("Article")
    article.fill("gold")
    article.press("Enter")
    expect(page.locator(".lz-fault:not(:empty)")).to_have_text("We do not sell gold.")
    expect(article).to_be_focused()
    expect(article).to_have_value("gold")
    article.fill("ink")
    article.press("Enter")
    expect(page.locator(".alert-success")).to_contain_text("article: ink; quantity: 1")
    assert job.get(60) == repr(Line(article="ink"))


def test_a_question_that_release_0_1_has_left_open_is_answered(cluster, page):
    cluster.module = bare_shop
    worker = cluster.start_release("0.1")
    old = cluster.shop.app.send_task(cluster.shop.timed_review.name)
    catalog = cluster.dispatcher.catalog
    wait_for(lambda: catalog.exists(old.id) and catalog.view(old.id).state.phase == "waiting")
    worker.kill()

    cluster.start_worker()
    base = cluster.start_flower(**OPEN)
    page.goto(f"{base}/reviews")
    new = cluster.shop.timed_review.delay()
    expect(card_of(page, new)).to_contain_text("takes its default: 7")
    expect(card_of(page, old)).to_contain_text("did not record what that is")
    for job in (new, old):
        card_of(page, job).get_by_label("Your answer").fill("3")
        card_of(page, job).get_by_role("button", name="Answer").click()
        assert job.get(60) == 3
