"""A job resumes under code that a deploy has changed."""

from agent_jobs import Verdict
from inline import Bench


def test_stages_may_be_added_removed_and_reordered(lz):
    ran, names = [], ["a", "b", "c", "stop"]

    def body(job):
        return [
            job.step(
                n, lambda n: ran.append(n) or ({"stop": 0}.get(n, 1) ** -1 and n), n, max_attempts=1
            )
            for n in names
        ]

    bench = Bench(lz, body)
    bench.parked()
    names[:] = ["c", "new", "a"]
    bench.queue.retry("job")
    assert (bench.result(), ran) == (names, ["a", "b", "c", "stop", "new"])


def test_an_output_of_an_old_shape_parks_until_it_has_a_migration(lz):
    options = {}

    def body(job):
        [verdict] = job.map("old", lambda n: {"ok": "yes"}, [1], **options)
        return job.review("r", None) and verdict.approved

    bench = Bench(lz, body)
    bench.run()
    options["returns"] = Verdict
    bench.reviews.answer("job", True)
    entry = bench.parked()
    assert (entry.cause, entry.stage) == ("rejected", "old")
    assert "{ok: str}" in entry.detail and "Verdict {approved: bool}" in entry.detail
    options["migrate"] = lambda old: {"approved": old["ok"] == "yes"}
    bench.queue.retry("job")
    assert bench.result() is True
