"""A parked job's items or keys are changed, and its stored work must stay with its own item."""

import threading

import pytest
from inline import Bench, poisoned

from lazaretto import current_unit, sources
from lazaretto.errors import Refused

ROWS = [{"id": n, "name": name} for n, name in enumerate("abcdefg", 2)]


def write(path, names):
    path.write_text("".join(f"{n},{name}\n" for n, name in [("id", "name"), *names]))


def rows(*names):
    """Each has the same id wherever it stands."""
    return [(ord(name[0]), name) for name in names]


def last_to_fail(others):
    """Return a function that fails only once `others` more calls of `done` have been made."""
    finished = threading.Semaphore(0)

    def fail():
        for _ in range(others):
            assert finished.acquire(timeout=30)
        poisoned()

    return fail, finished.release


def test_a_key_that_is_added_does_not_pair_outputs_with_other_items(lz):
    fail, done = last_to_fail(6)
    fixed = {}

    def name(row):
        if row["name"] == "d" and not fixed:
            fail()
        done()
        return row["name"]

    def body(job):
        return [*job.map("names", name, job.map("rows", dict, ROWS), concurrency=4, **fixed)]

    bench = Bench(lz, body)
    bench.parked()
    fixed["key"] = lambda row: row["id"]
    bench.queue.retry("job")
    entry = bench.parked()
    assert (entry.part, entry.cause) == ("keys", "source_changed")
    assert "unit 1 had the key '1', and now has '2'" in entry.detail
    with pytest.raises(Refused):
        bench.queue.accept("job")
    bench.queue.restart("job")
    assert bench.result() == [*"abcdefg"]


@pytest.mark.parametrize("key", [None, lambda row: row["id"]], ids=["by position", "by key"])
@pytest.mark.parametrize("idempotent", [True, False])
def test_a_corrected_row_does_not_get_the_inner_step_of_the_bad_one(lz, tmp_path, key, idempotent):
    path = tmp_path / "people.csv"
    calls = []

    def greet(name):
        calls.append(name)
        return f"Dear {name}"

    def unit(row):
        greeting = current_unit().step("greet", greet, row["name"], idempotent=idempotent)
        return poisoned() if row["name"] == "BAD" else greeting

    bench = Bench(
        lz, lambda job: [*job.map("s", unit, sources.csv(path), key=key, on_poison="defer")]
    )
    write(path, [(1, "ann"), (2, "BAD"), (3, "cy")])
    bench.parked()
    write(path, [(1, "ann"), (2, "bob"), (3, "cy")])
    bench.queue.retry("job")
    assert bench.parked().cause == "source_changed"
    bench.queue.accept("job")
    if not idempotent:
        assert bench.parked().cause == "outcome_unknown"
        assert "bob" not in calls
        bench.queue.retry("job")
    assert bench.result() == ["Dear ann", "Dear bob", "Dear cy"]
    assert calls == ["ann", "BAD", "cy", "bob"]


def test_an_item_that_varies_under_its_key_keeps_its_saves_and_its_idempotency_key(lz):
    runs = []
    seen = []

    def unit(item):
        running = current_unit()
        seen.append((running.saved, running.idempotency_key))
        if running.saved is None:
            running.save("half")
            raise ValueError("once")
        return item["url"]

    def body(job):
        runs.append(f"https://files.example/a?signature={len(runs)}")
        return [*job.map("s", unit, [{"url": runs[-1]}], key=lambda _: "a", max_attempts=2)]

    assert Bench(lz, body).result() == [runs[1]]
    assert seen == [(None, seen[0][1]), ("half", seen[0][1])]


def test_a_row_that_replaces_a_poison_unit_has_another_idempotency_key(lz):
    items = ["a", "BAD"]
    keys = {}

    def unit(item):
        keys[item] = current_unit().idempotency_key
        return poisoned() if item == "BAD" else item

    bench = Bench(lz, lambda job: [*job.map("s", unit, items)])
    bench.parked()
    items[1] = "bob"
    bench.queue.retry("job")
    assert bench.result() == ["a", "bob"]
    assert len({*keys.values()}) == 3


