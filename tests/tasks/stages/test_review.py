"""`job.review` takes one answer, and keeps it."""

import pytest
from agent_jobs import Verdict
from inline import Bench

from lazaretto import LazarettoError
from lazaretto.model import events as ev


@pytest.mark.parametrize("with_code", [True, False])
def test_a_review_takes_one_answer_of_the_right_type(lz, with_code):
    bench = Bench(lz, lambda job: job.review("sign", {"sum": 5}, returns=Verdict).approved)
    reviews = bench.client.acting_as("ann").reviews
    assert (bench.run().state, bench.run().current_stage) == ("waiting", "sign")
    [review] = reviews.list()
    assert (review.payload, review.answer_schema["required"]) == ({"sum": 5}, ["approved"])
    if with_code:
        with pytest.raises(LazarettoError, match="approved: Field required"):
            reviews.answer("job", {})
    else:
        assert not bench.client_without_code.reviews.answer("job", {}).checked
        assert bench.run().state == "waiting"
        assert "approved: Field required" in reviews.list()[0].refused
    with pytest.raises(LazarettoError, match="no such review"):
        reviews.answer("job", {"approved": False}, stage="other")
    bench.jobs.pause("job")
    reviews.answer("job", {"approved": True})
    with pytest.raises(LazarettoError, match="first by ann"):
        reviews.answer("job", {"approved": False})
    bench.jobs.resume("job")
    assert (bench.result(), reviews.list()) == (True, [])


def test_a_review_that_times_out_gives_its_default(lz):
    options = {"timeout": 60}
    bench = Bench(lz, lambda job: job.review("sign", None, returns=Verdict, **options).approved)
    assert "timeout= and default= together" in bench.parked().detail
    options["default"] = Verdict(approved=False)
    bench.queue.retry("job")
    assert bench.result() is False


def test_an_answer_is_kept_when_a_deploy_puts_another_review_first(lz):
    names = ["boss"]
    bench = Bench(lz, lambda job: [job.review(name, None) for name in names])
    for answer in ("by boss", "by legal"):
        bench.run()
        names[:] = ["legal", "boss"] if answer == "by boss" else names
        bench.client_without_code.reviews.answer("job", answer)
    assert bench.result() == ["by legal", "by boss"]


def two_reviews(lz):
    """A job at the first of two reviews, that review, and two people."""
    bench = Bench(lz, lambda job: [job.review("sign", 1), job.review("pay", 2)])
    bench.run()
    [review] = bench.reviews.list()
    return bench, review, *(bench.client.acting_as(who).reviews for who in ("Ann", "Bo"))


@pytest.mark.parametrize("by", ["stage", "token"])
def test_whoever_answers_second_is_told_who_was_first(lz, by):
    bench, review, ann, bo = two_reviews(lz)
    ann.answer("job", True)
    for go_on in (lambda: None, bench.run, lambda: bo.answer("job", 5), bench.run):
        go_on()
        with pytest.raises(LazarettoError, match=r'"sign" of job job was answered first by Ann, '):
            bo.answer("job", False, **{by: getattr(review, by)})
    with pytest.raises(LazarettoError, match=r'"pay" of job job was answered first by Bo, '):
        ann.answer("job", 6)
    assert bench.result() == [True, 5]


def test_an_answer_that_is_overtaken_during_its_check_is_told_by_whom(lz):
    bench, _, ann, bo = two_reviews(lz)
    seen = bo._asking("job", None, None)
    ann.answer("job", True)
    bench.run()
    with pytest.raises(LazarettoError, match="answered first by Ann, "):
        bo._answer(*seen, False, dry_run=False)


def test_a_first_answer_that_is_still_a_request_is_named_too(lz, monkeypatch):
    monkeypatch.setattr("lazaretto.quarantine.actions._WAIT_FOR_OWNER", 0)
    bench, _, ann, bo = two_reviews(lz)
    log = bench.log()
    log.append(ev.Woken())
    log.append(ev.Claimed(owner=ev.Owner(lease="a", run="a", worker="a", pid=1)))
    assert ann.answer("job", True).state == "running"
    with pytest.raises(LazarettoError, match=r"answered first by Ann\. That answer is pending"):
        bo.answer("job", False)
