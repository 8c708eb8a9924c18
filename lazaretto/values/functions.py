"""What a function is: its code with all that the code names, and the data that is bound to it.

Comments, docstrings, line numbers and the file's path do not count. Nor do libraries, of which
only the names are seen.
"""

import dis
import functools
import importlib.util
import inspect
import operator
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from celery import Task
from pydantic import BaseModel

from lazaretto.evidence.stacks import LIBRARIES
from lazaretto.values.digest import Digester, digest

_GETTERS = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
_IDLE = frozenset(("NOP", "RESUME", "EXTENDED_ARG", "NOT_TAKEN"))
_WRITES = frozenset(("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"))
_CHANGING_METHODS = frozenset(
    [
        "append",
        "appendleft",
        "extend",
        "insert",
        "add",
        "update",
        "setdefault",
        "pop",
        "popleft",
        "popitem",
        "remove",
        "discard",
        "clear",
    ]
)


def bound_to(fn: Any) -> dict[str, Any]:
    """Return what `fn` holds by a closure, a default, a `partial` or `self`, by its names."""
    if isinstance(fn, functools.partial):
        given = {f"argument {number}": each for number, each in enumerate(fn.args, 1)}
        inner = bound_to(fn.func)
        given |= fn.keywords
        return inner | {f"{name}=" if name in inner else name: given[name] for name in given}
    if isinstance(fn, MethodType):
        return {"self": fn.__self__} | bound_to(fn.__func__)
    if not isinstance(fn, FunctionType):
        if inspect.isroutine(fn) and hasattr(fn, "__wrapped__"):  # as under `functools.cache`
            return bound_to(fn.__wrapped__)
        held = getattr(fn, "__self__", None) if isinstance(fn, BuiltinFunctionType) else fn
        is_named = inspect.ismodule(held) or inspect.isclass(held) or inspect.isroutine(held)
        return {} if held is None or is_named else {"self": held}
    code = fn.__code__
    found = dict(zip(code.co_varnames[: code.co_argcount][::-1], (fn.__defaults__ or ())[::-1]))  # noqa: B905
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return found | (fn.__kwdefaults__ or {})


def bound_digest(fn: Any) -> str:
    """Return the digest of the data that is bound to `fn`, or "" if there is none."""
    held = bound_to(fn)
    return _BoundData(10_000).digest(held) if held else ""


class _BoundData(Digester):
    """A function that is held counts by what it holds in turn, and a class or module by name.

    Of any other object nothing is known: a client's counters say nothing of a stage's input.
    """

    def __init__(self, most_values: float) -> None:
        super().__init__(most_values)
        self._seen: set[int] = set()

    def of_opaque(self, value: Any) -> Any:
        if isinstance(value, type | ModuleType):
            return value.__name__
        if not (inspect.isroutine(value) or isinstance(value, functools.partial)):
            self._is_partial = True
            return type(value).__name__
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return self.form(bound_to(value)) if is_new else None


class Identity(NamedTuple):
    """The digests of a function's parts, by their names."""

    # The function itself, and the app's functions, classes and constants that it names.
    code: dict[str, str]
    bound: dict[str, str]


def identify(package: str, **functions: Any) -> Identity:
    """Describe these functions together. Code in `package` is the app's, wherever it is kept."""
    reader = _Reader(package)
    bound = {}
    for role, fn in functions.items():
        prefix = "" if role == "fn" else f"{role}: "
        target = fn
        while isinstance(target, functools.partial | MethodType):
            target = target.func if isinstance(target, functools.partial) else target.__func__
        if fn is not None:
            reader.code["the function" if role == "fn" else f"{role}="] = reader.digest_of(
                target, with_bound=False
            )
            for name, value in bound_to(fn).items():
                bound[prefix + name] = reader.digest_of(value)
    code = {name: each for name, each in reader.code.items() if not reader.is_variable(name)}
    return Identity(code, bound)


def named_digest(package: str, fn: Any) -> str:
    """Return the digest of the app's globals and class attributes that `fn` names."""
    code = identify(package, fn=fn).code
    return digest({name: each for name, each in code.items() if not name.endswith("()")})


def uses_setup_of(package: str, job: Any, fn: Any) -> bool:
    """Return whether `fn` may use state that the job's other code makes, and does not bind to it.

    That is a class that a function defines, or a global or an attribute that such code changes.
    """
    step = _Reader(package)
    step.digest_of(fn)
    changed = {name.lstrip(".") for _, name in _changes_in(package, job) - step.changes}
    return step.has_local_class or not changed.isdisjoint(step.names)


@functools.lru_cache(256)
def _changes_in(package: str, job: Any) -> set[tuple[CodeType, str]]:
    reader = _Reader(package)
    reader.digest_of(job)
    return reader.changes


