"""What importing the package needs, and what it loads."""

import ast
import importlib
import json
import pkgutil
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import celery
import click
import kombu
import pytest
from cluster import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import lazaretto
from lazaretto.cli.main import lazaretto as command_line

PROGRAM = """
import json, sys
for name in json.loads(sys.argv[1]):
    sys.modules.setdefault(name, None)
import celery.apps.worker, celery.backends.redis, kombu.transport.redis
for name in json.loads(sys.argv[2]):
    __import__(name)
"""
# These need an extra, or do something on import.
OPTIONAL = (
    "langgraph",
    "parquet",
    "postgres",
    "row_groups",
    "pydantic_ai",
    "sql_statements",
    "queryset_pages",
    "pytest_plugin",
    "celery_app",
    "__main__",
)


def closure(lines, extras=()):
    for needed in map(Requirement, lines):
        if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield canonicalize_name(needed.name)
            yield from closure(metadata.requires(needed.name) or [], needed.extras)


def test_nothing_is_imported_that_only_development_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    installed = {"lazaretto", *closure(project["dependencies"])}
    others = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not installed & {*map(canonicalize_name, owners)}
    ]
    assert "pytest" in others
    modules = [
        each.name
        for each in pkgutil.walk_packages(lazaretto.__path__, "lazaretto.")
        if not {*each.name.split(".")} & {*OPTIONAL}
    ]
    command = [sys.executable, "-c", PROGRAM, json.dumps(others), json.dumps(modules)]
    subprocess.run(command, check=True)


@pytest.mark.parametrize(
    ("program", "absent"),
    [
        ("import lazaretto", {"celery", "pydantic"}),
        ("from lazaretto import *", {"flower", "lazaretto.cli", "rich", "boto3", "redis"}),
        ("from lazaretto import *", {"lazaretto.operations", "lazaretto.worker.monitor"}),
        (
            "from lazaretto.cli.main import lazaretto; lazaretto(['-h'], standalone_mode=False)",
            {"celery", "pydantic"},
        ),
    ],
)
def test_only_what_is_needed_is_imported(program, absent):
    command = [sys.executable, "-c", f"{program}; import sys; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True).splitlines()[-1].split())
    assert "lazaretto" in loaded
    assert not loaded & absent


def test_help_lists_every_command_that_is_defined_and_no_other():
    modules = pkgutil.iter_modules(lazaretto.cli.__path__, "lazaretto.cli.")
    values = (value for m in modules for value in vars(importlib.import_module(m.name)).values())
    defined = {value for value in values if isinstance(value, click.Command)} - {command_line}
    nested = {each for group in defined for each in getattr(group, "commands", {}).values()}
    assert {each.name: each for each in defined - nested} == dict(command_line.commands)


def test_private_names_of_celery_and_kombu_are_used_in_one_package():
    """Ours are known by being defined somewhere in our code."""
    trees = {path: ast.parse(path.read_text()) for path in (ROOT / "lazaretto").rglob("*.py")}
    nodes = [
        (path, node)
        for path, tree in trees.items()
        if "celery_internals" not in path.parts
        for node in ast.walk(tree)
    ]
    used = {(path.name, node.attr) for path, node in nodes if isinstance(node, ast.Attribute)}
    used |= {(path.name, node.name) for path, node in nodes if isinstance(node, ast.alias)}
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    for _, node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(getattr(node, "attr", None) or getattr(node, "id", None))
    theirs = {
        name
        for package in (celery, kombu)
        for path in Path(package.__file__).parent.rglob("*.py")
        for name in re.findall(r"(?:def |self\.|import )(_[a-z]\w*)", path.read_text())
    }
    assert "_fail_chain" in theirs or "_get_result_meta" in theirs
    # That one is `os._exit`.
    assert {each for each in used if each[1] in theirs - ours - {"_exit"}} == set()
