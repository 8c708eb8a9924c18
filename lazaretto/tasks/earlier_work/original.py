"""Reads the job that a redo is of, from its own log and those of its shards and children."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

from pydantic_core import to_json

from lazaretto.errors import Rejected, SourceChanged
from lazaretto.model import events as ev
from lazaretto.model.fitting import BY_POSITION, BY_SOURCE
from lazaretto.model.parts import Stage
from lazaretto.model.redo_plan import OldChild, RedoPlan
from lazaretto.model.state import JobState
from lazaretto.model.totals import StageTotals
from lazaretto.sources.base import Source
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.rows import early_rows, parts_of, rows
from lazaretto.storage.log.writer import Log
from lazaretto.storage.scratch import ScratchTables
from lazaretto.tasks.units.buffer import REDONE
from lazaretto.tasks.units.reused import Origin
from lazaretto.values.digest import digest

_UNITS = "SELECT rowid, key, outcome, output, digest, number FROM units"


class OldUnit(NamedTuple):
    """A unit that has an outcome in the original."""

    # From 1, in the order of its stage.
    place: int
    key: str
    outcome: str
    # As JSON text.
    output: str
    digest: str
    number: int


class OldStage:
    """One stage of the original.

    Attributes:
        state: as the original's own log has it. It is empty if that has no checkpoint.
        is_known: whether the original has any outcome in it.
        lacks_facts: it was begun in format 1, whose log does not say what work was made from.
    """

    def __init__(self, log: Log, name: str) -> None:
        self.log = log
        self.name = name
        self.is_known = name in log.state.stages
        self.lacks_facts = log.state.begun_in == 1
        self.state = log.state.stages.get(name) or Stage(first=0, last=0)

    @cached_property
    def workers(self) -> list[Log]:
        """Return the logs in which the stage's units were run."""
        if not self.state.sharded:
            return [self.log] * self.is_known
        if len(self._shards) < len(self.state.children) and not self.state.sealed:
            raise Rejected(f"A shard of job {self.log.state.id} has been deleted.")
        return [shard for shard in self._shards if self.name in shard.state.stages]

    @cached_property
    def _shards(self) -> list[Log]:
        return [*Catalog(self.log.reader.store).views(self.state.children)]

    @property
    def holders(self) -> list[Log]:
        """Return the logs that have the stage's outputs."""
        return [self.log] if self.state.sealed else self.workers

    @property
    def stages(self) -> list[Stage]:
        return [log.state.stages[self.name] for log in self.holders]

    @cached_property
    def made_from(self) -> ev.MadeFrom:
        return self.state.made_from.with_reads_of(stage.made_from for stage in self.stages)

    @cached_property
    def skipped(self) -> set[str]:
        return {key for stage in self.stages for key in stage.skipped}

    @property
    def done(self) -> int:
        return sum(stage.done + len(stage.early) for stage in self.stages)

    @property
    def passed(self) -> int:
        """Return how many of `units` come first in the stage's order, with no gap between them."""
        return self.state.cursor.unit if self.state.sealed or not self.state.sharded else 0

    @property
    def has_raised(self) -> bool:
        return any(each.fate == "raise" for each in self.log.state.failed_units(self.name))

    @cached_property
    def cursor(self) -> ev.Cursor:
        """Return the furthest cursor that is known in the stage's own source."""
        cursors = (log.state.stages[self.name].cursor for log in self.workers)
        cursor = max(cursors, key=lambda each: each.unit, default=self.state.cursor)
        if not cursor.source.startswith(REDONE):
            return cursor
        source = cursor.source.removeprefix(REDONE)
        position = (cursor.position or {}).get("source")
        return cursor.model_copy(update={"source": source, "position": position})

    def checkpoints(self) -> Iterator[tuple[Log, int, ev.Checkpoint]]:
        """Yield each of the stage's checkpoints, with its log and its record's number."""
        for log in self.workers:
            stage = log.state.stages[self.name]
            for record in log.reader.scan(log.state, stage.first, stage.last):
                yield from ((log, record.seq, part) for part in parts_of(record, self.name))

    @cached_property
    def totals(self) -> StageTotals:
        """Return the stage's time and cost in the original and its shards."""
        totals = StageTotals()
        for log in self._shards if self.state.sharded else [self.log]:
            totals.add(log.reader.totals(log.state).stages.get(self.name) or StageTotals())
        return totals

    @cached_property
    def reused(self) -> ev.Reused:
        """Return the count of the outputs that the original itself took from other jobs."""
        return reduce(ev.Reused.plus, (stage.reused for stage in self.stages), ev.Reused())

    @cached_property
    def origin(self) -> Origin:
        """Return the job that has the outputs, and what one cost on average, there or before."""
        totals = self.totals
        # A restart has had some units run twice.
        count = max(1, self.done, totals.units + self.reused.units)
        usd = totals.usd - totals.usd_lost + self.reused.usd
        return Origin(self.log.state.id, usd / count, (totals.ms + self.reused.ms) / count)

    def idempotency_keys(self) -> Iterator[tuple[str, str]]:
        """Yield the idempotency keys of the units that did not have the first job's."""
        for log, seq, part in self.checkpoints():
            if part.idempotency_keys:
                yield from log.reader.values.read(part.idempotency_keys, seq).items()

    def ran(self) -> Iterator[str]:
        """Yield the keys of the units that were not copied, in a stage of a redo."""
        for log, seq, part in self.checkpoints():
            yield from log.reader.values.read(part.ran, seq) if part.ran else ()

    def still_has(self, source: Source[Any]) -> bool:
        """Return whether a source whose keys are positions finds its finished items unchanged."""
        cursor = self.cursor
        if not (cursor.position and source.resumes(cursor.source) and source._checks_all_before):
            return False
        try:
            next(iter(source.read(cursor.position)), None)
        except SourceChanged:
            return False
        return True

    @cached_property
    def _db(self) -> ScratchTables:
        db = ScratchTables(
            "units (key, outcome, output, digest, number, match)",
            "idempotency (key PRIMARY KEY, value) WITHOUT ROWID",
        )
        for log in self.holders:
            for found in (rows(log, self.name), early_rows(log, self.name)):
                units = (
                    (r.key, r.outcome, to_json(r.output).decode(), r.digest, r.unit) for r in found
                )
                db.executemany("INSERT INTO units VALUES (?, ?, ?, ?, ?, NULL)", units)
        db.execute("CREATE INDEX by_key ON units (key)")
        db.executemany("INSERT OR REPLACE INTO idempotency VALUES (?, ?)", self.idempotency_keys())
        return db

    def load(self) -> None:
        """Read now all that looking a unit up will need."""
        _ = self._db, self.origin

    def units(self, after: int = 0, up_to: int = 2**62) -> Iterator[OldUnit]:
        select = f"{_UNITS} WHERE rowid > ? AND rowid <= ?"
        return map(OldUnit._make, self._db.execute(select, (after, up_to)))

    def unit(self, key: str) -> OldUnit | None:
        return self._first("key = ?", key)

    def _first(self, condition: str, *values: object) -> OldUnit | None:
        found = self._db.execute(f"{_UNITS} WHERE {condition} LIMIT 1", values).fetchone()
        return found and OldUnit(*found)

    def match(self, items: Iterable[tuple[str, str | None]]) -> OldUnit | None:
        """Pair each key and digest with a unit that was made from such an item, wherever it was.

        One under the same key comes first, and is taken on trust for a digest of None. Returns a
        unit that is done and has no match, if there is one.
        """
        db = self._db
        db.executescript(
            "UPDATE units SET match = NULL; DROP TABLE IF EXISTS items; "
            "CREATE TABLE items (key, digest); "
            "CREATE INDEX IF NOT EXISTS by_match ON units (match, digest);"
        )
        db.executemany("INSERT INTO items VALUES (?, ?)", items)
        db.executemany(
            "UPDATE units SET match = ?1 WHERE key = ?1 AND digest = coalesce(?2, digest)",
            db.execute("SELECT * FROM items"),
        )
        db.executemany(
            "UPDATE units SET match = ?1 WHERE NOT EXISTS (SELECT 1 FROM units WHERE match = ?1) "
            "AND rowid = (SELECT rowid FROM units WHERE match IS NULL AND digest = ?2 LIMIT 1)",
            db.execute("SELECT * FROM items"),
        )
        return self._first("match IS NULL AND outcome = 'done'")

    def matched_with(self, key: str) -> OldUnit | None:
        return self._first("match = ?", key)

    def idempotency_key(self, key: str) -> str | None:
        """Return a unit's idempotency key, or None if it is the one that the first job gave."""
        found = self._db.execute("SELECT value FROM idempotency WHERE key = ?", (key,)).fetchone()
        return found and str(found[0])


