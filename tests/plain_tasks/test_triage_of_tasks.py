"""The entry of a plain task is triaged as a job's is."""

import json

import pytest
from servers import wait_for

from lazaretto.errors import Refused, UnknownJob
from lazaretto.operations.upkeep.metrics import Metrics


def test_the_command_line_groups_notes_replays_exports_patches_and_dismisses(tasks):
    tasks.start_worker()
    first, second, third = (tasks.watched.retrying.delay("value_error", n) for n in (1, 2, 3))
    crashed = tasks.watched.early.delay(action="segfault")
    wait_for(lambda: len(tasks.listed()) == 4)
    groups = tasks.json("quarantine", "list", "--group")
    assert sorted((g["task"], g["count"]) for g in groups) == [
        ("watched.early", 1),
        ("watched.retrying", 3),
    ]
    [found] = tasks.json("quarantine", "list", "--search", f"retrying {first.id[:13]}")
    assert found["job_id"] == first.id
    tasks.cli("quarantine", "note", first.id[:8], "ask billing")
    shown = tasks.cli("quarantine", "show", second.id).output
    assert all(part in shown for part in ("ask billing", '["value_error", 2]', "--set args.0="))
    assert "failed 3 times" in shown
    assert "/celery/" not in shown

    replayed = tasks.json("quarantine", "replay", crashed.id, own_process=True, expect=1)
    assert (replayed["cause"], "ctypes.string_at(0)" in replayed["stack"]) == ("signal", True)
    debugged = tasks.cli_process(
        "quarantine", "replay", first.id, "--pdb", typed="p action, value\nc\n", expect=1
    )
    assert "('value_error', 1)" in debugged.stdout
    assert "ValueError: bad input" in debugged.stdout
    assert len(tasks.runs(first)) == 3 + 1
    tasks.cli_process("quarantine", "export", first.id, "case")
    exported = json.loads((tasks.folder / "case/input.json").read_text())
    assert exported == {"args": ["value_error", 1], "kwargs": {}}
    assert "ValueError: bad input" in tasks.run_exported_test("case").stdout

    for wrong in ("args.5=1", "kwargs.nothing=1", "arg.0=1", "args=3"):
        refused = tasks.cli("quarantine", "patch", first.id, "--set", wrong, expect=1)
        assert "refused" in refused.output
    assert "args.1: 1 → 7" in tasks.cli("quarantine", "patch", first.id, "--set", "args.1=7").output
    tasks.cli("quarantine", "patch", second.id, "--input", '{"kwargs": {"value": "b"}}')
    tasks.cli("quarantine", "patch", crashed.id, "--set", "kwargs.value=7")
    assert [*map(tasks.result, (first, second, crashed))] == [7, "b", 7]
    assert "not in quarantine" in tasks.cli("quarantine", "retry", first.id, expect=1).output

    for command in (["pause"], ["redo"], ["fork", "--stage", "a"], ["quarantine", "skip"]):
        assert "plain task" in tasks.cli(*command, third.id, expect=1).output
    assert tasks.json("cancel", "--all", "--yes") == []
    tasks.cli("quarantine", "dismiss", "--task", "watched.retrying", "--yes")
    assert (tasks.listed(), third.state) == ([], "FAILURE")
    tasks.set("fixed")
    assert tasks.run_exported_test("case").returncode == 0


def test_secrets_stay_masked_and_are_still_sent(tasks):
    tasks.start_worker()
    login = tasks.shop.login.apply_async(("ann", "hunter22"), headers={"api_key": "k-123456"})
    card = tasks.watched.early.apply_async(("value_error", "4111-22"), argsrepr="(<hidden>)")
    assert tasks.entry(login).input == {"args": ["ann", "***"], "kwargs": {}}
    assert tasks.entry(card).input["args"] == "(<hidden>)"
    with pytest.raises(Refused, match="masked"):
        tasks.quarantine.patch(login.id, {"args": ["bob", "***"]})
    tasks.quarantine.patch(login.id, {"args.0": "bob"}, partial=True)
    log = tasks.entry(card).task_log
    wait_for(lambda: "bob may not" in "".join(each.detail for each in tasks.quarantine.list()))
    ids = [login.id, card.id, log, *tasks.dispatcher.catalog.ids("jobs")]
    shown = [tasks.cli(verb, each, "--json").output for each in ids for verb in ("show", "log")]
    shown += [tasks.cli("quarantine", "show", each.id).output for each in (login, card)]
    assert not [secret for secret in ("hunter22", "k-123456", "4111-22") if secret in str(shown)]
    assert '"whole"' not in str(shown)
    assert "bob may not log in with hunter22" in str(tasks.shop.app.AsyncResult(login.id).result)


def test_metrics_a_rebuild_and_retention_cover_tasks(tasks):
    tasks.start_worker()
    kept, gone = (tasks.watched.early.delay("value_error", n) for n in (1, 2))
    wait_for(lambda: len(tasks.listed()) == 2)
    (metrics := Metrics()).refresh(tasks.lz._client.channel)
    samples = {(s.name, *s.labels.values()): s.value for m in metrics.collect() for s in m.samples}
    assert samples["lazaretto_quarantine_depth",] == 2
    assert samples["lazaretto_failures_total", "watched.early", "exception"] == 2
    assert samples["lazaretto_jobs", "quarantined"] == 0

    tasks.redis.client.flushall()
    wait_for(tasks.dispatcher.rebuild.complete)
    assert tasks.listed() == sorted([kept.id, gone.id])
    assert kept.state == "PENDING"  # A dead letter's state is Celery's alone.

    tasks.quarantine.dismiss(gone.id)
    collected = tasks.json("gc", "--older-than", "0s")
    assert (len(collected["deleted"]), tasks.listed()) == (1, [kept.id])
    with pytest.raises(UnknownJob):
        tasks.quarantine.show(gone.id)
    assert not tasks.dispatcher.catalog.store.names(f"logs/{collected['deleted'][0]}/records")
    tasks.watched.early.apply_async(("value_error", 2), task_id=gone.id)
    assert tasks.entry(gone).attempts == 1
