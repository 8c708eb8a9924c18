"""Gives units the outputs that were paid for before, by `reuse=` or in a redo.

In a redo, `Verdicts` decides for each unit whether it is copied or run.
"""

from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from pydantic_core import from_json

from lazaretto.errors import Rejected, Unverified
from lazaretto.evidence.masking import storable
from lazaretto.model.events import Settled
from lazaretto.model.fitting import Fit
from lazaretto.model.records import untagged
from lazaretto.model.redo_plan import RedoPlan
from lazaretto.sources.base import Entry, Source
from lazaretto.tasks.earlier_work.original import OldStage, OldUnit
from lazaretto.tasks.earlier_work.reuse import Reuse
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.unit import key_for
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.pending import Pending
from lazaretto.tasks.units.reused import Earlier, Origin, ReusedUnits
from lazaretto.values.codec import Codec, check_with_verify
from lazaretto.values.digest import digest

_WAYS_OUT = "`retry` runs it, `supply` and `skip` do not, and `restart` runs the whole stage."


@dataclass(slots=True)
class Verdict:
    """What a redo has decided for one entry of a source.

    Attributes:
        key: its idempotency key, or None for the one that the first job would have given it.
        output: with `origin`, the JSON text of the output that it is to have without running.
        digest: what that output was made from.
        has_moved: that output had another key.
        stays_skipped: it is left out, as it was before.
        is_named: the operator has said that its output is wrong.
        is_fresh: it takes nothing from `reuse=`.
        objection, doubt: see `Earlier`.
    """

    key: str | None = None
    output: str = ""
    origin: Origin | None = None
    digest: str = ""
    has_moved: bool = False
    stays_skipped: bool = False
    is_named: bool = False
    is_fresh: bool = False
    objection: str = ""
    doubt: str = ""


class Verdicts:
    """Decides for each unit of one stage whether it is copied or run, and its idempotency key.

    Attributes:
        once: something in the stage is not idempotent, so no unit may run twice unasked.
        has_key: the stage has `key=`.
        all_named: the operator has asked for the whole stage, by `--stage` or by a restart.
    """

    def __init__(self, run: Run, plan: RedoPlan, old: OldStage, options: StageOptions) -> None:
        name = old.name
        self.old = old
        self.once = options.runs_once or name in plan.once
        self.has_key = options.key is not None
        self._edition = run.job_log.state.restarts.get(name, 0)
        self.all_named = plan.stage == name or bool(self._edition)
        self._plan = plan
        self._job_id = run.state.public_id
        self._named = {*plan.keys.get(name, ())}
        self._incomplete = {*plan.to_complete(name)}
        self._unsure = {*plan.unsure.get(name, ())}
        self._poisoned = plan.poisoned.get(name, {})
        self._job = f"job {old.log.state.id}"

    def first_key(self, key: str) -> str:
        """Return the idempotency key that the first job gave the unit with this key."""
        plan = self._plan
        name = self.old.name
        edition = plan.patches.get(name, {}).get(key) or plan.restarts.get(name, 0)
        return key_for(plan.first_job, name, key, edition)

    def _new_key(self, key: str) -> str:
        return key_for(self._job_id, self.old.name, key, self._edition)

    def is_chosen(self, unit: OldUnit) -> bool:
        """Return whether a unit is to run, whatever its input."""
        if unit.outcome == "deferred" or self.all_named or unit.key in self._named:
            return True
        is_skipped = unit.outcome == "skipped" and not self._plan.is_by_name
        return is_skipped or unit.key in self._incomplete

    def decide(
        self, entry: Entry[Any], unit: OldUnit | None, fit: Fit, *, may_copy: bool
    ) -> Verdict:
        """Judge an entry whose input compares with that of the original's `unit` as `fit` says."""
        key = storable(entry.key)
        if not unit and entry.mark and self._poisoned.get(key, entry.mark) != entry.mark:
            fit = "other"
        old_key = unit.key if unit else key
        if self.all_named or old_key in self._named:
            return Verdict(key=self._new_key(key), is_named=True, is_fresh=True)
        if fit == "same":
            verdict = self._same(key, old_key, unit, may_copy)
        else:
            verdict = Verdict(self._new_key(key))
        if unit and unit.outcome == "done":
            if self.once:
                verdict.objection = self._has_run(fit, may_copy)
            elif fit == "unknown":
                verdict.doubt = (
                    f"The log of {self._job} cannot tell whether this unit has had the same input "
                    "there, and so which idempotency key it needs. `retry` runs it with a new key, "
                    "and `restart` does that for the whole stage."
                )
        elif old_key in self._unsure and not verdict.stays_skipped:
            verdict.objection = (
                "This unit, or an inner step of it, is not idempotent, and may have had its effect "
                f"in {self._job} or in another redo of that. Here it would run from the start. "
                + _WAYS_OUT
            )
        return verdict

    def _same(self, key: str, old_key: str, unit: OldUnit | None, may_copy: bool) -> Verdict:
        kept = self.old.idempotency_key(old_key)
        verdict = Verdict(key=kept or (None if key == old_key else self.first_key(old_key)))
        if not unit:
            return verdict
        verdict.digest = unit.digest
        verdict.has_moved = key != old_key
        if unit.outcome == "done" and may_copy and not self.is_chosen(unit):
            verdict.output = unit.output
            verdict.origin = self.old.origin
        elif unit.outcome != "done" and not self.is_chosen(unit):
            verdict.stays_skipped = may_copy or self.once
        return verdict

    def _has_run(self, fit: Fit, may_copy: bool) -> str:
        how = "perhaps on another input"
        if fit == "same":
            why = "no longer fits" if may_copy else "may depend on outputs that have changed"
            how = f"and its output {why}"
        return f"This unit is not idempotent. It has run in {self._job}, {how}. {_WAYS_OUT}"