def ancestry(log: Log) -> Iterator[Log]:
    """Yield a job's log, then that of the job which it redoes, and so on, while they are kept."""
    yield log
    for original in Catalog(log.reader.store).views([log.state.redo.id] if log.state.redo else []):
        yield from ancestry(original)


def logs_behind(log: Log) -> list[JobState]:
    """Return the job and its shards, as far as they may have commits that their logs lack."""
    shards = Catalog(log.reader.store).views(log.state.open_shards)
    return [each.state for each in (log, *shards) if each.state.uncopied]


def children_of(logs: Sequence[Log], name: str) -> list[OldChild]:
    """Return a delegation's children. A redo that copied the whole stage does not name them."""
    for log in logs:
        if not (stage := log.state.stages.get(name)) or stage.sharded:
            break
        if stage.spawned:
            plan, copies, numbers = handed_over(log, name)
            firsts = log.reader.values.read(plan.calls, stage.spawned) if plan.calls else []
            calls = (ev.Call(**first.get("call", {})) for first in firsts)
            found = [each.model_copy(update={"unit": n}) for n, each in copies.items()]
            for number, job_id, call in zip(numbers, plan.children, calls, strict=True):
                found.append(OldChild(unit=number, id=job_id, digest=digest_of_call(call)))
            return sorted(found, key=lambda each: each.unit)
    return []


