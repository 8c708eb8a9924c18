"""`job.review` takes one answer, and keeps it."""

import pytest
from agent_jobs import Verdict
from inline import Bench

from lazaretto import LazarettoError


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
    with pytest.raises(LazarettoError, match="answer, by ann"):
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
