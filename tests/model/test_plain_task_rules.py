"""What becomes of a plain task's log, by the records in it."""

from datetime import UTC, datetime, timedelta

import pytest

from lazaretto.errors import ConfigError
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.records import Record
from lazaretto.model.state import JobState
from lazaretto.settings import resolve

AT = datetime(2027, 1, 1, tzinfo=UTC)


def failure(cause="signal", told="nobody", run=""):
    return rules.task_failure("t", cause, ev.Evidence(detail="x"), told=told, run=run)


def action(verb):
    return ev.Action(action=verb, who="ann", place=rules.TASK)


STEPS = {
    "crash": lambda state: rules.counted_crash(state, failure(run="r")),
    "loss": lambda state: rules.counted_crash(state, failure("worker_lost")),
    "fail": lambda state: failure("exception", "all"),
    "run": lambda state: rules.ran_after_all(state, "other", AT),
    "same run": lambda state: rules.ran_after_all(state, "r", AT),
    "earlier run": lambda state: rules.ran_after_all(state, "other", AT - timedelta(seconds=1)),
    "long run lost": lambda state: failure("worker_lost", run="long-lost"),
    "long run over": lambda state: rules.ran_after_all(state, "long", AT, "long-lost"),
    "begin": lambda state: rules.begin_sending(),
    "done": rules.handed_over,
    "time up": lambda state: rules.time_is_up(state, state.since),
    "retry": lambda state: action("retry"),
    "dismiss": lambda state: action("dismiss"),
    "cancel": lambda state: action("cancel"),
}


def after(steps):
    state = JobState(id="log")
    for step in steps.split(", "):
        if event := STEPS[step](state):
            if not state.seq:
                message = ev.TaskMessage(task_id="id", whole=ev.Stored())
                event = ev.Created(id="log", task="t", message=message, failure=event)
            state.apply(Record(seq=state.seq + 1, at=AT, by="", writer="", event=event), "")
    return state


@pytest.mark.parametrize(
    ("steps", "phase", "name", "is_held"),
    [
        ("crash, crash", "waiting", "waiting", False),
        ("crash, loss, crash", "quarantined", "quarantined", True),
        ("crash, crash, run, crash, crash", "waiting", "waiting", False),
        ("crash, crash, long run over, crash", "quarantined", "quarantined", True),
        ("long run lost, long run over", "finished", "released", False),
        ("crash, time up", "finished", "released", False),
        ("crash, fail", "quarantined", "quarantined", False),
        ("crash, crash, crash, run", "finished", "released", False),
        ("crash, crash, crash, same run", "quarantined", "quarantined", True),
        ("crash, crash, crash, earlier run", "quarantined", "quarantined", True),
        ("crash, crash, crash, retry, begin, done, crash, crash", "waiting", "waiting", False),
        ("crash, crash, crash, dismiss", "queued", "failed", False),
        ("crash, crash, crash, cancel, begin, time up", "finished", "cancelled", False),
        ("fail, run", "quarantined", "quarantined", False),
        ("fail, dismiss", "finished", "failed", False),
        ("fail, dismiss, fail", "quarantined", "quarantined", False),
        ("fail, retry, begin, time up", "quarantined", "quarantined", False),
        ("fail, retry, begin, crash, crash, crash", "quarantined", "quarantined", True),
    ],
)
def test_where_a_task_stands(steps, phase, name, is_held):
    state = after(steps)
    assert (state.phase, state.name, state.is_held) == (phase, name, is_held)
    assert bool(state.parked) == (phase == "quarantined")
    assert (rules.objection(state, action("retry")) is None) == (phase == "quarantined")


@pytest.mark.parametrize(
    ("steps", "is_alone"), [("loss", False), ("loss, loss", True), ("crash, crash", False)]
)
def test_only_a_last_run_after_a_lost_worker_is_alone(steps, is_alone):
    assert rules.is_last_run(after(steps)) == is_alone


@pytest.mark.parametrize(
    ("given", "watched"),
    [
        ("true", ["billing.pay", "mail.send"]),
        ("1", ["billing.pay", "mail.send"]),
        ("False", []),
        ("", []),
        ("billing.*", ["billing.pay"]),
        (" billing.* , mail.send,", ["billing.pay", "mail.send"]),
        (True, ["billing.pay", "mail.send"]),
        (False, []),
        (["mail.*"], ["mail.send"]),
    ],
)
def test_the_setting_takes_a_yes_or_patterns(given, watched, monkeypatch):
    is_text = isinstance(given, str)
    monkeypatch.setenv("LAZARETTO_QUARANTINE_TASKS", given if is_text else "billing.*")
    settings = resolve({} if is_text else {"quarantine_tasks": given}, {})
    assert [*filter(settings.watches, ["billing.pay", "mail.send"])] == watched


def test_the_setting_refuses_anything_else():
    with pytest.raises(ConfigError, match="quarantine_tasks"):
        resolve({"quarantine_tasks": [len]}, {})
