"""What a drill's trace shows."""

from itertools import pairwise
from typing import Any

from lazaretto.local.drill_worker import Seen
from lazaretto.model.summary import Derived

# Work outside any stage counts against a job from this many seconds, and this share of its units'.
_NOTICEABLE_SECONDS = 0.5
_NOTICEABLE_SHARE = 0.25


class DrillReport(Derived):
    """What `lazaretto drill` found.

    Attributes:
        passed: whether the drill found no problem.
        task: the name of the job's task.
        state: the state in which the job ended.
        result: what the job returned.
        stage: the stage in which the worker was killed.
        killed_at: the number of the unit in which it was killed.
        resumed_stage: the stage of the first unit that ran after the kill.
        resumed_at: that unit's number.
        redone: how many units had finished before the kill and ran again.
        resume_seconds: all the time that the job ran after the kill.
        remaining_seconds: the part of that time in units that were still to do.
        equals_clean_run: with `--compare`, whether a run without a kill gave the same result.
        problems: why the drill failed.
        remarks: anything else worth knowing.
    """

    passed: bool
    task: str
    state: str
    result: Any = None
    stage: str | None = None
    killed_at: int | None = None
    resumed_stage: str | None = None
    resumed_at: int | None = None
    redone: int = 0
    resume_seconds: float | None = None
    remaining_seconds: float | None = None
    equals_clean_run: bool | None = None
    problems: list[str]
    remarks: list[str] = []


def observe(trace: list[Seen], saved: set[str]) -> dict[str, Any]:
    """`saved` are the units that the log held when the worker was killed."""
    at = next((number for number, each in enumerate(trace) if each.what == "kill"), None)
    if at is None:
        if any(each.what == "start" for each in trace):
            return {
                "problems": ["The job never came to the unit that the worker was to be killed in."]
            }
        return {
            "problems": [
                "No unit ran, so nothing is checkpointed: a crash would lose all the work."
            ]
        }
    before = trace[:at]
    kill = trace[at]
    after = trace[at + 1 :]
    finished = {unit for each in before if each.what == "end" for unit in each.units}
    begun = {unit for each in (*before, kill) for unit in each.units}
    first = next((each for each in after if (each.what, each.log) == ("start", kill.log)), None)
    redone = finished & {unit for each in after if each.what == "start" for unit in each.units}
    problems = []
    remarks = []
    if not first:
        problems.append("No unit ran after the kill.")
    elif first.units[0] not in begun:
        problems.append(
            f'The resume began at stage "{first.stage}", unit {first.numbers[0]}, which is not '
            "where the job was. Stage names and keys must be the same on every run."
        )
    if redone & saved or (redone and not kill.shares_checkpoints):
        problems.append(f"{len(redone & saved or redone)} units ran again after their checkpoints.")
    elif redone:
        remarks.append(f"{len(redone)} units ran again, since they were to share a checkpoint.")
    if not saved and not kill.shares_checkpoints:
        problems.append("Nothing was checkpointed before the kill. Split the work into more units.")
    elif not saved:
        remarks.append("No checkpoint was due before the kill. A larger input would show more.")
    remaining = _time_in_units(after, finished)
    work = _time_in_units(before, set()) + remaining
    outside = sum(each.outside for each in after)
    skipping = sum(each.source for each in after[: after.index(first) + 1]) if first else 0
    if skipping > max(_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE * work):
        problems.append(
            f"The resume spent {skipping:.1f} s in the source before its first unit, against "
            f"{work:.1f} s in all the job's units. Move work out of a generator and into the unit, "
            "or use a source that can seek."
        )
    if outside > max(_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE * work):
        problems.append(
            f"The resume spent {outside:.1f} s outside any stage, against {work:.1f} s in all the "
            "job's units. A crash loses that work: move it into job.step or job.map."
        )
    return {
        "stage": kill.stage,
        "killed_at": kill.numbers[0],
        "resumed_stage": first and first.stage,
        "resumed_at": first and first.numbers[0],
        "redone": len(redone),
        "resume_seconds": round(_time_in_runs(after), 3),
        "remaining_seconds": round(remaining, 3),
        "problems": problems,
        "remarks": remarks,
    }


def _time_in_runs(trace: list[Seen]) -> float:
    return sum(
        _between(each, following)
        for each, following in pairwise(trace)
        if each.part not in ("idle", "delivery")
    )


def _between(line: Seen, following: Seen) -> float:
    return max(0, following.at - line.at - following.starved)


def _time_in_units(trace: list[Seen], but_for: set[str]) -> float:
    """The time during which any such unit was running."""
    seconds = 0.0
    running = set[str]()
    for each, following in pairwise(trace):
        if each.what == "start" and each.units[0] not in but_for:
            running.add(each.units[0])
        elif each.what == "end":
            running.discard(each.units[0])
        elif each.part == "idle":
            running.clear()
        seconds += _between(each, following) if running else 0
    return seconds