# Reused units are saved when there are so many, or they are so large, or so many seconds are up.
_MOST_UNITS = 20_000
_MOST_BYTES = 8 * 2**20
_MOST_SECONDS = 2.0
_NOT_KNOWN_YET = Origin("", 0, 0)


class RedoneStage(Protocol):
    """A stage that a redo runs."""

    verdicts: Verdicts

    def wrap(self, source: Source[Any]) -> Source[Any]:
        """Return a source whose entries each have a `Verdict` as their `_inherited`."""


def passes(data: Any, codec: Codec, options: StageOptions) -> bool:
    """Return whether a stored output fits the stage's type and its `verify=`."""
    try:
        if options.verify:
            check_with_verify(options.verify, codec, data)
        else:
            codec.decode(data)
    except (Rejected, Unverified):
        return False
    return True


def copy_of(text: str, codec: Codec, options: StageOptions) -> tuple[Any] | None:
    """Return an original's output as JSON data, migrated if need be, or None if it is unfit."""
    data = from_json(text)
    if passes(data, codec, options):
        return (data,)
    try:
        codec.decode(data)
    except Rejected:
        if options.migrate:
            data = codec.encode(options.migrate(untagged(data)))
            return (data,) if passes(data, codec, options) else None
    return None


class Taking:
    """Looks for an output that is paid for, for each entry of a `Feed`, before that becomes a unit.

    Reused units are gathered here, and go on with the next unit that has to run. So they cost no
    call and no checkpoint of their own, and do not break up a batch.

    Attributes:
        should_flush: enough reused outputs have gathered to be saved, by `carrier`.
        reads_twice: an iterator has to be kept, so that it can be read again.
        notice: what operators should know of the reuse.
    """

    def __init__(
        self, run: Run, caller: Caller, options: StageOptions, redo: RedoneStage | None
    ) -> None:
        self._run = run
        self._stage = caller.stage
        self._codec = caller.codec
        self._options = options
        self._redo = redo
        self._reuse = Reuse(run, caller, options) if options.reuse else None
        self.should_flush = False
        self.reads_twice = redo is not None
        self.notice = self._reuse.notice if self._reuse else ""
        self._gathered = ReusedUnits()
        # Since the last carrier, whether or not they have gone on.
        self._count = 0
        self._bytes = 0
        self._due_at = monotonic() + _MOST_SECONDS
        # The last entry that was not taken, with its hash.
        self._missed: tuple[Entry[Any] | None, str | None] = None, None

    def wrap(self, source: Source[Any]) -> Source[Any]:
        """Return the source that the stage is really to read."""
        return self._redo.wrap(source) if self._redo else source

    def takes(self, number: int, entry: Entry[Any]) -> bool:
        """Return True if the entry needs no call of its own."""
        verdict: Verdict | None = entry._inherited
        if verdict:
            if verdict.origin and (copy := copy_of(verdict.output, self._codec, self._options)):
                size = len(verdict.output)
                self._gather(number, entry, verdict.digest, copy[0], size, verdict.origin)
                self._gathered.ran += [entry.key] * verdict.has_moved
                return True
            if verdict.stays_skipped:
                return False
        if not (reuse := self._reuse) or entry.fault:
            return False
        hashed = reuse.hash_of(entry)
        self._missed = entry, hashed
        if not hashed:
            return False
        found = None if verdict and verdict.is_fresh else reuse.find(hashed, entry)
        if not (found and passes(found[0], self._codec, self._options)):
            found = reuse.find_own(hashed)
        if not found and (equal := reuse.under_way(hashed, entry)):
            self._gathered.equals[len(self._gathered.numbers)] = equal
            found = None, 0, _NOT_KNOWN_YET
        if found:
            self._gather(number, entry, digest(entry.item), *found)
            self._gathered.ran += [entry.key] * (verdict is not None)
        return found is not None

    def _gather(
        self, number: int, entry: Entry[Any], made_from: str, data: Any, size: int, origin: Origin
    ) -> None:
        units = self._gathered
        units.numbers.append(number)
        units.keys.append(entry.key)
        units.digests.append(made_from)
        units.outputs.append(data)
        units.origins.append(origin)
        units.size += size
        units.cursor = entry.cursor
        if entry._inherited and entry._inherited.key:
            units.idempotency_keys[entry.key] = entry._inherited.key
        self._count += 1
        self._bytes += size
        if self._count >= _MOST_UNITS or self._bytes >= _MOST_BYTES or monotonic() > self._due_at:
            self.should_flush = True

    def carrier(self) -> Pending | None:
        """Return what takes the gathered units on, where no unit that runs has come to do it."""
        self.should_flush = False
        self._count = 0
        self._bytes = 0
        self._due_at = monotonic() + _MOST_SECONDS
        if not (units := self._take()):
            return None
        pending = Pending(self._stage, units.numbers[-1], Entry(units.keys[-1], None, units.cursor))
        pending.earlier = Earlier(before=units, is_reused=True)
        return pending

    def _take(self) -> ReusedUnits | None:
        if not (units := self._gathered).numbers:
            return None
        self._gathered = ReusedUnits()
        return units

    def attach(self, pending: Pending) -> None:
        """Give a unit that was not taken all that is known of it from other jobs."""
        entry = pending.entry
        pending.earlier = earlier = Earlier(before=self._take())
        verdict: Verdict | None = entry._inherited
        if verdict and self._redo:
            earlier.key = verdict.key or self._redo.verdicts.first_key(entry.key)
            earlier.stores_key = verdict.key is not None
            if verdict.stays_skipped:
                pending.saved = Settled(unit=pending.number, key=entry.key, outcome="skipped")
                pending.digest = verdict.digest
            elif verdict.objection and not pending.saved:
                earlier.objection = verdict.objection
                pending.has_history = True
                pending.alone = True
            elif verdict.doubt:
                has_asked = self._run.state.failures_at(pending.place).cause == "source_changed"
                earlier.doubt = "" if has_asked else verdict.doubt
        if not (reuse := self._reuse) or entry.fault or pending.saved:
            return
        missed, hashed = self._missed
        earlier.input_hash = hashed if missed is entry else reuse.hash_of(entry)
        if earlier.input_hash:
            reuse.will_run(earlier, is_ordinary=missed is entry and not pending.has_history)
            if verdict and verdict.is_named:
                reuse.recall(earlier.input_hash, now=not self._options.shares_checkpoints)

    def close(self) -> None:
        """Close `reuse=` as the stage is left, finished or not."""
        if self._reuse:
            self._reuse.close()