def handed_over(log: Log, name: str) -> tuple[ev.Spawned, dict[int, OldChild], list[int]]:
    """Return a delegation's record, its copied units, and the numbers of those with a child."""
    seq = log.state.stages[name].spawned
    plan = log.spawned(name)
    stored = log.reader.values.read(plan.copies, seq) if plan.copies else {}
    copies = {int(number): OldChild(**each) for number, each in stored.items()}
    # A fork begins with outputs that need no child.
    numbers = [number for number in range(1, (plan.total or 0) + 1) if number not in copies]
    return plan, copies, numbers[len(numbers) - len(plan.children) :]


def digest_of_call(call: ev.Call) -> str:
    return digest(to_json([call.args, call.kwargs, call.exact]))


# In `RedoPlan.unsure`, it stands for the children that another redo has started.
ANY_CHILD = ""


def children_to_redo(log: Log) -> dict[str, list[Log]]:
    """Return the job's children that have units to redo, by the stages that they worked for."""
    logs = [*ancestry(log)]
    catalog = Catalog(log.reader.store)
    found = {}
    for name in log.state.stages:
        ids = [child.id for child in children_of(logs, name)]
        if ids and (children := [*filter(has_units_to_redo, catalog.views(ids))]):
            found[name] = children
    return found


def has_units_to_redo(log: Log) -> bool:
    """Return whether a child, or any child of that, has skipped a unit or gone on without one."""
    state = log.state
    has_skipped = any(stage.skipped or stage.incomplete for stage in state.stages.values())
    return has_skipped or bool(state.last_raised or children_to_redo(log))


