"""A delegation in a redo: which children's results are copied, and which children are redone."""

from collections import defaultdict, deque
from typing import Any

from pydantic_core import from_json

from lazaretto.errors import Refused, Rejected, RetryLater
from lazaretto.model import events as ev
from lazaretto.model.redo_plan import OldChild
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.original import ancestry, children_of, digest_of_call
from lazaretto.tasks.earlier_work.redo import Redo
from lazaretto.tasks.earlier_work.redo_history import ANY_CHILD, has_units_to_redo
from lazaretto.tasks.earlier_work.redo_plan import PlannedRedo
from lazaretto.tasks.run.run import Run


def match_children(
    run: Run,
    redo: Redo,
    name: str,
    firsts: dict[int, ev.Created],
    items: Any,
    *,
    once: bool,
) -> dict[int, OldChild]:
    """Match new children, given by their units' numbers, with the original's by their arguments.

    Returns those whose results are copied, and takes them out of `firsts`. Any other that has a
    match becomes a redo of it. `items` are what the delegation was given.
    """
    if name not in redo.redone or redo.plan.stage == name or name in run.state.restarts:
        return {}
    old = redo.old_stage(name)
    once = once or name in redo.plan.once
    with redo.reading_original(name):
        children = children_of([*ancestry(old.log)], name)
        by_digest: dict[str, deque[OldChild]] = defaultdict(deque)
        for each in children:
            by_digest[each.digest].append(each)
        matches = {
            number: equal.popleft()
            for number, first in firsts.items()
            if (equal := by_digest.get(digest_of_call(first.call)))
        }
    may_repeat = any(by_digest.values()) or old.done > len(children)
    may_repeat = may_repeat or ANY_CHILD in redo.plan.unsure.get(name, ())
    if once and may_repeat and len(matches) < len(firsts):
        redo.ask(
            name,
            f"Its children are not idempotent. Some have run in job {old.log.state.id} or in "
            "another redo of that, perhaps on other arguments. `retry` runs those that are new.",
        )
    copies = {}
    # The units whose argument is an output that has run again.
    if (redone := redo.redone_items(items)) is not None:
        entries = enumerate(items._unwatched().read(None), 1)
        redone = {number for number, entry in entries if entry.cursor[1] in redone}
    with redo.reading_original(name):
        found = Catalog(run.log.reader.store).views(each.id for each in matches.values())
        logs = {log.state.id: log for log in found}
        for number, child in matches.items():
            log = logs.get(child.id)
            unit = old.unit(str(child.unit))
            again = not once and (redo.has_spread if redone is None else number in redone)
            is_chosen = log and name in redo.plan.children and has_units_to_redo(log)
            if unit and unit.outcome == "done" and not (again or is_chosen):
                copies[number] = child.model_copy(update={"output": from_json(unit.output)})
                del firsts[number]
            elif log:
                firsts[number] = _as_redo(firsts[number], log, again=again)
    return copies


def _as_redo(first: ev.Created, old: Log, *, again: bool) -> ev.Created:
    if not old.state.ending:
        raise RetryLater(f"job {old.state.id}, a child of the original, has not ended yet")
    refusal = None
    # A redo that was cut short has not taken over all of its own original.
    for log in ancestry(old):
        try:
            plan = PlannedRedo(log, None, (), of_child=True).plan
        except Refused as refused:
            refusal = refused
            continue
        log.reader.add_redo(first.id)
        data = plan.model_copy(update={"again": again}).model_dump(exclude_defaults=True)
        redo = ev.Redo(id=log.state.id, plan=ev.Stored(value=data))
        return first.model_copy(update={"redo": redo, "begun_in": log.state.begun_in})
    raise Rejected(str(refusal))
