"""A new job that runs only the chosen units of an ended one, and what depends on them.

This makes its first record. `tasks/redo/` has what a worker then does with it.
"""

import uuid
from collections.abc import Sequence

from lazaretto import shared_clock
from lazaretto.dispatch.message import routing_of
from lazaretto.errors import CorruptLog, Refused, Rejected
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.redo_plan import RedoPlan
from lazaretto.operations.forks import raised_before
from lazaretto.operations.redo_history import History
from lazaretto.operations.redo_preview import RedoPreview, preview
from lazaretto.quarantine.actions import Actions
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions
from lazaretto.tasks.redo.original import OldStage


class PlannedRedo:
    """A redo that has been checked and not yet started. Making one may raise `Refused`."""

    def __init__(self, old: Log, stage: str | None, keys: Sequence[str]) -> None:
        _check_has_ended(old)
        self._old = old
        self._stages = {name: OldStage(old, name) for name in old.state.stages}
        try:
            self._history = History(old)
            named = self._named_units(stage, [keys] if isinstance(keys, str) else keys)
            first = next((name for name in self._stages if name == stage or name in named), stage)
            self._raised = [*raised_before(old, first)] if first else []
            self._plan = self._make_plan(None if named else stage, named)
        except (CorruptLog, Rejected) as error:
            raise Refused(f"Job {old.state.id} cannot be redone. {error}") from None

    def _named_units(self, stage: str | None, keys: Sequence[str]) -> dict[str, list[str]]:
        state = self._old.state
        reached = {*self._stages, *self._history.failed_in}
        if stage is not None and stage not in reached:
            known = ", ".join([*self._stages][:20]) or "none"
            raise Refused(f'Job {state.id} has not reached a stage "{stage}". Its stages: {known}.')
        named: dict[str, list[str]] = {}
        for key in dict.fromkeys(map(str, keys)):
            named.setdefault(self._stage_with(key, stage), []).append(key)
        return named

    def _stage_with(self, key: str, stage: str | None) -> str:
        job = f"Job {self._old.state.id}"
        stages = [each for name, each in self._stages.items() if stage in (None, name)]
        found = [each for each in stages if (stage or each.state.kind == "map") and each.unit(key)]
        if not found:
            where = f' in stage "{stage}"' if stage else ""
            raise Refused(
                f"{job} has no finished or skipped unit with the key {key!r}{where}. `lazaretto "
                "outputs` lists the keys."
            )
        # A map that is fed by another's outputs has the same keys, and follows from it.
        fed_by_these = {f"outputs of {each.name}" for each in found}
        first, *others = (each for each in found if each.cursor.source not in fed_by_these)
        if others:
            names = ", ".join(each.name for each in (first, *others))
            raise Refused(f"{job} has the key {key!r} in the stages {names}. Add --stage.")
        if first.state.kind == "loop" or first.cursor.source == "children":
            raise Refused(
                f'The units of stage "{first.name}" cannot be redone one by one. Leave out --key, '
                "or use `fork`."
            )
        return first.name

    def _make_plan(self, stage: str | None, named: dict[str, list[str]]) -> RedoPlan:
        state = self._old.state
        history = self._history
        before = history.earlier_plan
        for name, count in before.reached.items() if before and state.name != "succeeded" else ():
            own = self._stages.get(name)
            if state.redo and not (
                own and (own.state.sealed or own.done + len(own.skipped) >= count)
            ):
                raise Refused(
                    f"Job {state.id} is a redo that ended before it had taken over all of stage "
                    f'"{name}". Redo job {state.redo.id} instead.'
                )
        has_failures = state.last_raised or any(each.skipped for each in self._stages.values())
        if state.name == "succeeded" and not (stage or named or has_failures):
            children = ", ".join(history.skipping_children[:10])
            hint = f" But these children have: {children}. Redo those." if children else ""
            raise Refused(
                f"Job {state.id} has skipped nothing, and no --stage or --key is given.{hint}"
            )
        return RedoPlan(
            keys=named,
            stage=stage,
            first_job=before.first_job if before else state.id,
            restarts=before.restarts if before else state.restarts,
            patches=before.patches if before else history.patches,
            once=sorted(history.once),
            unsure={name: sorted(keys) for name, keys in history.unsure.items() if keys},
            raised=[each.place.stage or "" for each in self._raised],
            reached={name: each.done for name, each in self._stages.items() if each.done},
        )

    def preview(self) -> RedoPreview:
        return preview(self._old, self._plan, self._stages, self._history)

    def start(self, actions: Actions, definitions: Definitions, *, who: str, why: str) -> str:
        """Returns the new job's id."""
        old = self._old
        first = old.created()
        new = Log(old.reader.store, str(uuid.uuid4()), who, definitions.version_of(first.task))
        call = first.call.model_copy(update={"options": routing_of(first, old.state.queue)})
        plan = new.reader.values.keep(self._plan.model_dump(exclude_defaults=True))
        redo = ev.Redo(id=old.state.id, plan=plan)
        queue = old.state.queue
        new.append(
            ev.Created(id=new.state.id, task=first.task, call=call, queue=queue, why=why, redo=redo)
        )
        unstarted = new.state.model_copy()
        for failure in self._raised:
            new.append(failure)
        # It has no markers yet, so nothing runs a redo that its original does not name.
        old.reader.add_redo(new.state.id)
        if _is_going(old.reader):
            old.reader.remove_redo(new.state.id)
            new.reader.erase()
            raise Refused(f"Job {old.state.id} cannot be redone, because it is being deleted.")
        actions.start(new, unstarted)
        return new.state.id


def _is_going(reader: LogReader) -> bool:
    """The other half of `Collector._close_to_redos`. A notice stays until there is a tombstone."""
    notices = reader.deletion_notices()
    return rules.is_being_deleted(notices, shared_clock.now()) or reader.is_deleted()


def _check_has_ended(old: Log) -> None:
    state = old.state
    if state.is_shard:
        raise Refused(f"Job {state.id} is a shard. Redo job {state.public_id}.")
    if not state.ending or state.name == "quarantined":
        hint = "Release it with `quarantine retry`" if state.parked else "Wait until it ends"
        raise Refused(f"Job {state.id} is {state.name}, and has not ended. {hint}, or cancel it.")