class _Reader(Digester):
    """Gives the form of data, and notes the app's code that it meets on the way.

    Attributes:
        code: see `Identity.code`.
        names: all the globals and attributes that this code names.
        changes: those that it changes, each with the piece of code that does.
        has_local_class: whether it has met a class that was defined inside a function.
    """

    def __init__(self, package: str) -> None:
        super().__init__()
        self.code: dict[str, str] = {}
        self.names: set[str] = set()
        self.changes: set[tuple[CodeType, str]] = set()
        self.has_local_class = False
        # The globals that this code changes, and the attributes, each with a dot before its name.
        self._variables: set[str] = set()
        self._package = package
        self._read: dict[int, object] = {}
        self._open: set[int] = set()
        self._in_constant = False

    def is_variable(self, name: str) -> bool:
        """Whether the code changes this global or attribute, which is then no constant."""
        _, dot, last = name.rpartition(".")
        return last in self._variables or dot + last in self._variables

    def digest_of(self, value: Any, *, with_bound: bool = True) -> str:
        try:
            if with_bound or not isinstance(value, FunctionType):
                return self.hash(value, 16)
            return self.hash(self._of_function(value), 16)
        except Exception:  # a proxy may raise anything when it is looked at
            return digest(value)

    def name_of(self, kind: type) -> str:
        if self._is_own(kind) and id(kind) not in self._read:
            self._read[id(kind)] = kind
            self.has_local_class |= "<locals>" in kind.__qualname__
            self._read_class(kind)
        return kind.__name__

    def of_object(self, value: Any) -> Any:
        if id(value) in self._open:
            return "itself", None
        self._open.add(id(value))
        try:
            if isinstance(value, Task):  # or a proxy of one. The rest of it changes as it runs.
                return "task", self.form(value.run)
            # A stage's outputs count by their content here, and not by the stage's name.
            content = getattr(type(value), "_content", None) if self._is_ours(value) else None
            return self.form(content(value)) if content else super().of_object(value)
        finally:
            self._open.remove(id(value))

    def of_opaque(self, value: Any) -> Any:
        if isinstance(value, type):
            return self.name_of(value)
        if isinstance(value, ModuleType | BuiltinFunctionType):
            return value.__name__.rpartition(".")[2], self.form(
                bound_to(value) if callable(value) else None
            )
        if isinstance(value, FunctionType):
            is_wrapper = hasattr(value, "__wrapped__") and not self._is_own(value)
            if is_wrapper and hasattr(value, "registry"):  # of `singledispatch`
                return self.form(dict(value.registry))
            return self._of_function(value), None if is_wrapper else self.form(bound_to(value))
        if isinstance(value, functools.partial):
            return self.form([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self.form([value.__func__, value.__self__])
        if isinstance(value, _GETTERS):
            return repr(value)
        if not self._is_own(type(value)):
            # Of a library's object: the functions that it wraps, and settings such as a template.
            shown = {
                name: each
                for name, each in getattr(value, "__dict__", {}).items()
                if name == "__wrapped__"
                or (name[0] != "_" and isinstance(each, str | int | float))
                or (isinstance(each, FunctionType) and self._is_own(inspect.unwrap(each)))
            }
            return type(value).__name__, self.form(shown)
        name = self.name_of(type(value))
        slots = (each for kind in type(value).__mro__ for each in vars(kind).get("__slots__", ()))
        held = {each: getattr(value, each, None) for each in slots} | getattr(value, "__dict__", {})
        kept = (each for each in held if not self._is_state(type(value), each))
        return name, self.form({each: held[each] for each in kept})

    def _is_state(self, kind: type, attribute: str) -> bool:
        """Whether the object's own code gives the attribute its value, as it runs."""
        is_cached = isinstance(getattr(kind, attribute, None), functools.cached_property)
        return is_cached or (self._in_constant and f".{attribute}" in self._variables)

    def _is_ours(self, value: Any) -> bool:
        return type(value).__module__.startswith("lazaretto.")

    def _is_own(self, value: type | FunctionType | ModuleType) -> bool:
        """Whether it is the app's code, and no library's."""
        if isinstance(value, FunctionType):
            module, file = value.__globals__.get("__name__", ""), value.__code__.co_filename
        else:
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
            file = getattr(sys.modules.get(module), "__file__", None) or ""
        return self._is_own_file(module, file)

    def _is_own_file(self, module: str, file: str) -> bool:
        package = module.partition(".")[0]
        if package in (self._package, "__main__"):
            return True
        return package != "lazaretto" and bool(file) and not file.startswith((*LIBRARIES, "<"))

    def _of_function(self, fn: FunctionType) -> Any:
        if not self._is_own(fn):
            return fn.__name__, self.form(getattr(fn, "__wrapped__", None))
        if id(fn) not in self._read:
            self._read[id(fn)] = fn
            code = fn.__code__
            self._note(f"{fn.__name__}()", self.hash(_instructions(code), 16))
            if fn.__name__ not in ("__init__", "__post_init__"):
                self.changes |= (changes := {*_changed_by(code)})
                self._variables.update(name for _, name in changes)
            self._read_names(fn)
        return fn.__name__

    def _note(self, name: str, found: str) -> None:
        """Several things can have one name, as lambdas do."""
        known = self.code.get(name)
        self.code[name] = digest([known, found]) if known else found

    def _read_constant(self, name: str, value: Any) -> None:
        if not self.is_variable(name):
            before, self._in_constant = self._in_constant, True
            self._note(name, self.digest_of(value))
            self._in_constant = before

    def _read_names(self, fn: FunctionType) -> None:
        steps = [step for code in _with_inner(fn.__code__) for step in _disassembled(code)]
        names = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
        self.names.update(names)
        loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        found = [(n, fn.__globals__[n]) for n in names if n in loaded and n in fn.__globals__]
        found += self._imported(fn, steps)
        found += ((n, each) for n, each in bound_to(fn).items() if isinstance(each, ModuleType))
        modules = set()
        for name, value in found:
            if not isinstance(value, ModuleType):
                self._read_constant(name, value)
            elif self._is_own(value) and value not in modules:
                modules.add(value)
                held = vars(value)
                found += ((f"{name}.{each}", held[each]) for each in names if each in held)

    def _imported(self, fn: FunctionType, steps: list[dis.Instruction]) -> list[tuple[str, Any]]:
        """The app's modules that `fn` imports when it runs, which it may not have done yet."""
        found = []
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError, TypeError, ValueError):
                    relative = "." * level.argval + step.argval
                    name = importlib.util.resolve_name(relative, fn.__globals__.get("__package__"))
                    spec = importlib.util.find_spec(name.partition(".")[0])
                    if spec and spec.has_location and self._is_own_file(name, spec.origin or ""):
                        found.append((step.argval, importlib.import_module(name)))
        return found

    def _read_class(self, kind: type) -> None:
        members = {
            name: getattr(each, "fget", None) or getattr(each, "__func__", each)
            for name, each in vars(kind).items()
        }
        methods = {name: each for name, each in members.items() if inspect.isfunction(each)}
        held: list[Any] = [kind.__bases__, methods]
        if issubclass(kind, BaseModel):
            fields = kind.model_fields.items()
            held += ([n, str(f.annotation), f.default, f.description] for n, f in fields)
        self._read_constant(kind.__name__, held)
        for name, each in members.items():
            if not (name in methods or name.startswith(("__", "model_")) or name.endswith("_")):
                self._read_constant(f"{kind.__name__}.{name}", each)


@functools.lru_cache(256)
def _disassembled(code: CodeType) -> tuple[dis.Instruction, ...]:
    """Return the code's instructions. Finding them is slow, and each run needs them three times."""
    return tuple(dis.get_instructions(code))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _with_inner(inner)


def _instructions(code: CodeType) -> list[Any]:
    """Return what the code does, without anything that depends on how its lines are laid out."""
    steps: list[dis.Instruction] = []
    numbers = {}
    for step in _disassembled(code):
        numbers[step.offset] = len(steps)
        if step.opname not in _IDLE:
            steps.append(step)

    def operand(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasconst and step.arg is not None:
            constant = code.co_consts[step.arg]
            return _instructions(constant) if isinstance(constant, CodeType) else constant
        return numbers[step.argval] if step.opcode in dis.hasjrel else step.argrepr or step.arg

    return [code.co_varnames[: code.co_argcount], *([s.opname, operand(s)] for s in steps)]


def _changed_by(code: CodeType) -> Iterator[tuple[CodeType, str]]:
    """Yield the globals and attributes that the code assigns to or changes, each with where."""
    for inner in _with_inner(code):
        # In `a.b[c] = d`, the steps that load `a` and `b` begin where the assignment does.
        last_loaded: dict[object, str] = {}
        for step in _disassembled(inner):
            start = step.positions and (step.positions.lineno, step.positions.col_offset)
            is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
                yield inner, "." * (step.opname == "STORE_ATTR") + step.argval
            elif step.opname in _WRITES or (is_attribute and step.argval in _CHANGING_METHODS):
                yield inner, last_loaded.get(start, "")
            elif is_attribute or step.opname == "LOAD_GLOBAL":
                last_loaded[start] = "." * is_attribute + step.argval
