"""What an operator is told of a redo before it starts."""

from collections.abc import Iterator
from typing import Literal

from lazaretto.model.redo_plan import RedoPlan
from lazaretto.model.summary import Derived
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.original import History, OldStage

Treatment = Literal["copied", "copied_if_unchanged", "run_again", "asked_again", "not_run_twice"]


class RedoStage(Derived):
    """What a redo would do in one stage.

    Attributes:
        name: the stage's name.
        units: how many units are chosen to run, with those of its child jobs. Those that never
            finished count too, as far as their number is known.
        usd: what the chosen units cost last time, in US dollars.
        others: what happens to the stage's other units: `"copied"`, `"copied_if_unchanged"`,
            `"run_again"`, `"asked_again"` for a review or a `wait_for`, or `"not_run_twice"` under
            `idempotent=False`, where a changed input parks the redo.
        other_units: how many other units it has.
        other_usd: what those cost last time.
        is_unfinished: whether the original ended before it had finished this stage.
        unsure: how many chosen units may already have had an effect that is not idempotent. The
            redo is parked at those, for you to decide.
    """

    name: str
    units: int
    usd: float
    others: Treatment
    other_units: int
    other_usd: float
    is_unfinished: bool
    unsure: int


class RedoPreview(Derived):
    """What a redo would run, as `Jobs.preview_redo` returns it.

    Attributes:
        job_id: the original job's id.
        units: how many units are chosen to run, in all stages.
        usd: what they cost last time, in US dollars.
        stages: the first stage that has chosen units, and those after it.
        later_stages: the names of the stages that may also run in full.
        goes_on: true if the original did not succeed. Stages that it never reached then run too.
        earlier_redos: the ids of earlier redos of the job. A new redo has none of their work.
    """

    job_id: str
    units: int
    usd: float
    stages: list[RedoStage]
    later_stages: list[str]
    goes_on: bool
    earlier_redos: list[str]


def preview(
    old: Log,
    plan: RedoPlan,
    stages: dict[str, OldStage],
    history: History,
    children: dict[str, list[RedoPreview]],
) -> RedoPreview:
    """`children` are the previews of the children that are redone too, by their stages."""
    raised = (each.place.stage for each in old.state.failed_places.values() if each.fate == "raise")
    ending = old.state.ending
    stopped_in = ending.stage if ending and ending.stage in history.failed_in else None
    found: list[RedoStage] = []
    redone: set[str] = set()
    job_used_redone = False
    for name in dict.fromkeys(filter(None, [*stages, *raised, stopped_in])):
        stage = stages.get(name) or OldStage(old, name)
        read = {*stage.made_from.read_by_job, *stage.made_from.read_by_units}
        job_used_redone |= bool(redone) and (stage.lacks_facts or not read.isdisjoint(redone))
        others = _treatment_of_others(stage, plan, redone, job_used_redone)
        described = _described(stage, plan, history, others, children.get(name, []))
        if name not in plan.raised and (found or described.units or described.is_unfinished):
            found.append(described)
            redone.add(name)
    return RedoPreview(
        job_id=old.state.id,
        units=sum(each.units for each in found),
        usd=round(sum(each.usd for each in found), 8),
        stages=found,
        later_stages=[each.name for each in found if each.others != "copied" and each.other_units],
        goes_on=old.state.name != "succeeded",
        earlier_redos=history.redos,
    )


def _described(
    stage: OldStage,
    plan: RedoPlan,
    history: History,
    others: Treatment,
    children: list[RedoPreview],
) -> RedoStage:
    name = stage.name
    paid = {key: usd for (at, key), usd in history.unit_usd.items() if at == name}
    whole_usd = stage.totals.usd + stage.reused.usd
    settled = stage.done + len(stage.skipped)
    if plan.stage == name:
        units = settled
        usd = whole_usd
    else:
        keys = plan.keys.get(name, []) if plan.is_by_name else [*stage.skipped]
        keys = [*keys, *plan.to_complete(name)]
        shared_usd = max(0, whole_usd - sum(paid.values()))
        average = shared_usd / max(1, stage.done - history.saved_alone[name])
        units = len(keys)
        usd = sum(paid.get(key, 0) + (0 if key in stage.skipped else average) for key in keys)
    left = 0 if stage.state.sealed else max(0, (stage.state.total or settled + 1) - settled)
    return RedoStage(
        name=name,
        units=units + left + sum(child.units for child in children),
        usd=round(usd + sum(child.usd for child in children), 8),
        others=others,
        other_units=max(0, settled - units - len(children)),
        other_usd=round(max(0, whole_usd - usd), 8),
        is_unfinished=not stage.state.sealed,
        unsure=0 if plan.is_by_name else _unsure(stage, plan),
    )


def _unsure(stage: OldStage, plan: RedoPlan) -> int:
    units = map(stage.unit, plan.unsure.get(stage.name, ()))
    return sum(not (unit and unit.outcome == "done") for unit in units)


def _treatment_of_others(
    stage: OldStage, plan: RedoPlan, redone: set[str], job_used_redone: bool
) -> Treatment:
    if not redone:
        return "copied"
    if stage.name in plan.once:
        return "not_run_twice"
    is_direct = stage.cursor.source.removeprefix("outputs of ") in redone
    if (is_direct or stage.cursor.source == "children") and not job_used_redone:
        return "copied_if_unchanged"
    return "asked_again" if stage.state.kind == "wait" or _is_review(stage) else "run_again"


def _is_review(stage: OldStage) -> bool:
    """Its checkpoint is that of a step. The records before it have its question."""
    if stage.state.kind != "step":
        return False
    log = stage.log
    records = log.reader.scan(log.state, max(1, stage.state.first - 20), stage.state.first)
    waits = (getattr(record.event, "wait", None) for record in records)
    return any(wait and wait.review == stage.name for wait in waits)


_OTHERS = {
    "copied_if_unchanged": "runs only its new units and those whose item was redone. It runs in "
    "full if a step before it returns another value",
    "run_again": "runs again in full",
    "asked_again": "waits for its answer again",
    "not_run_twice": "is not idempotent: new units run, and one that has changed parks the redo",
}


def sentences(found: RedoPreview) -> Iterator[str]:
    cost = f", which cost ${found.usd:.4f} last time" if found.usd else ""
    yield f"A redo of job {found.job_id} runs {_units(found.units)}{cost}."
    for stage in found.stages[:30]:
        if stage.units:
            kept = f", and keeps {stage.other_units}" if stage.others == "copied" else ""
            unfinished = " It is unfinished, and goes on to its end." * stage.is_unfinished
            yield f'Stage "{stage.name}" runs {_units(stage.units)}{kept}.{unfinished}'
        if stage.unsure:
            yield (
                f'In stage "{stage.name}", {_units(stage.unsure)} may have had an effect that is '
                "not idempotent. The redo parks there, for you to decide."
            )
        if stage.name in found.later_stages:
            cost = f" and ${stage.other_usd:.4f}" if stage.other_usd else ""
            last_time = f"{_units(stage.other_units)}{cost} last time"
            yield f'Later stage "{stage.name}" ({last_time}) {_OTHERS[stage.others]}.'
    if len(found.stages) > 30:
        yield f"{len(found.stages) - 30} more stages follow. --json lists them."
    if found.goes_on:
        yield "Any stage that the job had not reached runs too."
    if found.earlier_redos:
        yield (
            f"It has been redone before, as job {', '.join(found.earlier_redos[:5])}. This redo "
            "has nothing of that work: to build on it, redo that job."
        )


def _units(count: int) -> str:
    return f"{count} unit{'s' * (count != 1)}"
