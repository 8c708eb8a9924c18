"""The values of `setup=`, made once a process, and anew when one may have died."""

import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType
from typing import Any

from lazaretto.tasks.units import awaiting


@dataclass
class Made:
    # What the function held or was given. A value that was made from something else is no use.
    given: object
    value: Any
    # The run that it was made in, and the unit that it was made for.
    run: object
    unit: str


# One value for each piece of code, so that a closure made anew for every job cannot fill memory.
_made: dict[object, Made] = {}
_lock = threading.RLock()


def made_by(setup: Callable[[], Any], run: object, unit: str, *, renew: bool = False) -> Made:
    """With `renew`, a value from an earlier run is dropped."""
    code, given = _parts(setup)
    with _lock:
        usable = code in _made and _same(_made[code].given, given)
        if not usable or (renew and _made[code].run is not run):
            _made.pop(code, None)  # first, since there may be no room for two
            value = setup()
            value = awaiting.wait(value) if inspect.iscoroutine(value) else value
            _made[code] = Made(given, value, run, unit)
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
