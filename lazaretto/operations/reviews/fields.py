"""The fields of a review's form, from the JSON Schema that pydantic makes of a type."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lazaretto.formatting.text import in_words

Kind = Literal[
    "text",
    "integer",
    "number",
    "decimal",
    # `float | str`, and a `Decimal` in a schema of release 0.1, which looks the same.
    "number or text",
    "json",
    # One of `parts`. A switch has two, and is a check box.
    "choice",
    "switch",
    # Any number of `parts`.
    "choices",
    # Each of `parts`, by name or in order.
    "group",
    "tuple",
    # Any number of its one part. That of a map is a tuple of a key and a value.
    "list",
    "map",
    # Nothing to enter: `default` is the value, or the field is left out of the answer.
    "fixed",
    "omitted",
]
Schema = dict[str, Any]

TYPED: tuple[Kind, ...] = ("text", "integer", "number", "decimal", "number or text", "json")
# For hints, by the arguments of `pydantic.Field`, under which names some schemas have them too.
_BOUNDS = {
    "exclusiveMinimum": "gt",
    "minimum": "ge",
    "exclusiveMaximum": "lt",
    "maximum": "le",
    "multipleOf": "multiple_of",
    "maxDigits": "max_digits",
    "decimalPlaces": "decimal_places",
    "minLength": "min_length",
    "maxLength": "max_length",
    "minItems": "min_length",
    "maxItems": "max_length",
    "minProperties": "min_length",
    "maxProperties": "max_length",
    "pattern": "pattern",
}
_KIND_NAMES = {
    "text": "Text",
    "integer": "A whole number",
    "number": "A number",
    "decimal": "A number",
    "number or text": "A number or text",
    "json": "JSON",
    "list": "A list",
    "choices": "A list",
    "tuple": "A list",
}
_HINTS = {
    "gt": "more than {}",
    "ge": "at least {}",
    "lt": "less than {}",
    "le": "at most {}",
    "multiple_of": "in steps of {}",
    "max_digits": "at most {} digits",
    "decimal_places": "at most {} decimal places",
    "min_length": "at least {}",
    "max_length": "at most {}",
}
_LEADS = {
    "integer": "a whole number",
    "number": "a number",
    "decimal": "a number",
    "number or text": "a number or text",
    "json": "as JSON",
    "duration": "a length of time, such as 01:30:00 or 3 days",
}
_ABOUT = ("title", "description", "default")


@dataclass
class Field:
    """One control of a form, or a set of them.

    Attributes:
        name: its key in the group that has it.
        bounds: what the type asks of it. They are only shown, and the type itself checks them.
        parts: numbers of other fields in the form's table, since a type may hold itself.
        nullable: of a field that is typed into: left empty, it is None.
        is_telling: it is part of a union's member, and may be what tells that from the others.
        member: of a choice's part: its place among the `members` of the union, without None.
    """

    kind: Kind = "json"
    name: str = ""
    label: str = ""
    description: str = ""
    format: str = ""
    required: bool = True
    nullable: bool = False
    has_default: bool = False
    default: Any = None
    bounds: dict[str, Any] = field(default_factory=dict)
    parts: list[int] = field(default_factory=list)
    is_telling: bool = False
    type_name: str = ""
    member: int = 0
    members: int = 0

    @property
    def hint(self) -> str:
        """What to enter, in words: its kind, its bounds and its default."""
        told = [lead] if (lead := _LEADS.get(self.format or self.kind)) else []
        for name, words in _HINTS.items():
            if (bound := self.bounds.get(name)) is not None and not self.format:
                unit = f" character{'s' * (bound != 1)}" if self.kind == "text" else ""
                told.append(words.format(str(bound).removesuffix(".0")) + unit)
        hint = ", ".join(told)
        hint = hint and f"{hint[0].upper()}{hint[1:]}."
        # A choice shows its default by having it picked.
        if self.kind in TYPED and self.default not in (None, "", [], {}):
            hint += f" Default: {in_words(self.default)}"
        return hint.strip()


def fields_of(schema: Schema) -> list[Field]:
    """Return the table of a form's fields. Its first field is the whole answer."""
    builder = _Builder(schema)
    builder.add(schema)
    return builder.fields


