"""What a form holds while it is filled in.

| field | its draft |
|---|---|
| one that is typed into | the text, so that no number passes through JavaScript |
| choice, switch | `{"pick": the part's place or None, "value": the part's draft}` |
| choices | the places of the parts that are ticked |
| group, tuple, list, map | a list of drafts |
"""

from typing import Any

from lazaretto.formatting.text import as_text
from lazaretto.operations.review_forms.fields import TYPED, Field

_TYPES: dict[str, tuple[type, ...]] = {
    "text": (str,),
    "integer": (int,),
    "number": (int, float),
    "decimal": (str, int, float),
    "number or text": (str, int, float),
    "choices": (list,),
    "tuple": (list,),
    "list": (list,),
    "group": (dict,),
    "map": (dict,),
}


class Drafts:
    """Makes the drafts of one form's fields."""

    def __init__(self, fields: list[Field]) -> None:
        self._fields = fields

    def parts(self, field: Field) -> list[Field]:
        return [self._fields[number] for number in field.parts]

    def initial(self, field: Field) -> Any:
        """Before anybody has touched it."""
        return self.showing(field, field.default) if field.has_default else self._empty(field)

    def _empty(self, field: Field) -> Any:
        parts = self.parts(field)
        if field.kind in ("choice", "switch"):
            unset = (n for n, part in enumerate(parts) if part.kind == "omitted")
            return {"pick": 0 if field.kind == "switch" else next(unset, None), "value": None}
        if field.kind in ("group", "tuple"):
            return [*map(self.initial, parts)]
        return "" if field.kind in TYPED else [] if parts else None

    def showing(self, field: Field, value: Any) -> Any:
        """The draft for JSON data, which need not fit."""
        parts = self.parts(field)
        if field.kind in TYPED:
            if value is None:
                return ""
            is_text = isinstance(value, str) and field.kind != "json"
            return value if is_text else as_text(value, 2)
        if field.kind in ("choice", "switch"):
            fitting = [n for n, part in enumerate(parts) if self._fits(part, value)]
            pick = min(fitting, key=lambda n: parts[n].kind != "fixed", default=None)
            if pick is not None:
                return {"pick": pick, "value": self.showing(parts[pick], value)}
        if type(value) not in _TYPES.get(field.kind, ()):
            return self._empty(field)
        if field.kind == "choices":
            return [n for n, part in enumerate(parts) if any(self._fits(part, v) for v in value)]
        if field.kind == "group":
            return [
                self.showing(part, value[part.name]) if part.name in value else self.initial(part)
                for part in parts
            ]
        if field.kind == "tuple":
            given = [*map(self.showing, parts, value)]
            return [*given, *map(self.initial, parts[len(given) :])]
        items = map(list, value.items()) if field.kind == "map" else value
        return [self.showing(parts[0], each) for each in items]

    def _fits(self, field: Field, value: Any) -> bool:
        """Well enough to tell the members of a union apart."""
        if field.kind == "fixed":
            return type(value) is type(field.default) and value == field.default
        if field.kind == "group" and isinstance(value, dict) and field.is_telling:
            parts = {part.name: part for part in self.parts(field)}
            return all(
                name in parts and (parts[name].kind != "fixed" or self._fits(parts[name], each))
                for name, each in value.items()
            )
        return field.kind == "json" or type(value) in _TYPES.get(field.kind, ())
