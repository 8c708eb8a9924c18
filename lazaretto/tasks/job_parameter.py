"""What a job function does with its first parameter, as its compiled code shows."""

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

# Stands for any use but reading an attribute, such as passing the job to a helper.
_PASSED_ON = "*"
_NOT_STAGES = {"id", "created_at"}
# With these, code can reach a variable without naming it.
_REACHING = {"locals", "vars", "eval", "exec"}
_DATA_TYPE = re.compile(r"(str|bytes|int|float|bool|list|dict|tuple|set)\b")
_FOR_A_JOB = re.compile(r"job(?!_id)|^(..?|ctx|context|self|task|run|flow|workflow)$")


def job_uses(fn: Callable[..., Any]) -> set[str]:
    """Return the methods of `Job` that `fn` or its decorators name, and `*` for any other use."""
    found: set[str] = set()
    layer: Any = fn
    while layer is not None:
        if not inspect.isfunction(layer) or _REACHING & {*layer.__code__.co_names}:
            return {_PASSED_ON}
        code = layer.__code__
        # A decorator that takes only *args knows nothing of the job.
        if code.co_argcount:
            found.update(_uses(code, code.co_varnames[0]))
        layer = getattr(layer, "__wrapped__", None)
    return found - _NOT_STAGES


def is_for_data(fn: Callable[..., Any]) -> bool:
    """Return whether the first parameter is still a plain task's own, and not meant for the job."""
    first, *others = inspect.signature(fn).parameters.values()
    if (kind := first.annotation) is not first.empty:
        name = kind if isinstance(kind, str) else inspect.formatannotation(kind)
        return _DATA_TYPE.match(name) is not None
    # Otherwise a call with the task's arguments does not fit, and says so itself.
    may_shift = any(
        each.default is not each.empty or each.kind == each.VAR_POSITIONAL for each in others
    )
    if not may_shift or _FOR_A_JOB.search(first.name):
        return False
    return job_uses(inspect.unwrap(fn)) == {_PASSED_ON}


def _uses(code: CodeType, name: str) -> Iterator[str]:
    # Where inner functions share the variable, the other loads only make their closures.
    loads = "DEREF" if name in (*code.co_cellvars, *code.co_freevars) else "LOAD_FAST"
    instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for one, following in pairwise(instructions):
        if "LOAD" not in one.opname or loads not in one.opname:
            continue
        # Since Python 3.13 one instruction may load two variables.
        *first, last = one.argval if isinstance(one.argval, tuple) else [one.argval]
        if name in first:
            yield _PASSED_ON
        if name == last:
            is_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
            yield following.argval if is_attribute else _PASSED_ON
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and name in inner.co_freevars:
            yield from _uses(inner, name)
