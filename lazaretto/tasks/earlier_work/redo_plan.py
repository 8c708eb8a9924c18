"""Checks and starts a redo: a new job that runs chosen units, and what depends on them."""

from collections.abc import Callable, Sequence

from lazaretto import shared_clock
from lazaretto.errors import CorruptLog, Refused, Rejected
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.redo_plan import RedoPlan
from lazaretto.model.state import JobState
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.fork import first_record, raised_before
from lazaretto.tasks.earlier_work.original import History, OldStage, children_to_redo
from lazaretto.tasks.earlier_work.redo_preview import RedoPreview, preview


class PlannedRedo:
    """A redo that has been checked and not yet started. Making one may raise `Refused`."""

    def __init__(
        self, old: Log, stage: str | None, keys: Sequence[str], *, of_child: bool = False
    ) -> None:
        """Plan a redo. One `of_child` is part of its parent's, and need have no units to run."""
        _check_has_ended(old)
        self.old = old
        self._stages = {name: OldStage(old, name) for name in old.state.stages}
        try:
            self._history = History(old)
            named = self._named_units(stage, [keys] if isinstance(keys, str) else keys)
            first = next((name for name in self._stages if name == stage or name in named), stage)
            self._raised = [*raised_before(old, first)] if first else []
            self._children = {} if stage or named else children_to_redo(old)
            self.plan = self._make_plan(None if named else stage, named)
        except (CorruptLog, Rejected) as error:
            raise Refused(f"Job {old.state.id} cannot be redone. {error}") from None
        has_skipped = self.plan.incomplete or any(each.skipped for each in self._stages.values())
        has_work = old.state.last_raised or has_skipped or self._children
        if old.state.name == "succeeded" and not (stage or named or has_work or of_child):
            raise _refused(
                f"Job {old.state.id} has skipped nothing, and no stage or key is given.",
                "Add --stage or --key.",
            )

    def _named_units(self, stage: str | None, keys: Sequence[str]) -> dict[str, list[str]]:
        state = self.old.state
        reached = {*self._stages, *self._history.failed_in}
        if stage is not None and stage not in reached:
            known = ", ".join([*self._stages][:20]) or "none"
            raise Refused(f'Job {state.id} has not reached a stage "{stage}". Its stages: {known}.')
        named: dict[str, list[str]] = {}
        for key in dict.fromkeys(map(str, keys)):
            named.setdefault(self._stage_with(key, stage), []).append(key)
        return named

    def _stage_with(self, key: str, stage: str | None) -> str:
        job = f"Job {self.old.state.id}"
        stages = [each for name, each in self._stages.items() if stage in (None, name)]
        found = [each for each in stages if (stage or each.state.kind == "map") and each.unit(key)]
        if not found:
            where = f' in stage "{stage}"' if stage else ""
            raise _refused(
                f"{job} has no finished or skipped unit with the key {key!r}{where}.",
                "`lazaretto outputs` lists the keys.",
            )
        # A map that is fed by another's outputs has the same keys, and follows from it.
        fed_by_these = {f"outputs of {each.name}" for each in found}
        first, *others = (each for each in found if each.cursor.source not in fed_by_these)
        if others:
            names = ", ".join(each.name for each in (first, *others))
            raise _refused(
                f"{job} has the key {key!r} in the stages {names}. Say which one you mean.",
                "Add --stage.",
            )
        if first.state.kind == "loop" or first.cursor.source == "children":
            raise _refused(
                f'The units of stage "{first.name}" cannot be redone one by one. Redo the whole '
                "stage, or fork the job.",
                "Leave out --key, or use `lazaretto fork`.",
            )
        return first.name

    def _make_plan(self, stage: str | None, named: dict[str, list[str]]) -> RedoPlan:
        state = self.old.state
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
        incomplete = {name: s.incomplete for name, s in state.stages.items() if s.incomplete}
        return RedoPlan(
            keys=named,
            stage=stage,
            children=[*self._children],
            incomplete=(before.incomplete if before and before.is_by_name else {}) | incomplete,
            first_job=before.first_job if before else state.id,
            restarts=before.restarts if before else state.restarts,
            patches=before.patches if before else history.patches,
            once=sorted(history.once),
            unsure={name: sorted(keys) for name, keys in history.unsure.items() if keys},
            poisoned=history.poisoned,
            keyed=history.keyed,
            raised=[each.place.stage or "" for each in self._raised],
            reached={name: each.done for name, each in self._stages.items() if each.done},
        )

    def preview(self) -> RedoPreview:
        children = {
            name: [
                PlannedRedo(log, None, (), of_child=True).preview()
                for log in logs
                if log.state.ending
            ]
            for name, logs in self._children.items()
        }
        return preview(self.old, self.plan, self._stages, self._history, children)

    def start(self, new: Log, start: Callable[[Log, JobState], None], why: str) -> None:
        """Write the redo into the empty log `new`, and have `start` send it to a worker."""
        old = self.old
        plan = new.reader.values.keep(self.plan.model_dump(exclude_defaults=True))
        redo = ev.Redo(id=old.state.id, plan=plan)
        new.append(first_record(old, new, why).model_copy(update={"redo": redo}))
        unstarted = new.state.model_copy()
        for failure in self._raised:
            new.append(failure)
        # It has no markers yet, so nothing runs a redo that its original does not name.
        old.reader.add_redo(new.state.id)
        if _is_going(old.reader):
            old.reader.remove_redo(new.state.id)
            new.reader.erase()
            raise Refused(f"Job {old.state.id} cannot be redone, because it is being deleted.")
        start(new, unstarted)


def _refused(text: str, for_command_line: str) -> Refused:
    error = Refused(text)
    error.add_note(for_command_line)
    return error


def _is_going(reader: LogReader) -> bool:
    """Return whether the job is being deleted, or has been.

    It is the other half of `Collector._close_to_redos`. A notice stays until there is a tombstone.
    """
    notices = reader.deletion_notices()
    return rules.is_being_deleted(notices, shared_clock.now()) or reader.is_deleted()


def _check_has_ended(old: Log) -> None:
    state = old.state
    if state.task_id:
        raise Refused(f"Task {state.task_id} is a plain task, and only a job can be redone.")
    if state.is_shard:
        raise Refused(f"Job {state.id} is a shard. Redo job {state.public_id}.")
    if not state.ending or state.name == "quarantined":
        fault = f"Job {state.id} is {state.name}, and has not ended."
        if state.parked:
            note = "`lazaretto quarantine retry` releases it."
            raise _refused(f"{fault} Release it, or cancel it.", note)
        raise Refused(f"{fault} Wait until it ends, or cancel it.")
