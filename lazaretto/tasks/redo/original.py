"""The job that a redo is of, read from its log and those of its shards."""

import sqlite3
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from pydantic_core import to_json

from lazaretto.errors import Rejected
from lazaretto.model import events as ev
from lazaretto.model.parts import Stage
from lazaretto.sources.base import Source
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.rows import early_rows, parts_of, rows
from lazaretto.storage.log.writer import Log
from lazaretto.storage.reuse.index import Origin

# Begins the reference of a stage that a redo has put together from its original and its source.
REDONE = "redo of "


class OldUnit(NamedTuple):
    """A unit that has an outcome in the original."""

    # From 1, in the order of its stage.
    place: int
    key: str
    outcome: str
    # As JSON text.
    output: str


class OldStage:
    """One stage of the original.

    Attributes:
        state: as the original's own log has it. It is empty if that has no checkpoint.
        is_known: whether the original has any outcome in it.
    """

    def __init__(self, log: Log, name: str) -> None:
        self.log = log
        self.name = name
        self.is_known = name in log.state.stages
        self.state = log.state.stages.get(name) or Stage(first=0, last=0)

    @cached_property
    def workers(self) -> list[Log]:
        """The logs in which its units were run."""
        if not self.state.sharded:
            return [self.log] * self.is_known
        shards = [*Catalog(self.log.reader.store).views(self.state.children)]
        if len(shards) < len(self.state.children) and not self.state.sealed:
            raise Rejected(f"A shard of job {self.log.state.id} has been deleted.")
        return [shard for shard in shards if self.name in shard.state.stages]

    @property
    def holders(self) -> list[Log]:
        """Those that have its outputs."""
        return [self.log] if self.state.sealed else self.workers

    @property
    def stages(self) -> list[Stage]:
        return [log.state.stages[self.name] for log in self.holders]

    @cached_property
    def skipped(self) -> set[str]:
        return {key for stage in self.stages for key in stage.skipped}

    @property
    def done(self) -> int:
        return sum(stage.done + len(stage.early) for stage in self.stages)

    @property
    def passed(self) -> int:
        """How many of `units` come first in the stage's order, with no gap between them."""
        return self.state.cursor.unit if self.state.sealed or not self.state.sharded else 0

    @property
    def has_raised(self) -> bool:
        return any(each.fate == "raise" for each in self.log.state.failed_units(self.name))

    @cached_property
    def cursor(self) -> ev.Cursor:
        """The furthest that is known in its own source."""
        cursors = (log.state.stages[self.name].cursor for log in self.workers)
        cursor = max(cursors, key=lambda each: each.unit, default=self.state.cursor)
        if not cursor.source.startswith(REDONE):
            return cursor
        source = cursor.source.removeprefix(REDONE)
        position = (cursor.position or {}).get("source")
        return cursor.model_copy(update={"source": source, "position": position})

    def checkpoints(self) -> Iterator[tuple[Log, int, ev.Checkpoint]]:
        """Each with its log and its record."""
        for log in self.workers:
            stage = log.state.stages[self.name]
            for record in log.reader.scan(log.state, stage.first, stage.last):
                yield from ((log, record.seq, part) for part in parts_of(record, self.name))

    @cached_property
    def origin(self) -> Origin:
        """With what a unit has cost on average, here or where it came from."""
        usd = 0.0
        ms = 0.0
        for log in self.workers:
            stage = log.state.stages[self.name]
            usd += stage.reused.usd
            ms += stage.reused.ms
            for record in log.reader.scan(log.state, stage.first, stage.last):
                for each in ev.spendings(record.event):
                    if isinstance(each, ev.Checkpoint) and each.stage == self.name:
                        usd += each.usd
                        ms += each.ms
                    elif isinstance(each, ev.InnerProgress) and each.place.stage == self.name:
                        usd += each.usd
        count = max(1, self.done)
        return Origin(self.log.state.id, usd / count, ms / count)

    def idempotency_keys(self) -> Iterator[tuple[str, str]]:
        """For the units that did not have the first job's."""
        for log, seq, part in self.checkpoints() if self.log.state.redo else ():
            if part.idempotency_keys:
                yield from log.reader.values.read(part.idempotency_keys, seq).items()

    def marks(self, source: Source[object]) -> dict[str, str]:
        """The checksums of its items by their keys, as far as checkpoints happen to have them."""
        found: dict[str, str] = {}
        for _, _, part in self.checkpoints():
            found |= {unit.key: unit.mark for unit in (*part.units, *part.early) if unit.mark}
            is_own = part.cursor.position and not part.cursor.source.startswith(REDONE)
            if is_own and (known := source._key_and_mark(part.cursor.position)):
                found[known[0]] = known[1]
        return found

    @cached_property
    def _db(self) -> sqlite3.Connection:
        """In a temporary file, so that a million units take no more memory than ten."""
        db = sqlite3.connect("", check_same_thread=False)
        db.executescript(
            "PRAGMA journal_mode = OFF; CREATE TABLE units (key, outcome, output); "
            "CREATE TABLE idempotency (key PRIMARY KEY, value) WITHOUT ROWID;"
        )
        for log in self.holders:
            for found in (rows(log, self.name), early_rows(log, self.name)):
                units = ((row.key, row.outcome, to_json(row.output).decode()) for row in found)
                db.executemany("INSERT INTO units VALUES (?, ?, ?)", units)
        db.execute("CREATE INDEX by_key ON units (key)")
        db.executemany("INSERT OR REPLACE INTO idempotency VALUES (?, ?)", self.idempotency_keys())
        return db

    def load(self) -> None:
        """Read now all that looking a unit up will need."""
        _ = self._db, self.origin

    def units(self, after: int = 0, up_to: int = 2**62) -> Iterator[OldUnit]:
        select = "SELECT rowid, * FROM units WHERE rowid > ? AND rowid <= ?"
        return map(OldUnit._make, self._db.execute(select, (after, up_to)))

    def unit(self, key: str) -> OldUnit | None:
        found = self._db.execute("SELECT rowid, * FROM units WHERE key = ?", (key,)).fetchone()
        return found and OldUnit(*found)

    def idempotency_key(self, key: str) -> str | None:
        """None if it is the one that the first job gave."""
        if not self.log.state.redo:
            return None
        found = self._db.execute("SELECT value FROM idempotency WHERE key = ?", (key,)).fetchone()
        return found and str(found[0])

    def __del__(self) -> None:
        if "_db" in vars(self):
            self._db.close()
