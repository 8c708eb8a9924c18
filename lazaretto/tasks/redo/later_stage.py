"""A stage that a redo runs on its own items, each matched with a unit of the original."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from lazaretto.evidence.masking import storable
from lazaretto.sources.base import BuiltIn, EarlierKeys, Source, Wrapped
from lazaretto.sources.entry import Entry
from lazaretto.tasks.redo.inputs import InputTable, hash_of, is_as_it_was
from lazaretto.tasks.redo.verdicts import Verdicts
from lazaretto.tasks.units.entries import read_from
from lazaretto.tasks.units.reused import Inherited

Judge = Callable[[Entry[Any]], Inherited]


@dataclass
class LaterStage:
    """The `RedoneStage` for any stage that runs on its own items.

    `judge_for` takes the source, and returns the function that decides what to do with each entry.
    """

    verdicts: Verdicts
    judge_for: Callable[[Source[Any]], Judge]
    reads_twice: bool = False
    check: Callable[[], None] = lambda: None

    def wrap(self, source: Source[Any]) -> Source[Any]:
        return _Judged(source, self.judge_for(source))

    def first_key(self, key: str) -> str:
        return self.verdicts.first_key(key)


def with_nothing_to_copy(verdicts: Verdicts, *, has_same_items: bool) -> LaterStage:
    """For a stage that is to run whole, or in which the original has finished no unit."""

    def judge(entry: Entry[Any]) -> Inherited:
        key = storable(entry.key)
        if has_same_items:
            return verdicts.same(key, key, may_copy=False)
        return verdicts.other(key, may_replace_one=False)

    return LaterStage(verdicts, lambda source: judge)


def by_hash(
    verdicts: Verdicts,
    source: Source[Any],
    old: InputTable,
    may_copy: Callable[[], bool],
    *,
    keys_shift: bool,
    hash_entry: Callable[[Entry[Any]], str | None] = lambda entry: hash_of(entry.item),
) -> Judge:
    """For items whose old hashes are known. With `keys_shift`, their keys are only positions."""

    def with_same_key(entry: Entry[Any]) -> Inherited:
        key = storable(entry.key)
        if (was := old.of(key)) and was[0] == hash_entry(entry):
            return verdicts.same(key, key, may_copy=may_copy())
        return verdicts.other(key, may_replace_one=verdicts.was_done(key))

    if not keys_shift:
        return with_same_key
    new = InputTable((storable(entry.key), hash_entry(entry)) for entry in source.read(None))
    done = (unit.key for unit in verdicts.old.units() if unit.outcome == "done")
    some_have_changed = any(new.key_with(old.of(key)) is None for key in done)

    def wherever_it_was(entry: Entry[Any]) -> Inherited:
        key = storable(entry.key)
        now = new.of(key)
        if now and now[0] == hash_entry(entry) and (old_key := old.key_with(now)):
            return verdicts.same(key, old_key, may_copy=may_copy())
        return verdicts.other(key, may_replace_one=some_have_changed)

    return wherever_it_was


def by_key(
    verdicts: Verdicts, source: Source[Any], may_copy: Callable[[], bool], *, has_key: bool
) -> Judge:
    """For items that do not come from the job's outputs: the same key is the same input."""
    old = verdicts.old
    first = next(iter(source.read(None)), None)
    if first and first.mark and not has_key and not is_as_it_was(source, old.cursor):
        return by_mark(verdicts, source, may_copy)
    return lambda entry: verdicts.same(key := storable(entry.key), key, may_copy=may_copy())


def by_mark(verdicts: Verdicts, source: Source[Any], may_copy: Callable[[], bool]) -> Judge:
    """Where nothing better is known of the old items than what checkpoints have of them."""
    marks = sorted(verdicts.old.marks(source).items(), key=lambda pair: (len(pair[0]), pair[0]))
    old = InputTable(marks)
    return by_hash(verdicts, source, old, may_copy, keys_shift=True, hash_entry=lambda e: e.mark)


class _Judged(Wrapped[Any]):
    """Another source, each of whose entries says what the redo does with it."""

    def __init__(self, source: Source[Any], judge: Judge) -> None:
        super().__init__(source)
        self._judge = judge

    def _altered(self, entry: Entry[Any]) -> Entry[Any]:
        return replace(entry, _inherited=self._judge(entry))

    def resume(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[Any]]:
        if isinstance(self._source, BuiltIn):
            return self._all_altered(self._source.resume(cursor, earlier, changed=changed))
        return self._all_altered(read_from(self._source, cursor, changed=changed))
