"""The names under which classes are stored, in tagged values and in exports."""

import pkgutil
from typing import Any

# Our classes that a unit may be given or may return. A stored name never changes, wherever the
# class is defined.
_STORED_AS = {
    "lazaretto.sources._csv": "lazaretto.tasks.sources.text.table",
    "lazaretto.sources._s3": "lazaretto.tasks.sources.objects",
    "lazaretto.sources.base": "lazaretto.tasks.sources.base",
}
_DEFINED_IN = {stored: module for module, stored in _STORED_AS.items()}


def name_of(kind: type) -> str:
    return f"{_STORED_AS.get(kind.__module__, kind.__module__)}:{kind.__qualname__}"


def resolve(name: str) -> Any:
    """The inverse of `name_of`. Raises `ImportError`, `AttributeError` or `ValueError`."""
    module, _, qualname = name.partition(":")
    return pkgutil.resolve_name(f"{_DEFINED_IN.get(module, module)}:{qualname}")
