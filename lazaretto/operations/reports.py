"""What operators are told about jobs: the same in Python, the CLI's JSON and Flower's."""

from datetime import datetime
from typing import Any, Literal

from lazaretto.model.state import State
from lazaretto.model.summary import Derived, Progress, QuarantineEntry, Running

# Of a result, so many characters are shown beside the rest of its job.
LONGEST_SHOWN = 2000


class JobRow(Derived):
    """One job in a list."""

    id: str
    task: str
    state: State
    units_done: int
    result: Any = None
    skipped: int
    progress: Progress
    created_at: datetime | None
    updated_at: datetime | None
    # Masked and shortened, like all evidence. Only `show` and the command line's list have them.
    args: Any = None
    kwargs: Any = None


class StageReport(Derived):
    """One stage of a `JobReport`."""

    name: str
    done: int
    total: int | None
    finished: bool
    skipped: list[str]
    # Its shards, or its child jobs.
    children: list[str]
    # What to know of its source, such as an encoding that was guessed.
    notice: str = ""
    # Its units that took another job's output, those jobs, and what the units had cost there.
    reused: int = 0
    reused_from: list[str] = []
    usd_saved: float = 0
    seconds_saved: float = 0
    # From the end of the stage before it, with all waits; and what its attempts have cost.
    seconds: float | None = None
    usd: float = 0


class Request(Derived):
    """An action that was accepted while the job ran. One that is done is only in the log."""

    status: Literal["pending", "refused"]
    action: str
    who: str
    why: str
    stage: str | None
    unit: int | None
    # Why it was refused.
    detail: str = ""


class JobReport(JobRow):
    """What `Jobs.show` returns."""

    # Why it waits, is not moving, failed or was cancelled.
    why: str
    worker: str | None
    queue: str | None
    # The last record that this takes in.
    seq: int
    stages: list[StageReport]
    finished_stages: list[str]
    current_stage: str | None
    last_output: Any
    forked_from: str | None
    quarantine: list[QuarantineEntry]
    usd: float
    parent: str | None
    # Whether it or the jobs that it waits for can go no further without triage.
    stuck: bool
    # All that are pending, and the last few that were refused.
    requests: list[Request] = []
    # When its sleep, its backoff or another wait with a limit is over.
    until: datetime | None = None
    redo_of: str | None = None
    redone_by: list[str] = []
    # Those of all its stages.
    reused: int = 0
    usd_saved: float = 0
    # Of the current stage, over the last minute or so. None unless it is moving.
    units_per_second: float | None = None
    seconds_left: float | None = None
    # Longest first, for each of its runs.
    running: list[Running] = []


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
