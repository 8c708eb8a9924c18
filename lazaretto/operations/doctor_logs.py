"""The signs, in real logs, of checkpoints that do not do their job."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from lazaretto.dispatch.channel import Channel
from lazaretto.errors import CorruptLog
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model.records import Record
from lazaretto.operations.doctor import Finding, fine
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import short_hash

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
        "Move slow code between stages into a step, and read large inputs with lazaretto.sources.",
    ),
    "repeated_crashes": (
        "No unit has crashed again and again.",
        "See `lazaretto quarantine show ID` or `lazaretto log ID`, and replay the unit.",
    ),
    "never_resumed": (
        "Every task that writes checkpoints has resumed from one, or passed a drill.",
        "Check that it can resume: lazaretto drill TASK ARG...",
    ),
}


def drill_key(task: str) -> str:
    """Where it is noted that a drill of `task` has passed."""
    return f"drilled/{short_hash(task)}"


@dataclass
class _Run:
    """One run of a job on a worker, as its log has it."""

    claim: Record
    # Its checkpoints, as far as they were read, and its last record of any kind.
    saved: list[Record] = field(default_factory=list)
    end: Record | None = None
    saved_inside: bool = False

    @property
    def parts(self) -> list[ev.Checkpoint]:
        return [part for record in self.saved for part in _parts_in(record)]

    def seconds_of_catching_up(self) -> float | None:
        """The time before its first unit, or before its end if it had none."""
        ended = self.end if self.end and isinstance(self.end.event, ev.Ended) else None
        if not (first := self.saved[0] if self.saved else ended):
            return None
        if any(part.copied or part.reused.jobs or part.inputs for part in _parts_in(first)):
            return 0
        return self.seconds_until(first) - sum(p.ms + p.setup_ms for p in _parts_in(first)) / 1000

    def seconds_until(self, record: Record) -> float:
        return (record.at - self.claim.at).total_seconds()


def _parts_in(record: Record) -> list[ev.Checkpoint]:
    return record.event.parts if isinstance(record.event, ev.Checkpoint) else []


def check_logs(catalog: Catalog, channel: Channel, last: int) -> Iterator[Finding]:
    ids = catalog.ids("jobs")
    # The index knows the newest, unless Redis has lately been emptied.
    if (index := channel.whole_index()) and len(known := [*index.live(), *index.recent()]) >= last:
        ids = (job.id for job in heapq.nlargest(last, known, lambda job: str(job.created_at)))
    logs = heapq.nlargest(last, catalog.views(ids), lambda log: str(log.state.created_at))
    found: dict[str, dict[str, str]] = defaultdict(dict)
    saving = dict[str, str]()
    resumed = set()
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
    for record in map(log.reader.read, log.reader.skim(1, log.state.seq)):
        if isinstance(record.event, ev.Claimed) and record.event.owner.pid:  # a fork's has none
            runs.append(_Run(record))
        elif runs and not runs[-1].end and not isinstance(record.event, ev.Intent | ev.Spawned):
            if isinstance(record.event, ev.Inner):
                runs[-1].saved_inside = True
            elif not isinstance(record.event, ev.Checkpoint):
                runs[-1].end = record
            elif not all(part.only_in_place for part in record.event.parts):
                runs[-1].saved.append(record)
    return runs


def _signs(log: Log, runs: list[_Run]) -> Iterator[tuple[str, str]]:
    task = log.state.task
    worked = 0.0
    sealed = dict[str, bool]()
    for before, run in pairwise(runs):
        sealed |= {part.stage: part.sealed for part in before.parts}
        worked += before.seconds_until(before.saved[-1]) if before.saved else 0
        # It went on inside a unit, whose time before its checkpoint is no catching up.
        if (
            before.saved_inside
            or run.saved_inside
            or (idle := run.seconds_of_catching_up()) is None
        ):
            continue
        slow = idle > _NOTICEABLE_SECONDS
        left = {name for name in sealed if not sealed[name]} - {part.stage for part in run.parts}
        if not sealed and (slow or not run.saved) and _was_cut_short(before):
            yield "resumes_from_zero", f"{task} had saved nothing, and did it all again"
        elif (
            left and run is runs[-1] and log.state.name == "succeeded" and not log.state.last_raised
        ):
            yield "resumes_from_zero", f'{task} never came back to its stage "{min(left)}"'
        if slow and idle > worked / 2:
            yield "costly_resumes", f"{task} took {idle:.1f} s to go on from {worked:.1f} s of work"
    endings = (run.end.event for run in runs if run.end)
    crashes = [
        each.place for each in endings if isinstance(each, ev.Failure) and each.cause in _CRASHES
    ]
    times = Counter(place.id for place in crashes)
    for place in (Masker().text(str(place)) for place in crashes if times[place.id] > 1):
        yield "repeated_crashes", f"{task} crashed more than once at {place}"


def _was_cut_short(run: _Run) -> bool:
    event = run.end.event if run.end else None
    if isinstance(event, ev.Failure):
        return event.verdict != "raise"
    return isinstance(event, ev.Requeued) and (event.died or event.lost)
