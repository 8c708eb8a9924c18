"""Does what differs in the triage of a plain task: its patch, its replay and its warnings."""

from collections.abc import Callable
from typing import Any, NoReturn

from celery import Celery, Task
from celery.exceptions import Ignore, Retry

from lazaretto.dispatch.task_message import OpenMessage, stored_message, to_record
from lazaretto.errors import Refused, Rejected
from lazaretto.evidence import stacks
from lazaretto.evidence.masking import Masker
from lazaretto.formatting.text import as_text, counted
from lazaretto.model import events as ev
from lazaretto.model.position import Position
from lazaretto.model.summary import QuarantineEntry
from lazaretto.quarantine.dry_run import Replayed, debugged
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.units.operator_actions import patched, with_fields
from lazaretto.values.typed_numbers import as_typed

_SHAPE = 'A task\'s input is {"args": [...], "kwargs": {...}}, so a field is args.0 or kwargs.size.'


def patched_message(log: Log, app: Celery | None, patch: ev.Action) -> ev.TaskMessage:
    """Return a task's message as `patch` changes it. Raises `Refused` if that does not fit."""
    assert patch.data
    opened = OpenMessage.of(stored_message(log), app)
    old, data = (opened.call(),), as_typed(patch.data.value)
    paths = [*data] if isinstance(data, dict) else [""]
    if not {path.partition(".")[0] for path in paths} <= {"args", "kwargs"}:
        raise Refused(f"The patch is refused. {_SHAPE}")
    try:
        [new] = with_fields(old, data) if patch.partial else patched(lambda call: None, old, data)
    except Rejected as error:
        raise Refused(str(error)) from None
    call = {"args": [], "kwargs": {}} | new
    if not (isinstance(call["args"], list) and isinstance(call["kwargs"], dict)):
        raise Refused(f"The patch is refused. {_SHAPE}")
    try:
        task = app and app.tasks.get(log.state.task)
        if task and task.typing and hasattr(task, "__header__"):  # as `apply_async` checks
            task.__header__(*call["args"], **call["kwargs"])
        opened = opened.with_call(call)
    except Exception as error:
        raise Refused(f"The patch is refused: {Masker().text(str(error))}.") from None
    return to_record(opened.message, log.state.task_id, opened)


def cannot_undo(log: Log, entry: QuarantineEntry, verb: ev.Verb) -> str:
    """Say what an operator should know before an action on one task."""
    if verb == "dismiss":
        return (
            "" if entry.dead_letter else "Its caller still waits, and is told that it has failed."
        )
    said = []
    if entry.cause == "worker_lost":
        said.append("It may have had its effect before its worker was lost.")
    message = log.created().message if log.state.told == "all" else None
    if message and message.has_errbacks:
        said.append("Its errbacks have been called, and that cannot be undone.")
    if message and message.in_chord:
        said.append(
            "Its chord has counted it as failed, and that cannot be undone: the task runs again, "
            "and the chord's callback does not."
        )
    return " ".join(said)


def cannot_undo_for_many(entries: list[QuarantineEntry], verb: ev.Verb) -> str:
    """As `cannot_undo`, for a selection. It reads no log."""
    tasks = [entry for entry in entries if entry.task_log]
    failed = sum(entry.dead_letter for entry in tasks)
    if verb == "dismiss" and tasks:
        given_up = counted(len(tasks), "plain task is", "plain tasks are")
        return f"{given_up} given up. A caller that still waits is told of the failure."
    if verb in ("retry", "patch") and failed:
        return (
            f"Celery has already reported {counted(failed, 'task', 'tasks')} as failed. Errbacks "
            "stay called, and a chord that has counted a failure stays failed."
        )
    return ""


class TaskReplay:
    """Calls a plain task once, in a child process, with the request that its message gives.

    Nothing is retried, and no link, errback or result is sent.

    Attributes:
        call: its `args` and `kwargs`.
        seconds: its hard time limit.
    """

    def __init__(self, task: Task, log: Log, *, pdb: bool = False) -> None:
        opened = OpenMessage.of(stored_message(log), task.app)
        self.task = task
        self.pdb = pdb
        self.call = opened.call()
        self.on_position: Callable[[Position], object] = lambda position: None
        self._task_id = log.state.task_id
        self._request = request = opened.context()
        own = (request.timelimit or [None])[0]
        self.seconds = None if pdb else own or task.time_limit or task.app.conf.task_time_limit

    def perform(self) -> Replayed:
        task = self.task
        task.retry = _no_retry
        if self.pdb:
            task.run = debugged(task.run, stacks.task_function(task))
        options = {"task_id": self._task_id, "headers": self._request.headers, "throw": True}
        masker = Masker()
        masker.learn_job(self.call)
        try:
            output = task.apply(self.call["args"], self.call["kwargs"], **options).result
        except Refused as error:
            return Replayed(passed=False, detail=str(error))
        except BaseException as error:
            stack = stacks.of_traceback(stacks.of_exception(error, error).text, []).text
            stack = masker.text(stack, 10_000)
            detail = masker.text(f"It fails (exception): {type(error).__name__}: {error}", 1000)
            return Replayed(passed=False, detail=detail, cause="exception", stack=stack)
        if isinstance(output, Exception) and not isinstance(output, Ignore):
            return Replayed(passed=False, detail=masker.text(f"It gives up with {output!r}."))
        shown = masker.preview(output)
        detail = f"It passes now. The result: {as_text(shown)[:500]}"
        return Replayed(passed=True, detail=detail, output=shown)


def _no_retry(*args: Any, exc: BaseException | None = None, **options: Any) -> NoReturn:
    raise exc or Retry("It asks to be tried again later.")
