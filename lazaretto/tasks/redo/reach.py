"""Whether a stage's function could get at certain objects, such as an earlier stage's outputs."""

import gc
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType

# Past so many objects the search gives up. A use that it has missed is noticed when it happens.
_MOST_OBJECTS = 200_000
_DEAD_ENDS = (type, ModuleType, FrameType, CodeType)


def reaches(roots: object, is_wanted: Callable[[object], bool], stop_at: tuple[type, ...]) -> bool:
    """By closures, arguments, attributes, containers, and the globals that functions name."""
    seen = {id(roots)}
    unseen = [roots]
    for value in unseen:
        if is_wanted(value):
            return True
        if len(seen) < _MOST_OBJECTS and not issubclass(type(value), _DEAD_ENDS + stop_at):
            for each in _held_by(value):
                if gc.is_tracked(each) and id(each) not in seen:
                    seen.add(id(each))
                    unseen.append(each)
    return False


def _held_by(value: object) -> list[object]:
    if type(value) is not FunctionType:
        return gc.get_referents(value)
    named = [value.__globals__.get(name) for name in _names_in(value.__code__)]
    return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *named]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
