"""Numbers as a person has typed them. A float alone would make 25.1 of 25.10, and round long ones.

The digits stay with a number until it is known which type takes it.
"""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from pydantic import ValidationError

from lazaretto.model.records import TAG, is_tagged, untagged


class Number(float):
    """A number with a fraction or an exponent, and the `text` that it was typed as."""

    text: str

    def __init__(self, text: str) -> None:
        if not math.isfinite(self):
            raise ValueError(f"{text:.30} is too large for a number")
        self.text = text


class _Probe:
    """Stands in a number's place, so that pydantic's errors say which type is wanted there."""

    def __init__(self, number: Number) -> None:
        self.number = number
        self.wanted: set[str] = set()

    def value(self) -> float | Decimal | str:
        exact = Decimal(self.number.text)
        is_rounded = exact != Decimal(repr(float(self.number)))
        if "decimal" in self.wanted or (is_rounded and self.wanted <= {"int"}):
            return exact
        return self.number.text if self.wanted == {"string"} else float(self.number)


def parse_typed(text: str | bytes, **options: Any) -> Any:
    """Return the value of JSON that a person has typed. Raises `ValueError`."""
    try:
        return json.loads(text, parse_float=Number, **options)
    except RecursionError:
        raise ValueError("nested too deep") from None


def replaced(data: Any, kind: type, by: Callable[[Any], Any]) -> Any:
    """Return a copy of JSON data with `by(value)` for each value of that kind, taken in order."""
    if type(data) is dict:
        return {name: replaced(each, kind, by) for name, each in data.items()}
    if type(data) is list:
        return [replaced(each, kind, by) for each in data]
    return by(data) if isinstance(data, kind) else data


def with_digits(data: Any) -> Any | None:
    """Return what is stored for data that holds a `Number`, or None if it holds none."""
    found: list[float] = []
    replaced(data, float, found.append)
    if not any(isinstance(each, Number) for each in found):
        return None
    texts = [getattr(each, "text", None) for each in found]
    return {TAG: "typed", "value": replaced(data, Number, float), "numbers": texts}


def has_digits(stored: Any) -> bool:
    return is_tagged(stored) and "numbers" in stored


def as_typed(stored: Any) -> Any:
    """Return the data that a person gave, with each `Number` in it back."""
    data = untagged(stored)
    if has_digits(stored):
        texts = iter(stored["numbers"])
        return replaced(data, float, lambda plain: Number(t) if (t := next(texts)) else plain)
    if type(data) is not dict:
        return data
    # Format 1 kept digits only for the fields of a patch, each in an object of its own.
    return {
        name: Number(each["value"]) if is_tagged(each) and each[TAG] == "number" else each
        for name, each in data.items()
    }


def for_type(data: Any, validate: Callable[[Any], object]) -> tuple[Any, bool]:
    """Return `data` with each `Number` as the float, decimal or text that `validate` wants there.

    Where any type would do, it is a float unless that would round it. The flag says whether there
    is such a decimal, which no annotation would bring back from JSON.
    """
    probes: list[_Probe] = []

    def probe(number: Number) -> _Probe:
        probes.append(_Probe(number))
        return probes[-1]

    probed = replaced(data, Number, probe)
    if not probes:
        return data, False
    try:
        validate(probed)
    except ValidationError as error:
        for problem in error.errors():
            if isinstance(found := problem["input"], _Probe):
                is_decimal = problem.get("ctx", {}).get("class") == "Decimal"
                found.wanted.add("decimal" if is_decimal else problem["type"].partition("_")[0])
    except Exception:  # The type's own validator has met a probe. A decimal loses nothing.
        for each in probes:
            each.wanted.add("decimal")
    is_untold = any(not each.wanted and type(each.value()) is Decimal for each in probes)
    return replaced(probed, _Probe, _Probe.value), is_untold
