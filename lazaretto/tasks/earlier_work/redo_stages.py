"""Runs a stage again in a redo.

`FirstStage` is the map at which a redo begins. It has the original's units, of which only the
chosen ones run. The others are taken from the log and not from the source, which may no longer have
them. `LaterStage` runs on its own items, each matched with a unit of the original.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from lazaretto.errors import SourceChanged
from lazaretto.evidence.masking import Masker, storable
from lazaretto.model.fitting import Fit, fit
from lazaretto.sources.base import BuiltIn, EarlierKeys, Entry, Source, Wrapped, is_real, resumed
from lazaretto.tasks.earlier_work.original import OldUnit
from lazaretto.tasks.earlier_work.taking import Verdict, Verdicts, copy_of
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.units.buffer import MERGED, REDONE
from lazaretto.tasks.units.calling import Caller
from lazaretto.values.digest import digest

_GONE = "The source has no item with this key now."
_RESTART = "`restart` runs the whole stage on the source as it is now."


@dataclass
class FirstStage:
    """The `RedoneStage` for the first map that has units to run again.

    With `is_confirmed`, an operator has vouched for what cannot be checked about the source.
    """

    verdicts: Verdicts
    caller: Caller
    options: StageOptions
    is_confirmed: bool
    # The numbers of the units that the redo itself has done out of turn, by their keys.
    early: dict[str, int]

    def wrap(self, source: Source[Any]) -> Source[Any]:
        return _Redone(source, self)


class _Redone(BuiltIn[Any]):
    """The units that the original had passed, and then those that it had not come to.

    A cursor has the source's own cursor, and how many units are behind it: as `passed` among those
    of the first kind, and as `count` after them.
    """

    def __init__(self, source: Source[Any], stage: FirstStage) -> None:
        self._source = source
        self._stage = stage
        self._verdicts = stage.verdicts
        self._old = stage.verdicts.old
        # The entries of the units that are to run, and the source's cursor after the last passed.
        self._to_run: dict[str, Entry[Any]] | None = None
        self._cursor: Any = None
        self._mended: set[str] = set()

    @property
    def reference(self) -> str:
        return REDONE + self._source.reference

    def total(self) -> int | None:
        return self._old.passed if self._old.state.sealed else self._source.total()

    def read(self, cursor: Any) -> Iterator[Entry[Any]]:
        return self.resume(cursor, lambda recent: (), changed=False)

    def read_changed(self, cursor: Any) -> Iterator[Entry[Any]]:
        return self.resume(cursor, lambda recent: (), changed=True)

    def resume(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[Any]]:
        is_in_rest = cursor and "passed" not in cursor
        if cursor and cursor["source"] and not (changed or is_in_rest):
            next(iter(self._source.read(cursor["source"])), None)  # It raises after a change.
        if self._to_run is None:
            self._to_run = self._look_through_source(checking=not (changed or is_in_rest))
        if is_in_rest:
            entries = resumed(self._source, cursor["source"], earlier, changed=changed)
            return self._rest(entries, cursor, earlier)
        return self._from_original(cursor["passed"] if cursor else 0)

    def _from_original(self, after: int) -> Iterator[Entry[Any]]:
        for unit in self._old.units(after, self._old.passed):
            yield self._from_log(unit, {"passed": unit.place, "source": self._cursor})
        if not self._old.state.sealed:
            entries = resumed(self._source, None, lambda recent: (), changed=False)
            yield from self._rest(entries, {"source": None}, lambda recent: ())

    def _from_log(self, unit: OldUnit, cursor: dict[str, Any]) -> Entry[Any]:
        to_run = (self._to_run or {}).get(unit.key)
        entry = to_run or Entry(unit.key, None, None)
        is_other = unit.key in self._mended or entry.key != unit.key
        was = None if entry.key != unit.key else unit
        inherited = self._verdicts.decide(
            entry, was, "other" if is_other else "same", may_copy=True
        )
        is_gone = not (to_run or inherited.origin or inherited.stays_skipped)
        fault = _GONE if is_gone else entry.fault
        return Entry(entry.key, entry.item, cursor, fault, entry.due, _inherited=inherited)

    def _rest(
        self, entries: Iterator[Entry[Any]], cursor: dict[str, Any], earlier: EarlierKeys
    ) -> Iterator[Entry[Any]]:
        old = self._old
        gone = deque(self._gone_ahead(earlier))
        taken = {*(key for _, key in gone), *(each.key for each in (self._to_run or {}).values())}
        count = cursor.get("count", old.passed)
        for entry in chain(entries, [None]):
            while gone and (not entry or gone[0][0] <= count + 1):
                count += 1
                # The feed puts the redo's own units in their places.
                if (key := gone.popleft()[1]) not in self._stage.early and (unit := old.unit(key)):
                    yield self._from_log(unit, cursor | {"count": count})
            if not entry or (key := storable(entry.key)) in taken:
                continue
            if not ((unit := old.unit(key)) and unit.place <= old.passed):
                count += 1
                cursor = {"source": entry.cursor, "count": count}
                verdict = self._verdicts.decide(entry, unit, self._fit(unit, entry), may_copy=True)
                yield replace(entry, cursor=cursor, _inherited=verdict)

    def _gone_ahead(self, earlier: EarlierKeys) -> list[tuple[int, str]]:
        """Return the numbers and keys of the units done out of turn that the source has lost.

        A unit may well take its own row out of a query's filter. `earlier` are here already.
        """
        old = self._old
        numbers = {unit.key: unit.number for unit in old.units(old.passed)} | self._stage.early
        keys = {*filter(is_real, numbers)}
        keys.difference_update(earlier(recent=False) if keys else ())
        for entry in self._source.read(None) if keys else ():
            keys.discard(storable(entry.key))
            if not keys or (entry.mark and not self._verdicts.has_key):
                return []
        return sorted((numbers[key], key) for key in keys)

    def _fit(self, unit: OldUnit | None, entry: Entry[Any]) -> Fit:
        """Compare an entry with a unit that the original has finished ahead of its turn."""
        may_vary = not entry.mark or self._verdicts.has_key
        is_other = unit and fit(unit.digest, digest(entry.item), may_vary=may_vary) == "other"
        return "other" if is_other else "same"

    def _must_run(self, unit: OldUnit) -> bool:
        if self._verdicts.is_chosen(unit):
            return True
        stage = self._stage
        return unit.outcome == "done" and not copy_of(
            unit.output, stage.caller.codec, stage.options
        )

    def _look_through_source(self, *, checking: bool) -> dict[str, Entry[Any]]:
        old = self._old
        was = old.cursor.source
        if checking and was and was != MERGED and not self._source.resumes(was):
            now = Masker().text(self._source.reference)
            if not self._stage.is_confirmed:
                raise SourceChanged(
                    f"The source was {was} in job {old.log.state.id}, and is now {now}. If it has "
                    f"the same items, `retry`. {_RESTART}"
                )
        if (
            checking
            and not old.lacks_facts
            and old.made_from.key != self._stage.caller.made_from.key
        ):
            self._check_keys()
        wanted = {unit.key for unit in old.units(0, old.passed) if self._must_run(unit)}
        found = {}
        by_position = False
        for count, entry in enumerate(self._source.read(None), 1):
            by_position = entry.mark is not None and not self._verdicts.has_key
            if (key := storable(entry.key)) in wanted:
                found[key] = replace(entry, key=key)
            if by_position and count <= old.passed:
                self._cursor = entry.cursor
            elif by_position or len(found) == len(wanted):
                break
        if self._verdicts.has_key:
            found |= self._given_a_key(wanted - found.keys())
        has_more = not old.lacks_facts and any(old.units(old.passed))
        if by_position and checking and (has_more or not old.still_has(self._source)):
            self._check_only_mended(wanted)
        return found

    def _given_a_key(self, missing: set[str]) -> dict[str, Entry[Any]]:
        """Find the rows that have got a key.

        A malformed or repeated row had none. Once fixed it has one, at the same position.
        """
        keyless = (key for key in missing if not is_real(key))
        wanted = {unit.place: unit.key for unit in filter(None, map(self._old.unit, keyless))}
        found = {}
        place = 0
        for entry in self._source.read(None) if wanted else ():
            known = self._old.unit(key := storable(entry.key))
            place = max(place + 1, known.place if known else 0)
            if not known and place in wanted:
                found[wanted[place]] = replace(entry, key=key)
        return found

    def _check_keys(self) -> None:
        """Check that no key means another item, now that the stage's `key=` has changed."""
        old = self._old
        old.match((storable(entry.key), digest(entry.item)) for entry in self._source.read(None))
        keys = (storable(entry.key) for entry in self._source.read(None))
        pairs = [(unit.key, key) for key in keys if (unit := old.matched_with(key))]
        if (old.done and not pairs) or any(is_real(was) and was != now for was, now in pairs):
            raise SourceChanged(
                f"The stage's key= gives other keys than it did in job {old.log.state.id}. Put it "
                f"back and `retry`. {_RESTART}"
            )

    def _check_only_mended(self, to_run: set[str]) -> None:
        """Keys are positions, so any other change would pair outputs with the wrong items."""
        old = self._old
        changed = f"The source has changed since job {old.log.state.id}"
        count = 0
        is_known = True
        for count, entry in enumerate(self._source.read(None), 1):  # noqa: B007
            unit = old.unit(entry.key)
            is_other = unit and fit(unit.digest, digest(entry.item)) == "other"
            if entry.key in to_run:
                self._mended |= {entry.key} if is_other else set()
            elif unit and unit.outcome == "done":
                is_known = is_known and bool(unit.digest)
                if is_other:
                    raise SourceChanged(f"{changed}: item {entry.key} is different. {_RESTART}")
        had = max([old.passed, *(int(u.key) for u in old.units(old.passed) if u.key.isdigit())])
        if count < had or (old.state.sealed and count > had and not is_known):
            raise SourceChanged(f"{changed}: it had {had} items, and has {count}. {_RESTART}")
        if not (is_known or self._stage.is_confirmed):
            raise SourceChanged(
                f"The source may have changed since job {old.log.state.id}, whose log cannot tell "
                f"which items differ. If only those of the chosen units do, `retry`. {_RESTART}"
            )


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
        """Return whether the item is a copied output, and so the same whatever its digest."""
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
