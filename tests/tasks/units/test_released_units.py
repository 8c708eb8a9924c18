"""A unit that was left out is found again, and never mistaken for another."""

from pathlib import Path

import pytest
from inline import Bench, poisoned

from lazaretto import sources


def test_a_repeated_key_that_was_skipped_does_not_run_after_the_resume(lz, tmp_path):
    for name in ("a/x", "b/x", "c/y"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    files = sources.files(tmp_path)
    bench = Bench(lz, lambda job: job.map("m", Path.read_text, files, key=lambda path: path.name))
    assert "An earlier unit has the key 'x'" in bench.parked().detail
    bench.queue.skip("job")
    assert bench.result() == ["a/x", "c/y"]


def on_lines(lz, path, text, **options):
    """A line in capitals is poison."""
    path.write_text("\n".join(text) + "\n")

    def unit(line):
        return poisoned() if line.isupper() else line

    return Bench(lz, lambda job: "".join(job.map("m", unit, sources.lines(path), **options)))


@pytest.mark.parametrize(
    ("before", "after", "result"),
    [
        ("aBcd", "abcd", "abcd"),
        ("aBCd", "abcd", "abcd"),
        ("abC", "abc", "abc"),
        ("aBcd", "zabcd", "abcd"),
        ("aBcd", "acd", "acd"),
        ("Abc", "zabc", "bc"),
        ("aBcDEf", "acdef", "acdf"),
    ],
)
@pytest.mark.parametrize("key", [None, str])
def test_a_deferred_row_is_never_mistaken_for_another(lz, tmp_path, before, after, result, key):
    bench = on_lines(lz, tmp_path / "in", before, on_poison="defer", key=key)
    bench.run()
    (tmp_path / "in").write_text("\n".join(after) + "\n")
    bench.queue.release("retry", bench.queue.list())
    assert bench.parked().part == "source"
    bench.queue.accept("job")
    while bench.run().state == "quarantined":
        assert "cannot be found where it was" in bench.parked().detail
        bench.queue.skip("job")
    assert (bench.result(), bench.run().skipped) == (result, len(before) - len(result))


@pytest.mark.parametrize("verb", ["skip", "patch", "supply"])
def test_an_order_is_not_carried_out_on_the_row_that_took_the_bad_ones_place(lz, tmp_path, verb):
    bench = on_lines(lz, tmp_path / "in", "aBcd")
    bench.parked()
    (tmp_path / "in").write_text("a\nc\nd\n")
    bench.client_without_code.quarantine.release(verb, bench.queue.list(), value="b")
    assert (bench.parked().cause, bench.parked().input) == ("source_changed", "c")
    bench.queue.retry("job")
    assert bench.result() == "acd"


def test_a_repeated_key_is_noticed_across_resumes(lz, tmp_path):
    bench = on_lines(lz, tmp_path / "in", "AbXab", on_poison="defer", key=str.lower)
    assert [entry.key for entry in bench.run().quarantine] == [
        "a",
        "x",
        "a (again 4)",
        "b (again 5)",
    ]


def test_a_deferred_step_can_be_skipped(lz):
    bench = Bench(lz, lambda job: job.step("s", poisoned), on_poison="defer")
    bench.parked()
    bench.queue.skip("job")
    assert bench.result() is None