def test_a_finished_row_that_has_moved_up_does_not_run_again_unasked(lz):
    items = ["BAD", "b"]
    fail, done = last_to_fail(1)
    calls = []

    def unit(item):
        calls.append(item)
        return fail() if item == "BAD" else done() or item

    bench = Bench(lz, lambda job: [*job.map("s", unit, items, concurrency=2, idempotent=False)])
    bench.parked()
    items.remove("BAD")
    bench.queue.retry("job")
    assert "finished before earlier ones" in bench.parked().detail
    assert calls.count("b") == 1
    bench.queue.retry("job")
    assert bench.result() == ["b"]


def released(bench):
    """Accept whatever can be accepted. Returns the entries at which that is refused."""
    for _ in range(10):
        bench.run()
        if not (entries := bench.queue.list()):
            return []
        verb = "accept" if entries[0].cause == "source_changed" else "retry"
        if bench.queue.release(verb, entries[:1])[0].refused:
            return entries[:1]
    raise AssertionError("the job never ends")


@pytest.mark.parametrize("bad", range(8))
@pytest.mark.parametrize("on_poison", ["park", "defer"])
@pytest.mark.parametrize("options", [{}, {"shards": 2}], ids=["alone", "shards"])
@pytest.mark.parametrize("fix", ["delete", "correct"])
def test_after_a_bad_row_is_mended_each_row_comes_once_or_accept_is_refused(
    lz, tmp_path, bad, on_poison, options, fix
):
    path = tmp_path / "rows.csv"
    names = [*"abcdefgh"]
    names[bad] = "BAD"

    def unit(row):
        return poisoned() if row["name"] == "BAD" else row["name"]

    bench = Bench(
        lz, lambda job: [*job.map("s", unit, sources.csv(path), on_poison=on_poison, **options)]
    )
    write(path, rows(*names))
    bench.run()
    names[bad : bad + 1] = ["bob"] * (fix == "correct")
    write(path, rows(*names))
    for _ in range(3):
        bench.run()
        gone = [each for each in bench.queue.list() if "cannot be found" in each.detail]
        bench.queue.release("skip", gone)
        if gone or not (refused := released(bench)):
            continue
        assert fix == "delete"
        bench.queue.release("restart", refused)
    assert bench.result() == names


@pytest.mark.parametrize("listed", [sources.files, lambda folder: sorted(folder.iterdir())])
@pytest.mark.parametrize("options", [{}, {"on_poison": "defer"}, {"shards": 2}], ids=str)
@pytest.mark.parametrize("is_corrected", [True, False])
def test_inner_steps_are_kept_unless_the_parked_file_is_corrected(
    lz, tmp_path, listed, options, is_corrected
):
    bad = ["BAD"]
    reads = []

    def unit(path):
        text = current_unit().step("read", lambda: reads.append(path.name) or path.read_text())
        return poisoned() if path.read_text() in bad else text

    for name, text in enumerate(["ann", "BAD", "cy"]):
        (tmp_path / str(name)).write_text(text)
    bench = Bench(lz, lambda job: [*job.map("s", unit, listed(tmp_path), **options)])
    bench.parked()
    (tmp_path / "1").write_text("bobby") if is_corrected else bad.clear()
    bench.queue.retry("job")
    assert bench.result() == [path.read_text() for path in sorted(tmp_path.iterdir())]
    assert reads.count("1") == 1 + is_corrected


class TestChildren:
    @pytest.fixture
    def bench(self, lz):
        self.items = ["a", "BAD", "c"]
        self.bad = ["BAD"]

        @lz.job
        def child(job, item):
            return job.step("s", lambda: poisoned() if item in self.bad else item.upper())

        return Bench(lz, lambda job: job.delegate_map("s", child, iter(self.items)))

    @pytest.mark.parametrize("now", [["a", "bob", "c"], ["a", "c"], ["a", "BAD", "c", "d"]])
    @pytest.mark.parametrize("verb", ["accept", "restart"])
    def test_items_that_are_edited_while_one_is_parked_park_the_parent(self, bench, now, verb):
        bench.run()
        self.items = now
        self.bad = []
        bench.queue.retry("job")
        assert "The items have changed" in bench.parked().detail
        getattr(bench.queue, verb)("job")
        wanted = [each.upper() for each in now] if verb == "restart" else ["A", "BAD", "C"]
        assert bench.result() == wanted

    def test_unchanged_items_do_not(self, bench):
        bench.run()
        self.bad = []
        bench.queue.retry("job")
        assert bench.result() == ["A", "BAD", "C"]
