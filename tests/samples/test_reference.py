"""The reference has every public name, as the code has it now."""

import re

import fill_reference
import pytest
from cluster import ROOT

from lazaretto.settings import Settings

REFERENCE = ROOT / "docs/reference"
SURFACE = (ROOT / "tests/released/surface.txt").read_text().splitlines()


def test_the_generated_parts_are_current():
    stale = [p.name for p in fill_reference.pages() if fill_reference.filled(p) != p.read_text()]
    assert stale == [], "run `make reference`"


def test_every_public_class_function_and_method_is_there():
    text = "".join(page.read_text() for page in REFERENCE.glob("api/*.md"))
    shown = {*re.findall(r"^(?:##+ (?:\w+\.)?|\| `)(\w+)", text, re.M)}
    names = [line for line in SURFACE if re.fullmatch(r"(field )?[\w.]+", line)]
    names.remove("lazaretto.sources")  # a module, with a page of its own
    assert [name for name in names if re.split("[ .]", name)[-1] not in shown] == []


@pytest.mark.parametrize("name", Settings.model_fields)
def test_every_setting_is_there(name):
    assert f"| `{name}` |" in (REFERENCE / "settings.md").read_text()
