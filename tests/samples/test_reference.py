"""The reference has every public name, as the code has it now."""

import importlib
import inspect
import pkgutil

import fill_reference
import pytest
from celery import Task
from released.surface import MODULES, REFERENCE, sections

from lazaretto.settings import Settings


def test_the_generated_parts_are_current():
    stale = [p.name for p in fill_reference.pages() if fill_reference.filled(p) != p.read_text()]
    assert stale == [], "run `make reference`"


def test_every_public_class_and_function_is_there():
    public = {f"{m}.{name}" for m in MODULES for name in importlib.import_module(m).__all__}
    public.remove("lazaretto.sources")  # a module, with a page of its own
    assert public - {path for path, _, _ in sections()} == set()


def test_every_public_method_and_field_is_there():
    shown = {member for _, _, members in sections() for member in members}
    missing = [
        f"{path}.{name}"
        for path, _, _ in sections()
        # The members of a task are Celery's.
        if inspect.isclass(kind := pkgutil.resolve_name(path)) and not issubclass(kind, Task)
        for name in getattr(kind, "model_fields", vars(kind))
        if not name.startswith("_") and name not in shown
    ]
    assert missing == []


@pytest.mark.parametrize("name", Settings.model_fields)
def test_every_setting_is_there(name):
    assert f"| `{name}` |" in (REFERENCE / "settings.md").read_text()
