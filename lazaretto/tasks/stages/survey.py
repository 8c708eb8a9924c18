"""Finding out what a redo's later stages were given in the original.

A log holds outputs and no inputs. So the job function is run over the original's log, as a resume
of that job would be, and nothing is called or written.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import dropwhile
from typing import Any

from lazaretto.evidence.masking import Masker, storable
from lazaretto.model.events import Place
from lazaretto.sources.base import Source
from lazaretto.sources.iterable import Positional
from lazaretto.storage.backends.overlay import OverlayStore
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.redo.inputs import InputTable, StageInputs, hash_of, is_as_it_was
from lazaretto.tasks.redo.redo import Redo
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import Suspended
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.stages.stages import Given, Stages


def survey(run: Run, redo: Redo, call: Callable[[Run, Stages], object]) -> None:
    """Fill in `redo.old_inputs` and `redo.old_items`. `call` calls the job function."""
    with redo.reading_original(""):
        names = [*dropwhile(lambda name: not redo.begins_at(name), redo.original.state.stages)]
        wanted = {name for name in names if _needs_survey(run, redo, name, names[0])}
    run.tracker.move(Place(part="code"), run.options)
    if not wanted:
        return
    log = Log(OverlayStore(run.log.reader.store), redo.original.state.id, "survey").view()
    old_run = Run(log, run.options, Hooks(), 0, Masker())
    # What it does not come to is unknown, and counts as changed.
    with suppress(Suspended, Exception):
        call(old_run, _Surveying(old_run, redo, wanted))


def _needs_survey(run: Run, redo: Redo, name: str, first: str) -> bool:
    old = redo.old_stage(name)
    own = run.job_log.state.stages.get(name)
    if (own and own.sealed) or old.state.kind in ("sleep", "wait") or name == redo.plan.stage:
        return False
    if name == first and not any(map(redo.begins_at, _raised_in(redo.original))):
        return False
    return name in redo.plan.once or not old.cursor.source.startswith("outputs of ")


def _raised_in(log: Log) -> list[str]:
    raised = (each for each in log.state.failed_places.values() if each.fate == "raise")
    return [each.place.stage or "" for each in raised]


class _Surveying(Stages):
    """Notes what each wanted stage is given, and ends the run before any unit would start."""

    def __init__(self, run: Run, redo: Redo, wanted: set[str]) -> None:
        super().__init__(run)
        self._of = redo
        self._wanted = wanted

    def map(
        self, name: str, fn: Callable[..., Any], items: Iterable[Any], given: Given
    ) -> Outputs[Any]:
        self._note_items(name, items, given.get("key"))
        self._note(name, lambda: StageInputs(hash_of(fn)))
        return super().map(name, fn, items, given)

    def step(self, name: str, fn: Callable[..., Any], args: tuple[Any, ...], given: Given) -> Any:
        self._note(name, lambda: StageInputs(hash_of(fn), hash_of([args])))
        return super().step(name, fn, args, given)

    def loop(self, name: str, fn: Callable[..., Any], state: Any, until: Any, given: Given) -> Any:
        self._note(name, lambda: StageInputs(hash_of(fn), hash_of([state])))
        return super().loop(name, fn, state, until, given)

    def review(self, name: str, payload: Any, given: Given) -> Any:
        self._note(name, lambda: StageInputs(None))
        return super().review(name, payload, given)

    def delegate(self, name: str, child: Any, calls: Any, given: Given, *, single: bool) -> Any:
        if not single:
            self._note_items(name, calls, None)
        self._note(name, lambda: StageInputs(hash_of(None), hash_of([calls]) if single else None))
        return super().delegate(name, child, calls, given, single=single)

    def _note_items(self, name: str, items: Iterable[Any], key: Any) -> None:
        if name not in self._wanted or isinstance(items, Source):
            return
        source = Positional(items, again=True)
        source = source.keyed_by(key) if key else source
        old = self._of.old_stage(name)
        # The items may have come from outside, and then be today's.
        if key or not old.cursor.position or is_as_it_was(source, old.cursor):
            entries = source.read(None)
            table = InputTable((storable(each.key), hash_of(each.item)) for each in entries)
            self._of.old_items[name] = table

    def _note(self, name: str, inputs: Callable[[], StageInputs]) -> None:
        if name in self._wanted:
            self._of.old_inputs[name] = inputs()
            self._wanted.remove(name)
        if not self._wanted:
            self._run.owned.suspend(None)

    def _work_on(self, name: str, options: StageOptions, work: Callable[[], object]) -> None:
        self._run.owned.suspend(None)
