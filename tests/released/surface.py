"""List what the reference shows and a program may depend on: python tests/released/surface.py"""

import inspect
import pkgutil
import re
import typing
from pathlib import Path

import click

from lazaretto.cli.main import lazaretto as command_line
from lazaretto.model import events, state
from lazaretto.settings import Settings
from lazaretto.tasks import options
from lazaretto.web import routes

REFERENCE = Path(__file__).parents[2] / "docs/reference"
# Users import from these. Any other class is handed to them, so it may move.
MODULES = (
    "lazaretto",
    "lazaretto.sources",
    "lazaretto.testing",
    "lazaretto.contrib.langgraph",
    "lazaretto.contrib.pydantic_ai",
)
OPTIONS = (
    options.JobOptions,
    options.StageOptions,
    options.LoopOptions,
    options.ReviewOptions,
    options.DelegateOptions,
    options.InnerStepOptions,
)
_SECTION = re.compile(r"^<!-- ::: ([\w.]+)(\(\))? -->$(.*?)^<!-- end -->", re.M | re.S)
_MEMBER = re.compile(r"^(?:### \w+\.|\| `)(\w+)", re.M)


def sections():
    """Yield each documented object's path, whether users make it, and the members shown."""
    for page in REFERENCE.glob("api/*.md"):
        for path, constructor, text in _SECTION.findall(page.read_text()):
            yield path, bool(constructor), _MEMBER.findall(text)


def of_function(name, fn):
    yield name
    for number, parameter in enumerate(inspect.signature(fn).parameters.values()):
        # No caller can write the name of `*args` or `**options`.
        is_starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not (is_starred or parameter.name == "self" or parameter.name.startswith("_")):
            place = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{number}: "
            default = parameter.default
            shown = repr(default) if isinstance(default, int | float | str | None) else "..."
            shown = "" if default is parameter.empty else f"={shown}"
            yield f"{name}({place}{parameter.name}{shown})"


def of_section(path, has_constructor, members):
    value = pkgutil.resolve_name(path)
    module, _, last = path.rpartition(".")
    name = path if module in MODULES else last
    if module not in MODULES and hasattr(value, "model_fields"):
        yield from (f"field {name}.{each}" for each in members if each in value.model_fields)
        return
    yield from of_function(name, value) if has_constructor or inspect.isfunction(value) else [name]
    # The saver's methods are LangGraph's to change.
    for each in () if last == "LazarettoSaver" else members:
        member, full = getattr(value, each, None), f"{name}.{each}"
        yield from of_function(full, member) if inspect.isfunction(member) else [full]


def of_command(name, command):
    yield name
    for number, parameter in enumerate(command.params):
        if not isinstance(parameter, click.Option):
            yield f"{name} argument {number + 1}"
        elif not parameter.hidden:
            yield from (f"{name} {flag}" for flag in parameter.opts)
    for sub, each in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {sub}", each)


def surface():
    for section in sections():
        yield from of_section(*section)
    for model in (*OPTIONS, Settings):
        word = "setting" if model is Settings else "option"
        yield from (
            f"{word} {name}={field.default!r}" for name, field in model.model_fields.items()
        )
    yield from of_command("$ lazaretto", command_line)
    # The pages' own scripts and styles are under /lazaretto/.
    patterns = (pattern for pattern, _ in routes._ROUTES.values())
    yield from (f"route {each}" for each in patterns if not each.startswith("/lazaretto/"))
    yield from (f"state {name}" for name in typing.get_args(state.State))
    yield from (f"cause {name}" for name in typing.get_args(events.Cause))


if __name__ == "__main__":
    print(*sorted({*surface()}), sep="\n")
