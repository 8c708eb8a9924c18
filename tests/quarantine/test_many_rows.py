"""Filters, groups, what a patch changed, and notes."""

import subprocess
from datetime import date
from decimal import Decimal

import pytest
from cluster import HOSTILE
from faults import fault, poison
from inline import Bench, poisoned
from pydantic import BaseModel

from lazaretto import Poison, sources
from lazaretto.errors import Refused
from lazaretto.formatting.changes import change_lines
from lazaretto.formatting.records import describe
from lazaretto.quarantine import selection as listing
from lazaretto.quarantine.reports import Note, pick
from lazaretto.quarantine.selection import EntryList, Selection
from lazaretto.quarantine.triage import Triage
from lazaretto.values.typed_numbers import Number

ROW = {"amount": "n/a", "address": {"city": "Bren"}, "password": "hunter22", "ssn": "078-05-1120"}


def refuse(text):
    raise Poison(text)


def patch_lines(jobs, **options):
    return [describe(each) for each in jobs.log("job", **options) if each.get("action") == "patch"]


@pytest.mark.parametrize("has_code", [True, False])
def test_a_patch_tells_what_it_changed_and_keeps_secrets(lz, has_code):
    bench = Bench(lz, lambda job: job.map("m", poisoned, [ROW]), redact=["ssn"])
    client = bench.client if has_code else bench.client_without_code
    assert bench.parked().changes == []
    fields = {"amount": Number("1.10"), "password": "swordfish", "ssn": "219-09-9999"}
    fields |= {"address.city": "Bern", "new": 2**70}
    told = [
        'amount: "n/a" → 1.10',
        'password: "***" → "***"',
        'ssn: "***" → "***"',
        'address.city: "Bren" → "Bern"',
        f"new: (absent) → {2**70}",
    ]
    for dry_run in (True, False):
        released = client.quarantine.patch("job", fields, partial=True, dry_run=dry_run)
        assert change_lines(released.changes) == told
    bench.parked()
    assert change_lines(client.quarantine.show("job").changes) == told
    [line] = patch_lines(client.jobs)
    assert told[0] in line and told[3] in line
    assert "swordfish" not in line and "219" not in line
    client.quarantine.patch("job", {"amount": 2}, partial=True)
    assert patch_lines(client.jobs)[1].endswith("changed amount: 1.1 → 2")


def test_a_second_patch_is_told_against_the_first_and_the_entry_against_the_source(lz):
    bench = Bench(lz, lambda job: job.map("m", poisoned, [{"a": 1, "b": 2, "c": 3}]))
    bench.parked()
    bench.queue.patch("job", {"a": 5, "b": 2})
    bench.parked()
    assert change_lines(bench.queue.patch("job", {"a": 6}, partial=True).changes) == ["a: 5 → 6"]
    assert change_lines(bench.parked().changes) == ["a: 1 → 6", "c: 3 → (absent)"]
    lines = patch_lines(bench.jobs)
    assert [line.partition("changed ")[2] for line in lines] == [
        "a: 1 → 5; c: 3 → (absent)",
        "a: 5 → 6",
    ]
    # A page of the log may begin after the failure that has the input.
    assert patch_lines(bench.jobs, after=bench.records("action")[1]["seq"] - 1) == lines[1:]


class Line(BaseModel):
    price: Decimal
    day: date
    count: int


def test_a_whole_input_lists_only_the_fields_that_differ(lz):
    line = Line(price=Decimal("1.10"), day=date(2024, 2, 1), count=0)
    bench = Bench(lz, lambda job: job.map("m", poisoned, [line]))
    bench.parked()
    released = bench.queue.patch("job", line.model_dump(mode="json") | {"count": 2})
    assert change_lines(released.changes) == ["count: 0 → 2"]


def test_a_column_that_the_evidence_left_out_is_not_called_absent(lz, write):
    path = write(",".join(f"c{n}" for n in range(60)) + "\n" + ",".join("x" * 60) + "\n")
    bench = Bench(lz, lambda job: job.map("m", poisoned, sources.csv(path)))
    bench.parked()
    released = bench.queue.patch("job", {"c1": "y", "c59": "z"}, partial=True)
    assert change_lines(released.changes) == ['c1: "x" → "y"', 'c59: (not in the evidence) → "z"']


def test_a_note_finds_its_failure_after_the_release(lz):
    bench = Bench(lz, lambda job: [job.step(name, poisoned) for name in ("enrich", "pay")])
    first = bench.parked()
    bench.queue.skip("job")
    second = bench.parked()
    for choice in ({"token": first.token}, {"stage": "enrich"}, {"fingerprint": first.fingerprint}):
        assert bench.queue.note("job", "one\ntwo", **choice).fingerprint == first.fingerprint
    for choice in ({"token": "0"}, {"stage": "other"}, {"fingerprint": "0"}):
        with pytest.raises(Refused, match="no such entry"):
            bench.queue.note("job", "lost", **choice)
    assert Triage(bench.queue._catalog).flags([first, second]).noted == {first.fingerprint}
    failures = Triage(bench.queue._catalog).noted_failures(bench.records())
    assert [[note.text for note in each.notes] for each in failures] == [[], ["one\ntwo"] * 3]


