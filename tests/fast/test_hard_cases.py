"""Jobs that could resume wrongly, or loop, without anything looking amiss."""

import itertools
from pathlib import Path

import pytest
import sqlalchemy as sa
from inline import Bench, as_job

from lazaretto import Poison, sources
from lazaretto.errors import Refused
from lazaretto.model import events as ev
from lazaretto.model import rules


def poisoned(*_):
    raise Poison("no")


def test_a_set_up_that_closes_over_a_loop_variable_is_made_for_each_value(lz):
    def body(job):
        found = []
        for language in ("en", "de"):
            found += job.map(language, lambda _, model: model, [1], setup=lambda: language)  # noqa: B023
        return found

    assert as_job(lz, body)() == ["en", "de"]


def test_stage_names_that_change_with_every_run_do_not_loop_for_ever(lz):
    runs = itertools.count()
    entry = Bench(lz, lambda job: job.step(f"fetch:{next(runs)}", int) / 0).parked()
    assert (next(runs), "do stage names change" in entry.detail) == (3, True)


def test_one_failure_each_after_many_stages_parks_nothing(lz):
    failed = set()

    def body(job):
        for turn in range(8):
            job.step(f"turn:{turn}", int)
            if turn not in failed:
                failed.add(turn)
                raise ValueError

    assert Bench(lz, body).result() is None


def test_an_iterator_that_two_stages_share_resumes_rightly(lz):
    def body(job):
        rows = iter(range(6))
        job.map("first", int, itertools.islice(rows, 3))
        return job.map("rest", int, rows)

    assert Bench(lz, body, restless=True).result() == [3, 4, 5]


def test_a_repeated_key_that_was_skipped_does_not_run_after_the_resume(lz, tmp_path):
    for name in ("a/x", "b/x", "c/y"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    files = sources.files(tmp_path)
    bench = Bench(lz, lambda job: job.map("m", Path.read_text, files, key=lambda path: path.name))
    assert "An earlier unit has the key 'x'" in bench.parked().detail
    bench.queue.skip("job")
    assert bench.result() == ["a/x", "c/y"]


def test_a_parked_unit_that_has_left_its_source_is_no_traceback(lz, tmp_path):
    (tmp_path / "bad").touch()
    bench = Bench(lz, lambda job: job.map("m", poisoned, sources.files(tmp_path)))
    bench.parked()
    (tmp_path / "bad").unlink()
    assert "does not reach" in bench.queue.replay("job").detail
    bench.queue.retry("job")
    assert (bench.result(), bench.queue.list()) == ([], [])


def test_a_replay_of_a_failing_set_up_fails(lz):
    bench = Bench(lz, lambda job: job.map("m", max, [1], setup=poisoned))
    assert bench.parked().part == "setup"
    assert not bench.queue.replay("job").passed


def test_an_input_that_json_cannot_describe_says_so_in_patch_and_export(lz, tmp_path):
    bench = Bench(lz, lambda job: job.map("m", poisoned, [itertools.count()]))
    bench.parked()
    with pytest.raises(Refused, match="JSON cannot describe"):
        bench.queue.patch("job", 1)
    exported = bench.queue.export("job", tmp_path / "case")
    assert "asks the job's source again" in exported.about_input


def test_credentials_in_a_key_are_not_shown(lz):
    url = "https://ann:hunter22@example.org"
    assert (
        "hunter22"
        not in Bench(lz, lambda j: j.map("m", poisoned, [url], key=str)).parked().diagnosis
    )


def test_damage_that_no_worker_has_met_can_be_released(lz):
    bench = Bench(lz, lambda job: job.map("m", lambda n: 1 // n, [1, 1, 0]), max_attempts=1)
    bench.parked()
    bench.store.delete(bench.log("").reader.slot(3))
    assert bench.queue.entry("job").cause == "corrupt_log"
    assert not bench.queue.release("retry", bench.queue.list())[0].refused
    assert bench.parked().unit == 3


def test_a_job_that_keeps_shutting_its_worker_down_is_parked_in_the_end(lz):
    log = Bench(lz, int).log("test")
    for deaths in itertools.count(1):  # noqa: B007
        log.append(ev.Claimed(owner=ev.Owner(lease="", run="", worker="w", pid=0)))
        log.append(rules.worker_lost(log.state, 0, was_stopping=True))
        if log.state.parked:
            break
    assert deaths == rules.deaths.FREE_SHUTDOWNS + 4


def test_an_output_past_the_limit_is_refused_at_once(lz):
    entry = Bench(lz, lambda job: job.step("s", lambda: "x" * (257 * 2**20))).parked()
    assert (entry.attempts, "past the limit of 256 MiB" in entry.detail) == (1, True)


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


def test_sqlite_dates_are_paged_as_they_were_stored(lz, tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/db")
    table = sa.Table("t", sa.MetaData(), sa.Column("id", sa.Integer), sa.Column("at", sa.DateTime))
    table.create(engine)
    with engine.begin() as connection:
        for number, at in enumerate(["2024-01-01 10:00:00"] * 2 + ["2024-01-01T10:00:00"] * 2):
            connection.execute(sa.text("INSERT INTO t VALUES (:n, :at)"), {"n": number, "at": at})
    rows = sources.sql(engine, sa.select(table), order_by=("at", "id"), page_size=1)
    assert [(*row, row["id"]) for row in itertools.islice(rows, 9)] == [
        ("id", "at", n) for n in range(4)
    ]
