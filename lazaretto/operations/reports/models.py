"""What operators are told about jobs: the same in Python, the CLI's JSON and Flower's."""

from datetime import datetime
from typing import Any, Literal

from lazaretto.errors import CorruptLog
from lazaretto.model.events import Stored
from lazaretto.model.forecast import Forecast
from lazaretto.model.records import untagged
from lazaretto.model.state import State
from lazaretto.model.summary import Derived, Progress, QuarantineEntry, Running, Summary
from lazaretto.storage.log.writer import Log

# Of a result, so many characters are shown beside the rest of its job.
LONGEST_SHOWN = 2000


class JobRow(Derived):
    """One job in a list.

    Attributes:
        id: the job's id, which is its Celery task id.
        task: the name of its task.
        state: `"queued"`, `"running"`, `"waiting"`, `"paused"`, `"quarantined"`, `"succeeded"`,
            `"failed"` or `"cancelled"`.
        units_done: how many units are done, in all stages.
        result: what the job returned, as JSON data. `Jobs.list` and `Jobs.show` fill it in.
        skipped: how many units were skipped, with those of its shards and child jobs.
        progress: how far its current stage has come.
        created_at: when it was created.
        updated_at: when its last record was written.
        args: its positional arguments, shortened and with secrets masked. `Jobs.show` and
            `lazaretto jobs` fill them in.
        kwargs: its keyword arguments, in the same way.
    """

    id: str
    task: str
    state: State
    units_done: int
    result: Any = None
    skipped: int
    progress: Progress
    created_at: datetime | None
    updated_at: datetime | None
    args: Any = None
    kwargs: Any = None


class StageReport(Derived):
    """One stage of a `JobReport`.

    Attributes:
        name: the stage's name.
        done: how many of its units are done.
        total: how many units it has, if that is known.
        finished: whether the whole stage is finished.
        skipped: the keys of its skipped units.
        skipped_by_children: how many more units its shards or child jobs have skipped. A shard's
            move into `skipped` when the stage ends.
        children: the ids of its shards or child jobs.
        notice: what operators should know of it, such as why nothing was reused.
        reused: how many units took their output from another job, and did not run.
        reused_from: the ids of those jobs.
        usd_saved: what the reused units had cost there, in US dollars.
        seconds_saved: how long they had taken there.
        seconds: the time since the stage before it ended, up to its own end. Waits are included.
        usd: what its attempts have spent, failed ones included.
    """

    name: str
    done: int
    total: int | None
    finished: bool
    skipped: list[str]
    skipped_by_children: int = 0
    children: list[str]
    notice: str = ""
    reused: int = 0
    reused_from: list[str] = []
    usd_saved: float = 0
    seconds_saved: float = 0
    seconds: float | None = None
    usd: float = 0


class Request(Derived):
    """An action on a running job that its worker has not carried out.

    Once it has been carried out, it is only in the job's log.

    Attributes:
        status: `"pending"`, or `"refused"` if the job no longer allowed it.
        action: its name, such as `"pause"` or `"retry"`.
        who: who asked for it.
        why: the reason that they gave.
        stage: the stage that it is for, if any.
        unit: the number of the unit that it is for, if any.
        detail: why it was refused.
    """

    status: Literal["pending", "refused"]
    action: str
    who: str
    why: str
    stage: str | None
    unit: int | None
    detail: str = ""


class JobReport(JobRow):
    """One job in full, as `Jobs.show` returns it. It has all the fields of `JobRow` too.

    Attributes:
        why: why the job is waiting, paused or not moving, or why it failed or was cancelled.
        worker: the worker that runs it, or ran it last.
        queue: its Celery queue.
        seq: the number of the last record that this report covers.
        stages: the stages that have stored anything.
        finished_stages: the names of those that are finished.
        current_stage: the name of the stage that the job is in.
        last_output: the latest stored output, shortened and with secrets masked.
        forked_from: the id of the original, if this job is a fork.
        quarantine: its entries in quarantine, with those of its shards and child jobs.
        usd: what it has spent, in US dollars, with its shards and child jobs.
        parent: the id of the job that started it, if it is a shard or a child job.
        stuck: whether it cannot go on until someone releases an entry from quarantine.
        requests: all pending requests, and the last few that were refused.
        until: when its sleep, its backoff or another timed wait ends.
        redo_of: the id of the original, if this job is a redo.
        redone_by: the ids of the redos of this job.
        reused: how many units took their output from another job, in all stages.
        usd_saved: what those units had cost there.
        units_per_second: the current stage's rate over the last few seconds, while it is moving.
        seconds_left: an estimate of the time until the current stage ends.
        ends_at: the time at which it ends by that estimate.
        limit_command: if a limit holds the job back, the arguments of the `lazaretto` command that
            changes it, such as `limits set openai --rate RATE`.
        running: the units that are running now. Those of each worker come longest first.
        forecast: while the job is paused after a pilot, what the whole stage will take.
    """

    why: str
    worker: str | None
    queue: str | None
    seq: int
    stages: list[StageReport]
    finished_stages: list[str]
    current_stage: str | None
    last_output: Any
    forked_from: str | None
    quarantine: list[QuarantineEntry]
    usd: float
    parent: str | None
    stuck: bool
    requests: list[Request] = []
    until: datetime | None = None
    redo_of: str | None = None
    redone_by: list[str] = []
    reused: int = 0
    usd_saved: float = 0
    units_per_second: float | None = None
    seconds_left: float | None = None
    ends_at: datetime | None = None
    limit_command: str = ""
    running: list[Running] = []
    forecast: Forecast | None = None


def row(summary: Summary, **more: Any) -> JobRow:
    """Return a job as lists show it. `more` adds to the summary's fields, or replaces them."""
    fields = vars(summary) | more
    return JobRow.model_validate(fields | {"units_done": fields["progress"].units_done})


def stored_value(log: Log, stored: Stored, seq: int) -> Any:
    """Return a value of record `seq` as JSON data or, if it is damaged, a text that says so."""
    try:
        return untagged(log.reader.values.read(stored, seq))
    except CorruptLog as damage:
        return f"({damage})"


def result_of(log: Log) -> Any:
    """Return a job's result as JSON data, or None if it has not ended."""
    ending = log.state.ending
    return stored_value(log, ending.result, log.state.progressed) if ending else None


def reuse_line(stage: StageReport) -> str:
    jobs = stage.reused_from
    origin = f"job {jobs[0]}" if len(jobs) == 1 else f"{len(jobs)} jobs"
    saved = saving(stage.usd_saved, stage.seconds_saved)
    return f'Stage "{stage.name}" reused {stage.reused} of its outputs from {origin}, {saved}.'


def saving(usd: float, seconds: float) -> str:
    return f"which saved {f'${usd:.4f} and ' if usd else ''}{seconds:,.1f} s"


def request_line(request: Request) -> str:
    stage = f' stage "{request.stage}"' if request.stage else ""
    unit = f", unit {request.unit}" if request.unit else ""
    detail = f". {request.detail}" if request.detail else ""
    return f"Request {request.status}: {request.action}{stage}{unit}, by {request.who}{detail}"
