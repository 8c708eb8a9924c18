"""The signs, in real logs, of checkpoints that do not do their job."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from lazaretto.errors import CorruptLog
from lazaretto.model import events as ev
from lazaretto.model.records import Record
from lazaretto.quarantine.doctor import Finding, fine
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log import Log
from lazaretto.storage.naming import short_hash
from lazaretto.tasks.masking import Masker

# Less than this, before a resume's first unit, is start-up and not the job's work.
_NOTICEABLE_SECONDS = 1.0
_CRASHES = ("signal", "exit", "out_of_memory", "timeout", "worker_lost")
_SIGNS = {
    "resumes_from_zero": (
        "No resume started from zero.",
        "Put the work into job.map, job.step or job.loop, under names that are the same on every "
        "run. `lazaretto drill` shows whether that has worked.",
    ),
    "costly_resumes": (
        "No resume cost nearly as much as the work before it.",
        "Move slow code that lies between stages into a step, and use a source that can seek.",
    ),
    "repeated_crashes": (
        "No unit has crashed again and again.",
        "See `lazaretto quarantine show ID` or `lazaretto log ID`, and replay the unit.",
    ),
    "never_resumed": (
        "Every task that writes checkpoints has resumed from one, or passed a drill.",
        "Prove that it can: lazaretto drill TASK ARG...",
    ),
}


def drill_key(task: str) -> str:
    """Where it is noted that a drill of `task` has passed."""
    return f"drilled/{short_hash(task)}"


@dataclass
class _Run:
    claim: Record
    # Its checkpoints, as far as they were read, and its last record of any kind.
    saved: list[Record] = field(default_factory=list)
    end: Record | None = None

    def seconds_until(self, record: Record) -> float:
        return (record.at - self.claim.at).total_seconds()


def check_logs(catalog: Catalog, last: int) -> Iterator[Finding]:
    logs = heapq.nlargest(
        last, catalog.views(catalog.ids("jobs")), lambda log: str(log.state.created_at)
    )
    found: dict[str, dict[str, str]] = defaultdict(dict)
    saving, resumed = dict[str, str](), set()
    for log in logs:
        with suppress(CorruptLog):
            runs = _runs(log)
            for sign, detail in _signs(log, runs):
                found[sign].setdefault(log.state.public_id, detail)
            if any(run.saved for run in runs):
                saving[log.state.task] = log.state.public_id
            if (
                any(run.saved for run in runs[:-1])
                and log.state.public_id not in found["resumes_from_zero"]
            ):
                resumed.add(log.state.task)
    for task in sorted(saving.keys() - resumed):
        if catalog.store.get(drill_key(task)) is None:
            found["never_resumed"][saving[task]] = (
                f"{task} writes checkpoints, and nothing has resumed from one"
            )
    for sign, (all_well, advice) in _SIGNS.items():
        if not (jobs := found[sign]):
            yield fine(sign, f"{all_well} Jobs read: {len(logs)}.")
            continue
        shown = [f"{detail} (job {job_id})" for job_id, detail in [*jobs.items()][:3]]
        detail = "; ".join(shown + [f"and {len(jobs) - 3} more"] * (len(jobs) > 3)) + "."
        level = "warning" if sign == "never_resumed" else "problem"
        yield Finding.model_validate(
            {"check": sign, "level": level, "detail": detail, "advice": advice, "jobs": [*jobs]}
        )


def _runs(log: Log) -> list[_Run]:
    runs: list[_Run] = []
    for record in map(log.history.read, log.history.skim(1, log.state.seq)):
        if isinstance(record.event, ev.Claimed) and record.event.owner.pid:  # a fork's has none
            runs.append(_Run(record))
        elif runs and not runs[-1].end and not isinstance(record.event, ev.Intent | ev.Spawned):
            if isinstance(record.event, ev.Checkpoint):
                runs[-1].saved.append(record)
            else:
                runs[-1].end = record
    return runs


def _signs(log: Log, runs: list[_Run]) -> Iterator[tuple[str, str]]:
    task, worked, unfinished = log.state.task, 0.0, dict[str, bool]()
    crashes = Counter[str]()
    for number, run in enumerate(runs):
        ended = run.end.event if run.end else None
        parts = [
            part
            for record in run.saved
            if isinstance(record.event, ev.Checkpoint)
            for part in record.event.parts
        ]
        if number and (
            first := run.saved[0] if run.saved else run.end if isinstance(ended, ev.Ended) else None
        ):
            own = first.event.parts if isinstance(first.event, ev.Checkpoint) else []
            idle = run.seconds_until(first) - sum(part.ms for part in own) / 1000
            slow = idle > _NOTICEABLE_SECONDS and not any(part.copied for part in own)
            left = {name for name, open_ in unfinished.items() if open_} - {
                part.stage for part in parts
            }
            raised = log.state.last_raised
            if not unfinished and (slow or not own) and _was_cut_short(runs[number - 1]):
                yield "resumes_from_zero", f"{task} had saved nothing, and did it all again"
            elif (
                left and isinstance(ended, ev.Ended) and ended.outcome == "succeeded" and not raised
            ):
                yield "resumes_from_zero", f'{task} never came back to its stage "{min(left)}"'
            if slow and idle > worked / 2:
                yield (
                    "costly_resumes",
                    f"{task} took {idle:.1f} s to get back to work after {worked:.1f} s of it",
                )
        unfinished |= {part.stage: not part.sealed for part in parts}
        worked += run.seconds_until(run.saved[-1]) if run.saved else 0
        if isinstance(ended, ev.Failure) and ended.cause in _CRASHES:
            crashes[ended.place.id] += 1
            if crashes[ended.place.id] == 2:
                yield (
                    "repeated_crashes",
                    f"{task} crashed more than once at {Masker().text(str(ended.place))}",
                )


def _was_cut_short(run: _Run) -> bool:
    event = run.end.event if run.end else None
    return isinstance(event, ev.Failure) or (
        isinstance(event, ev.Released) and (event.died or event.lost)
    )
