"""A stage that a redo runs on its own items, each matched with a unit of the original."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

from lazaretto.evidence.masking import storable
from lazaretto.model.fitting import Fit, fit
from lazaretto.sources.base import EarlierKeys, Source, Wrapped
from lazaretto.sources.entry import Entry
from lazaretto.tasks.earlier_work.original import OldUnit
from lazaretto.tasks.earlier_work.verdicts import Verdict, Verdicts
from lazaretto.tasks.units.entries import resumed
from lazaretto.values.digest import digest


@dataclass
class LaterStage:
    """The `RedoneStage` for any stage but the map at which a redo begins.

    Attributes:
        may_copy: nothing but its item can have changed for a unit, so an output may be copied.
        is_derived: the items may come from redone work. Others may vary under their own keys.
        is_fresh: no unit may take an output from `reuse=`.
        by_digest: a key does not say which of the original's units an item is.
        bound: for a step or a loop, how all else that its function is given compares.
        redone_items: for a map over a redone stage's outputs, the numbers of those that ran.
        follows: the original's map was over the same outputs, with the same keys.
    """

    verdicts: Verdicts
    may_copy: bool = False
    is_derived: bool = False
    is_fresh: bool = False
    by_digest: bool = False
    bound: Fit = "same"
    redone_items: Container[int] | None = None
    follows: bool = False
    # Whether the items are known to be the original's, and one unit that no item was matched with.
    _is_unchanged = False
    _left_over: OldUnit | None = None

    def wrap(self, source: Source[Any]) -> Source[Any]:
        old = self.verdicts.old
        if old.is_known and old.state.kind == "map" and not self.verdicts.all_named:
            first = next(iter(source.read(None)), None)
            is_by_position = bool(first and first.mark) and not self.verdicts.has_key
            self._is_unchanged = is_by_position and old.lacks_facts and old.still_has(source)
            self.by_digest = (self.by_digest or is_by_position) and not self._is_unchanged
            if self.by_digest:
                self._left_over = old.match(map(self._described, source.read(None)))
        return _Judged(source, self._judge)

    def _described(self, entry: Entry[Any]) -> tuple[str, str | None]:
        return storable(entry.key), None if self._was_copied(entry) else digest(entry.item)

    def _was_copied(self, entry: Entry[Any]) -> bool:
        """Whether its item is an output that was copied, and so is the same whatever its digest."""
        return self.follows and not self._was_redone(entry)

    def _was_redone(self, entry: Entry[Any]) -> bool:
        return self.redone_items is not None and entry.cursor[1] in self.redone_items

    def _judge(self, entry: Entry[Any]) -> Verdict:
        unit, found = self._match(storable(entry.key), entry)
        found = found if self.bound == "same" or found == "other" else self.bound
        # An output that has run again may name a file or a row whose content is new.
        was_redone = self._was_redone(entry)
        may_copy = self.may_copy and (self.verdicts.once or not was_redone)
        verdict = self.verdicts.decide(entry, unit, found, may_copy=may_copy)
        verdict.is_fresh |= self.is_fresh or was_redone
        return verdict

    def _match(self, key: str, entry: Entry[Any]) -> tuple[OldUnit | None, Fit]:
        """Return the original's unit that the entry stands for, and how their inputs compare."""
        old = self.verdicts.old
        unit = old.matched_with(key) if self.by_digest else old.unit(key)
        if self._is_unchanged or (self._was_copied(entry) and (unit or not old.unit(key))):
            return unit, "same"
        if not unit:
            if self.by_digest and (other := self._left_over):
                return other._replace(key=key), "other" if other.digest else "unknown"
            is_taken = self.by_digest and old.unit(key)
            return None, "other" if self.is_derived or is_taken else "same"
        may_vary = old.state.kind == "map" and not (self.by_digest or self.is_derived)
        found = fit(unit.digest, digest(entry.item), may_vary=may_vary)
        # What cannot be seen of an item has no reason to differ, unless redone work went into it.
        return unit, "same" if found == "unknown" and not self.is_derived else found


class _Judged(Wrapped[Any]):
    """Another source, each of whose entries says what the redo does with it."""

    def __init__(self, source: Source[Any], judge: Callable[[Entry[Any]], Verdict]) -> None:
        super().__init__(source)
        self._judge = judge

    def _altered(self, entry: Entry[Any]) -> Entry[Any]:
        return replace(entry, _inherited=self._judge(entry))

    def resume(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[Any]]:
        return self._all_altered(resumed(self._source, cursor, earlier, changed=changed))