def test_a_note_of_the_first_release_is_flagged_and_flags_cost_one_request(lz, monkeypatch):
    bench = Bench(
        lz, lambda job: [len(job.map(s, poisoned, range(5), on_poison="skip")) for s in "ab"]
    )
    bench.run()
    entries = bench.queue.list()
    old, new = (group.fingerprint for group in bench.queue.groups())
    note = Note(fingerprint=old, job_id="job", who="ann", at=entries[0].at, text="Seen before.")
    bench.store.create(f"notes/{old}/1", note.model_dump_json().encode())
    assert Triage(bench.queue._catalog).flags(entries).noted == {old}
    bench.queue.note("job", "And this.", stage="b")
    listed, names = [], bench.store.names
    monkeypatch.setattr(bench.store, "names", lambda f, **o: listed.append(f) or names(f, **o))
    assert (Triage(bench.queue._catalog).flags(entries).noted, len(listed)) == ({old, new}, 1)


def test_a_group_counts_each_error(lz):
    bench = Bench(lz, lambda job: job.map("m", refuse, [*"abaca"], on_poison="defer"))
    bench.run()
    [group] = EntryList(bench.queue._operator.channel, Selection()).page_of_groups(0, None)
    assert [(each.detail[-1], each.count) for each in group.errors] == [
        *zip("abc", (3, 1, 1), strict=True)
    ]
    assert bench.queue.show("job", token=group.errors[2].token).unit == 4
    assert group.actions == {"retry": 5, "skip": 5, "cancel": 5}


def test_parts_of_names_find_entries_and_never_widen_an_action(shared, monkeypatch):
    ids = ["Order-17", "order-2", *(f"other-{n}" for n in range(3))]
    for job_id in ids:
        shared.parked(shared.start(1, {1: fault(poison)}, task_id=job_id))
    shared.start(1, {1: fault(poison)}, task_id="other-3", on_poison="skip").get(60)

    def listed(*options):
        return [each["job_id"] for each in shared.json("quarantine", "list", *options)]

    assert listed("--search", "SQUA der-") == listed("--job", "ORDER") == ids[:2]
    assert listed("--search", "squa", "--offset", 1, "--limit", 2) == ids[1:3]
    assert listed("--task", "squa") == listed("--search", "squa nope") == []
    assert shared.json("quarantine", "retry", "--task", "shop.squa", "--yes") == []

    [group] = shared.json("quarantine", "list", "--group", "--job", "other")
    assert (group["count"], group["actions"]["retry"], group["actions"]["dismiss"]) == (4, 3, 1)
    monkeypatch.setattr(listing, "SAMPLE", 2)
    monkeypatch.setattr(listing, "_LEAST_SAMPLE", 2)
    [group] = shared.json("quarantine", "list", "--group")
    assert (group["count"], group["examined"], group["actions"]["dismiss"]) == (6, 2, 1)
    [group] = shared.json("quarantine", "list", "--group", "--fingerprint", group["fingerprint"])
    assert group["examined"] == 6


def test_a_shell_reads_any_id_as_it_is_printed(lz):
    bench = Bench(lz, lambda job: job.step("s", poisoned))
    entry = bench.parked().model_copy(update={"job_id": HOSTILE + "'\\\né"})
    words = pick(entry, bound=True)
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {words}"], capture_output=True)
    assert words.isprintable()
    assert printed.stdout.decode().split("\0")[0] == entry.job_id


def test_a_note_finds_the_failure_of_a_shard_after_the_job_has_ended(lz):
    bench = Bench(lz, lambda job: len(job.map("m", lambda n: n or poisoned(), range(4), shards=2)))
    bench.run()
    entry = bench.queue.show("job")
    assert entry.shard
    bench.queue.skip("job")
    bench.run(entry.shard)
    assert bench.result() == 3
    for choice in ({}, {"token": entry.token}):
        assert bench.queue.note("job", "Zero again.", **choice).fingerprint == entry.fingerprint


def test_a_job_that_ends_while_the_store_is_listed_keeps_its_skipped_units(lz, monkeypatch):
    bench = Bench(lz, lambda job: len(job.map("s", poisoned, [1], on_poison="skip")))
    names = bench.store.names

    def list_and_then_run(folder, **page):
        monkeypatch.undo()
        found = names(folder, **page)
        bench.run()
        return found

    monkeypatch.setattr(bench.store, "names", list_and_then_run)
    assert [(entry.unit, entry.status) for entry in bench.queue.list()] == [(1, "skipped")]