class History:
    """What a redo needs from the logs of an ended job, its shards and its children.

    Attributes:
        earlier_plan: its own, if it is a redo.
        once, unsure, patches, poisoned, keyed: see `RedoPlan`.
        failed_in: the stages in which a unit has failed.
        unit_usd: what failures and inner steps have cost, and checkpoints that hold one unit.
        saved_alone: for each stage, how many units have a checkpoint and a cost of their own.
        redos: the jobs that have redone it already.
    """

    def __init__(self, log: Log) -> None:
        redo = log.state.redo
        before = redo and RedoPlan.model_validate(log.reader.values.read(redo.plan, 1))
        self.earlier_plan = before or None
        self.once = {*before.once} if before else set[str]()
        self.unsure: dict[str, set[str]] = defaultdict(set)
        self.patches: dict[str, dict[str, int]] = defaultdict(dict)
        self.poisoned: dict[str, dict[str, str]] = defaultdict(dict)
        self.keyed: dict[str, str] = {}
        self.failed_in: set[str] = set()
        # The stages that have had `transaction=`, whose units write no intents.
        self._committed: set[str] = set()
        self.unit_usd: dict[tuple[str, str], float] = defaultdict(float)
        self.saved_alone = Counter[str]()
        self._catalog = Catalog(log.reader.store)
        for stage, keys in before.unsure.items() if before else ():
            self.unsure[stage] |= {*keys}
        self._read(log)
        self.redos = []
        for other in self._catalog.views(log.reader.redos()):
            self.redos.append(other.state.id)
            self._read_other_redo(other)

    def _read(self, log: Log) -> None:
        for record in log.reader.scan(log.state, 1, log.state.seq):
            for part in record.event.parts if isinstance(record.event, ev.Checkpoint) else ():
                self._note_cost(part)
            for event in ev.within(record.event):
                self._note(event, record.seq)
            if isinstance(spawned := record.event, ev.Spawned):
                for child in self._catalog.views(spawned.children):
                    if spawned.sharded:
                        self._read(child)
                    elif self._intents(child, deep=True):
                        self.once.add(spawned.stage)

    def _note_cost(self, part: ev.Checkpoint) -> None:
        done = [unit.key for unit in part.units if unit.outcome == "done"]
        # What a copy says was spent or saved is that of its whole stage.
        usd = 0 if part.copied else part.usd + part.reused.usd
        if len(done) == 1 and usd and not (part.early or part.span):
            self.unit_usd[part.stage, done[0]] += usd
            self.saved_alone[part.stage] += 1

    def _note(self, event: object, seq: int) -> None:
        if isinstance(event, ev.Commits):
            self.once.add(event.stage)
            self._committed.add(event.stage)
        place = getattr(event, "place", None)
        if not (isinstance(place, ev.Place) and place.part == "unit" and place.stage):
            return
        key = place.key or ""
        if place.keyed:
            self.keyed[place.stage] = "" if place.keyed in (BY_POSITION, BY_SOURCE) else place.keyed
        if isinstance(event, ev.Spending):
            self.unit_usd[place.stage, key] += event.usd
        match event:
            case ev.Intent(once=True):
                self.once.add(place.stage)
            case ev.Failure():
                self.failed_in.add(place.stage)
                if event.verdict != "retry" and place.mark and place.keyed == BY_POSITION:
                    self.poisoned[place.stage].setdefault(key, place.mark)
                if event.cause == "outcome_unknown":
                    self.unsure[place.stage].add(key)
            case ev.Action(action="patch"):
                self.patches[place.stage][key] = seq
        # A redo begins its unit anew, and would come to that step again.
        if isinstance(event, ev.Intent) and event.once and place.step:
            self.unsure[place.stage].add(key)

    def _read_other_redo(self, log: Log) -> None:
        for name, stage in log.state.stages.items():
            if stage.spawned and not stage.sharded:
                self.unsure[name].add(ANY_CHILD)
        for intent in self._intents(log, deep=False):
            self.once.add(name := intent.place.stage or "")
            if intent.place.part == "unit":
                self.unsure[name].add(intent.place.key or "")
            else:
                self._committed.add(name)
        if self._committed and (not log.state.ending or logs_behind(log)):
            raise Rejected(
                f"Job {log.state.id} redoes it already, and may have committed more than its log "
                "shows. Wait until that job has ended, or redo that job."
            )
        for name in self._committed:
            self.unsure[name].update(OldStage(log, name).ran())

    def _intents(self, log: Log, *, deep: bool) -> list[ev.Intent]:
        """Return the intents of all that must run once, in a job and its shards.

        One at a stage's set-up stands for `transaction=`. With `deep`, any children count too.
        """
        found: list[ev.Intent] = []
        for record in log.reader.scan(log.state, 1, log.state.seq):
            found += (e for e in ev.within(record.event) if isinstance(e, ev.Intent) and e.once)
            if isinstance(record.event, ev.Commits):
                found.append(ev.Intent(place=ev.Place(part="setup", stage=record.event.stage)))
            if isinstance(spawned := record.event, ev.Spawned) and (deep or spawned.sharded):
                for child in self._catalog.views(spawned.children):
                    found += self._intents(child, deep=deep)
        return found
