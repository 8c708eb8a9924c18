"""The values of `setup=`, made once a process, and anew when one may have died."""

import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from types import CellType
from typing import Any

from lazaretto.model import rules
from lazaretto.model.events import Place
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units import awaiting
from lazaretto.tasks.units.pending import Pending


class StageSetup:
    """The `setup=` value of one stage in one run.

    Attributes:
        args: what the stage's function gets after its item: the value, or nothing.
    """

    def __init__(self, run: Run, stage: str, options: StageOptions) -> None:
        self.args: tuple[Any, ...] = ()
        self._run = run
        self._stage = stage
        self._options = options
        # The unit for which this run has made the value, if it has.
        self._made_for: str | None = None

    def have_ready(self, first: Pending) -> None:
        """Before the call that begins with the unit `first`."""
        options = self._options
        if not options.setup or (self.args and not first.alone):
            return
        run = self._run
        renew = rules.needs_new_setup(
            run.state,
            first.place,
            options.policy(0, run.tracker.units_expected),
            idempotent=options.idempotent,
            has_transient=bool(options.transient),
        )
        if self.args and not renew:
            return
        self.args = ()
        with run.at(Place(part="setup", stage=self._stage), options):
            began = monotonic()
            made = _made_by(options.setup, run.identity, first.place.id, renew=renew)
            run.checkpoints.add_setup_time(monotonic() - began)
        self.args = (made.value,)
        self._made_for = made.unit if made.run is run.identity else None

    def is_old_for(self, unit: Pending) -> bool:
        """Whether there is a value, and it was not made just for `unit`."""
        return bool(self.args) and self._made_for != unit.place.id


@dataclass
class _Made:
    # What the function held or was given. A value that was made from something else is no use.
    given: object
    value: Any
    # The run that it was made in, and the unit that it was made for.
    run: object
    unit: str


# One value for each piece of code, so that a closure made anew for every job cannot fill memory.
_made: dict[object, _Made] = {}
_lock = threading.RLock()


def _made_by(setup: Callable[[], Any], run: object, unit: str, *, renew: bool) -> _Made:
    """With `renew`, a value from an earlier run is dropped."""
    code, given = _parts(setup)
    with _lock:
        usable = code in _made and _same(_made[code].given, given)
        if not usable or (renew and _made[code].run is not run):
            _made.pop(code, None)  # first, since there may be no room for two
            value = setup()
            value = awaiting.wait(value) if inspect.iscoroutine(value) else value
            _made[code] = _Made(given, value, run, unit)
        return _made[code]


def _parts(fn: Callable[..., Any]) -> tuple[object, object]:
    """A lambda or a partial is a new object on every run. These two parts tell if it is equal."""
    if isinstance(fn, functools.partial):
        code, given = _parts(fn.func)
        return code, (given, fn.args, fn.keywords)
    if inspect.isfunction(fn):
        # What the cells hold now: a loop goes on to put other things in the same cells.
        held = [_content(cell) for cell in fn.__closure__ or ()]
        return (fn.__module__, fn.__code__), (held, fn.__defaults__, fn.__kwdefaults__)
    if inspect.ismethod(fn):
        return fn.__func__, fn.__self__
    return (fn if inspect.isclass(fn) or inspect.isbuiltin(fn) else type(fn)), fn


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return None


def _same(old: object, new: object) -> bool:
    try:
        return bool(old == new)
    except Exception:  # arrays, for one, refuse to say
        return False
