"""Which field of a form each of pydantic's errors belongs to."""

from collections.abc import Iterator, Sequence
from typing import Any

from lazaretto.operations.review_forms.drafts import Drafts
from lazaretto.operations.review_forms.fields import Field
from lazaretto.operations.review_forms.reading import Path
from lazaretto.values.answers import Fault


def placed(fields: list[Field], draft: Any, faults: Sequence[Fault]) -> list[Fault]:
    """`faults`, whose paths lead through the value, with paths that lead through the form."""
    return [*_place(Drafts(fields), fields[0], draft, [*faults], [])]


def _place(
    drafts: Drafts, field: Field, draft: Any, faults: list[Fault], path: Path
) -> Iterator[Fault]:
    parts = drafts.parts(field)
    if field.kind in ("choice", "switch") and draft["pick"] is not None:
        part = parts[draft["pick"]]
        faults = _of_member(part, field.members, faults) if field.members > 1 else faults
        is_shown = part.kind not in ("fixed", "omitted")
        inner = [*path, draft["pick"]] if is_shown else path
        yield from _place(drafts, part, draft.get("value"), faults, inner)
        return
    if field.kind == "choice":  # nothing is picked, so every member has objected
        faults = [Fault(text=each.text) for each in faults[:1]]
    places = _places(drafts, field, draft)
    for step, within in _by_first_step(faults).items():
        number = places.get(step)
        if number is None:
            named = step is not None and field.kind != "choices"
            for fault in within:
                where = ".".join(map(str, [step, *fault.path]))
                yield Fault(path=path, text=f"{where}: {fault.text}" if named else fault.text)
        elif field.kind == "map":
            # Pydantic names the key both for its own faults and for its value's.
            rows = [
                Fault(path=[0] if each.path == ["[key]"] else [1, *each.path], text=each.text)
                for each in within
            ]
            yield from _place(drafts, parts[0], draft[number], rows, [*path, number])
        else:
            part = parts[0 if field.kind == "list" else number]
            yield from _place(drafts, part, draft[number], within, [*path, number])


def _places(drafts: Drafts, field: Field, draft: Any) -> dict[str | int | None, int]:
    """The place of each part in the draft, by what pydantic calls it."""
    parts = drafts.parts(field)
    if field.kind == "group":
        return {part.name: number for number, part in enumerate(parts)}
    if field.kind == "map":
        names = [part.default for part in drafts.parts(drafts.parts(parts[0])[0])]
        keys = [key for key, _ in draft]
        keys = [names[k["pick"]] if names and k["pick"] is not None else str(k) for k in keys]
        return {key: number for number, key in enumerate(keys)}
    return {n: n for n in range(len(draft))} if field.kind in ("list", "tuple") else {}


def _of_member(member: Field, members: int, faults: list[Fault]) -> list[Fault]:
    """A union reports on each of its members in turn, under that one's name. With a tag, on one."""
    groups = _by_first_step(faults)
    whole = groups.pop(None, [])
    names: list[Any] = [name for name in groups if name == member.type_name]
    if not names and len(groups) == members:
        names = [[*groups][member.member]]
    return [*whole, *(fault for name in names or groups for fault in groups[name])]


def _by_first_step(faults: list[Fault]) -> dict[str | int | None, list[Fault]]:
    groups: dict[str | int | None, list[Fault]] = {}
    for fault in faults:
        step = fault.path[0] if fault.path else None
        groups.setdefault(step, []).append(Fault(path=fault.path[1:], text=fault.text))
    return groups