class _Builder:
    def __init__(self, schema: Schema) -> None:
        self._definitions = schema.get("$defs", {})
        self._numbers: dict[tuple[int, bool], int] = {}
        self.fields: list[Field] = []

    def add(
        self, given: Schema, name: str = "", *, required: bool = True, is_telling: bool = False
    ) -> int:
        """Add the field for a schema, and return its number.

        `given` is a part of the stored schema itself, by which a type's recursion is noticed.
        """
        if (known := self._numbers.get((id(given), is_telling))) is not None:
            return known
        schema = self._resolved(given)
        # The title of a definition is its class's name, which says less than the field's.
        title = given.get("title") or _spelt_out(name or schema.get("title", ""))
        new = Field(
            name=name,
            label=title,
            description=schema.get("description", ""),
            required=required and "default" not in schema,
            has_default="default" in schema,
            default=schema.get("default"),
            is_telling=is_telling,
        )
        number = self._numbers[id(given), is_telling] = self._keep(new)
        self._shape(new, schema)
        return number

    def _keep(self, new: Field) -> int:
        self.fields.append(new)
        return len(self.fields) - 1

    def _resolved(self, schema: Schema) -> Schema:
        inner = schema["allOf"][0] if len(schema.get("allOf", ())) == 1 else None
        if "$ref" in schema:
            inner = self._definitions.get(schema["$ref"].removeprefix("#/$defs/"), {})
        if inner is None:
            return schema
        own = {name: each for name, each in schema.items() if name not in ("$ref", "allOf")}
        return self._resolved(inner) | own

    def _members(self, schema: Schema) -> list[Schema]:
        """Return the members of a union, however nested, each with what is said of them all."""
        listed = schema.get("anyOf") or schema.get("oneOf")
        if not listed:
            return [schema]
        shared = {n: v for n, v in schema.items() if n not in ("anyOf", "oneOf", *_ABOUT)}
        return [each for one in listed for each in self._members(shared | self._resolved(one))]

    def _shape(self, new: Field, schema: Schema) -> None:
        members = self._members(schema)
        others = [each for each in members if each.get("type") != "null"]
        nullable = len(others) < len(members)
        if [(each.get("type"), each.get("format")) for each in others] == [
            ("number", None),
            ("string", None),
        ]:
            others = [others[0] | {"type": "number or text"}]
        if len(others) == 1 and _values(others[0]) is None:
            self._fill(new, others[0])
            new.nullable = nullable
            if new.kind not in TYPED and (nullable or _may_be_left_out(new)):
                self._put_behind_switch(new)
            return
        values = _values(others[0]) if len(members) == len(others) == 1 else None
        # A union's tag follows from the member that is picked. A lone `True` is a consent to give.
        is_tag = new.is_telling and schema.get("type") != "boolean"
        if values and len(values) == 1 and (new.has_default or is_tag):
            new.kind = "fixed"
            new.default = values[0]
            return
        self._offer(new, others, nullable)

    def _offer(self, new: Field, members: list[Schema], nullable: bool) -> None:
        options = []
        for place, member in enumerate(members):
            if _values(member) is not None:
                options += [replace(each, member=place) for each in _options(member)]
                continue
            option = Field(member=place, is_telling=True, type_name=member.get("title", ""))
            self._fill(option, member)
            option.description = member.get("description", "")
            kind_name = _spelt_out(option.format) or _KIND_NAMES.get(option.kind, "Fields")
            option.label = _spelt_out(option.type_name) or kind_name
            options.append(option)
        if nullable:
            options.append(_fixed(None))
        if not (new.required or new.has_default):
            options.append(Field(kind="omitted", label="Leave it out"))
        is_flag = [each.get("type") for each in members] == ["boolean"] and len(options) == 2
        new.kind = "switch" if is_flag and type(new.default) is bool else "choice"
        new.parts = [*map(self._keep, options[::-1] if new.kind == "switch" else options)]
        new.members = len(members)

    def _put_behind_switch(self, new: Field) -> None:
        inner = replace(new, description="", required=True, nullable=False, has_default=False)
        off = Field(kind="omitted") if _may_be_left_out(new) else _fixed(None)
        new.kind = "switch"
        new.bounds = {}
        new.parts = [self._keep(off), self._keep(inner)]

    def _fill(self, new: Field, schema: Schema) -> None:
        """Shape a field for a schema that is no union. If nothing fits, it is a box for JSON."""
        new.bounds = {
            ours: schema[name]
            for theirs, ours in _BOUNDS.items()
            for name in (theirs, ours)
            if name in schema
        }
        kind = schema.get("type")
        if kind in ("integer", "number", "number or text"):
            new.kind = kind
        elif kind == "string":
            new.kind = "decimal" if schema.get("format") == "decimal" else "text"
            new.format = schema.get("format", "") if new.kind == "text" else ""
        elif kind == "array":
            self._fill_list(new, schema)
        elif kind == "object":
            self._fill_object(new, schema)

    def _fill_list(self, new: Field, schema: Schema) -> None:
        if "prefixItems" in schema and "items" not in schema:
            new.kind = "tuple"
            new.parts = [self.add(each) for each in schema["prefixItems"]]
            new.bounds = {}
        elif "prefixItems" not in schema and self._says_something(schema.get("items")):
            members = self._members(self._resolved(schema["items"]))
            if all("enum" in each or "const" in each for each in members):
                new.kind = "choices"
                new.parts = [self._keep(each) for member in members for each in _options(member)]
            else:
                new.kind = "list"
                new.parts = [self.add(schema["items"])]

    def _fill_object(self, new: Field, schema: Schema) -> None:
        if "properties" in schema:
            new.kind = "group"
            needed = schema.get("required", ())
            new.parts = [
                self.add(each, name, required=name in needed, is_telling=new.is_telling)
                for name, each in schema["properties"].items()
            ]
        elif self._says_something(schema.get("additionalProperties")):
            new.kind = "map"
            key = Field(kind="text", label="Name")
            names = _values(self._resolved(schema.get("propertyNames", {})))
            if names and all(isinstance(each, str) for each in names):
                self._offer(key, [{"enum": names}], nullable=False)
            number = self.add(schema["additionalProperties"])
            self.fields[number].label = schema["additionalProperties"].get("title", "Value")
            new.parts = [self._keep(Field(kind="tuple", parts=[self._keep(key), number]))]

    def _says_something(self, schema: Any) -> bool:
        return isinstance(schema, dict) and bool(self._resolved(schema))


def _may_be_left_out(new: Field) -> bool:
    """Say whether a group needs a switch for leaving it out, since an empty one may be meant."""
    is_group = new.kind in ("group", "tuple")
    return is_group and not (new.required or new.has_default or new.nullable)


def _values(schema: Schema) -> list[Any] | None:
    """Return all the values that fit a schema, if they can be listed."""
    if "const" in schema:
        return [schema["const"]]
    if "enum" in schema:
        return [*schema["enum"]]
    return [True, False] if schema.get("type") == "boolean" else None


def _options(schema: Schema) -> list[Field]:
    options = [*map(_fixed, _values(schema) or ())]
    for option, name in zip(options, schema.get("names", ()), strict=False):
        option.label = f"{_spelt_out(name.lower())} ({option.label})"
    return options


def _fixed(value: Any) -> Field:
    return Field(kind="fixed", label=in_words(value), default=value)


def _spelt_out(name: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]+", " ", name).strip()
    return words.title() if words.islower() else words
