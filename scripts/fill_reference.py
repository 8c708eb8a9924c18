"""Write the docstrings and the command line's help into the reference: `make reference`.

A page marks where they go, and this replaces what stands between the marks:

    <!-- ::: lazaretto.Job -->      a class's or function's signatures, each with a summary
    <!-- ::: lazaretto.Limit() -->  the same with the constructor, for a class that users make
    <!-- commands -->               every command, with its flags
    <!-- end -->

That is what a reader of the plain Markdown sees. On the site, mkdocs_hooks.py puts the whole
docstrings in place of the summaries.
"""

import inspect
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import click
import griffe

from lazaretto.cli.main import lazaretto

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^(<!-- (?:::: (\S+)|commands) -->)\n.*?^<!-- end -->", re.M | re.S)


def filled(page: Path) -> str:
    """The page's text, with its marked blocks as the code has them now."""

    def fill(block: re.Match[str]) -> str:
        mark, name = block.groups()
        top = click.Context(lazaretto, info_name="lazaretto")
        parts = _python_name(name, page) if name else _command(top)
        return "\n\n".join([mark, *parts, "<!-- end -->"])

    return _BLOCK.sub(fill, page.read_text())


def pages() -> list[Path]:
    return sorted((ROOT / "docs/reference").rglob("*.md"))


@cache
def _package() -> griffe.Object | griffe.Alias:
    return griffe.load("lazaretto", search_paths=[ROOT], docstring_parser="google")


def _python_name(name: str, page: Path) -> Iterator[str]:
    found = _package().modules_collection[name.removesuffix("()")]
    found = found.final_target if found.is_alias else found
    yield f"## {found.name}"
    if isinstance(found, griffe.Function):
        yield _signature(found.name, found)
    elif name.endswith("()"):
        yield _signature(found.name, found.functions["__init__"])
    yield f"{_summary(found)} ([source]({os.path.relpath(found.filepath, page.parent)}))"
    if isinstance(found, griffe.Class):
        yield from _members(found)


def _members(kind: griffe.Class) -> Iterator[str]:
    members = [each for each in kind.members.values() if each.docstring and each.name[0] != "_"]
    assert kind.docstring
    attributes = [
        (each.name, each.description)
        for section in kind.docstring.parsed
        if isinstance(section, griffe.DocstringSectionAttributes)
        for each in section.value
    ]
    attributes += [(each.name, _summary(each)) for each in members if each.is_attribute]
    if attributes:
        yield _table("Attribute", attributes)
    for each in members:
        if isinstance(each, griffe.Function):
            yield f"### {kind.name}.{each.name}"
            yield _signature(each.name, each)
            yield _summary(each)
            yield from _options(each)


def _options(function: griffe.Function) -> Iterator[str]:
    """What `**options` stands for."""
    assert function.docstring
    for section in function.docstring.parsed:
        if isinstance(section, griffe.DocstringSectionOtherParameters):
            names = ", ".join(f"`{each.name}`" for each in section.value)
            yield f"Its [options](../options.md) include {names}."


def _signature(name: str, function: griffe.Function) -> str:
    Kind = griffe.ParameterKind
    parts: list[str] = []
    for each in function.parameters:
        if each.name == "self" or each.name.startswith("_"):
            continue
        if each.kind is Kind.keyword_only and not any(part[0] == "*" for part in parts):
            parts.append("*")
        stars = {Kind.var_positional: "*", Kind.var_keyword: "**"}.get(each.kind, "")
        default = f" = {each.default}" if each.default and not stars else ""
        parts.append(f"{stars}{each.name}: {each.annotation}{default}")
    returns = "" if function.name == "__init__" else f" -> {function.returns}"
    start = f"{'async ' * ('async' in function.labels)}{name}"
    text = f"{start}({', '.join(parts)}){returns}"
    if len(text) > 100:
        text = "\n".join([f"{start}(", *(f"    {part}," for part in parts), f"){returns}"])
    return f"```py\n{text.replace('builtins.', '')}\n```"


def _summary(found: griffe.Object | griffe.Alias) -> str:
    assert found.docstring, f"{found.path} has no docstring"
    return found.docstring.value.partition("\n\n")[0].replace("\n", " ")


def _command(context: click.Context) -> Iterator[str]:
    command = context.command
    path = context.command_path
    yield f"{'#' * max(2, len(path.split()))} {path}"
    yield f"```text\n{path} {' '.join(command.collect_usage_pieces(context))}\n```"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        # Click marks an example with \b, to keep its lines as they are.
        is_example = paragraph.startswith("\b")
        yield f"```sh\n{inspect.cleandoc(paragraph[1:])}\n```" if is_example else paragraph
    options = [each for each in command.params if isinstance(each, click.Option)]
    flags = [record for each in options if (record := each.get_help_record(context))]
    if flags:
        yield _table("Flag", flags)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            child = command.get_command(context, name)
            assert child
            yield from _command(click.Context(child, context, info_name=name))


def _table(heading: str, rows: list[tuple[str, str]]) -> str:
    def cell(text: str) -> str:
        return " ".join(text.split()).replace("|", " / ")

    lines = [f"| `{cell(name)}` | {cell(text)} |" for name, text in rows]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])


if __name__ == "__main__":
    for page in pages():
        page.write_text(filled(page))
