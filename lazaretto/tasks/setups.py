"""The values of `setup=`, made once a process."""

import functools
import inspect
import threading
from collections.abc import Callable
from types import CellType
from typing import Any

from lazaretto.tasks import awaiting

# One value for each piece of code, so that a closure made anew for every job cannot fill memory.
_made: dict[object, tuple[object, Any]] = {}
_lock = threading.RLock()


def setup_value(setup: Callable[[], Any]) -> Any:
    code, given = _parts(setup)
    with _lock:
        if code not in _made or not _same(_made[code][0], given):
            _made.pop(code, None)
            value = setup()
            _made[code] = given, awaiting.wait(value) if inspect.iscoroutine(value) else value
        return _made[code][1]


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
