"""Stores and finds the outputs under one `reuse=` name.

A pack is one object with many inputs' hashes and their outputs. A run finds an output by its
input's hash in a temporary file, so that memory stays bounded.

A job's checkpoints hold its inputs' hashes, so a unit can be reused from the moment that it is
saved, with no write of its own. Until its stage is over, a pointer leads others to that log. Then
its outputs are moved into packs, by whoever comes first, and no longer depend on the job.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice, repeat
from typing import Any, NamedTuple

import zstandard
from pydantic_core import from_json, to_json

from lazaretto.errors import CorruptLog, NewerFormat
from lazaretto.model import events as ev
from lazaretto.model.events import Stored
from lazaretto.storage.backends.base import Store, all_names, overlapped
from lazaretto.storage.log.rows import outputs_in, parts_of
from lazaretto.storage.log.values import INLINE_BYTES, Values
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import short_hash, timed_name
from lazaretto.storage.scratch import ScratchTables
from lazaretto.tasks.units.reused import Earlier, Origin

_MOST_BYTES = 2 * 2**20
# What an entry and a group take in a pack, beyond the output.
_ENTRY_BYTES = 40
_GROUP_BYTES = 100


class PackGroup(NamedTuple):
    """Units that one job finished at one time. Of several for one hash, the latest counts."""

    job: str
    at: float
    # What one of them cost.
    usd: float
    ms: float
    hashes: list[str]
    # JSON text; or `@` and the name of a large value; or None for an output that was recalled.
    outputs: list[str | None]


def packed(groups: Iterable[PackGroup]) -> Iterator[bytes]:
    held: list[PackGroup] = []
    size = 0
    for group in groups:
        held.append(group)
        size += _GROUP_BYTES + sum(_ENTRY_BYTES + len(each or "") for each in group.outputs)
        if size >= _MOST_BYTES:
            yield _compressed(held)
            held = []
            size = 0
    yield from [_compressed(held)] if held else []


def _compressed(groups: list[PackGroup]) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(to_json(groups))


def unpacked(key: str, data: bytes) -> list[PackGroup]:
    try:
        return [
            PackGroup(*each) for each in from_json(zstandard.decompress(data), cache_strings=False)
        ]
    except (zstandard.ZstdError, ValueError, TypeError):
        logging.getLogger("lazaretto").warning(
            "The reuse= data in %s is damaged, so its units will run again.", key
        )
        return []


_MOST_AHEAD = 512
_OF_A_VALUE = ("value", "blob", "item")

_SUPERSEDED = """
    DELETE FROM entries WHERE rowid IN (
        SELECT id FROM (
            SELECT entries.rowid AS id,
                row_number() OVER (PARTITION BY hash ORDER BY at DESC, entries.rowid DESC) AS age
            FROM entries JOIN origins ON origins.rowid = origin
            WHERE hash IN (SELECT hash FROM entries GROUP BY hash HAVING count(*) > 1)
        ) WHERE age > 1
    )
"""


class ReuseIndex(ScratchTables):
    """Finds an output by its input's hash, among all that were known when a stage's run began."""

    def __init__(self, groups: Iterable[PackGroup]) -> None:
        super().__init__("entries (hash, output, origin)", "origins (job, usd, ms, at)")
        for group in groups:
            facts = group.job, group.usd, group.ms, group.at
            origin = self.execute("INSERT INTO origins VALUES (?, ?, ?, ?)", facts).lastrowid
            entries = zip(group.hashes, group.outputs, repeat(origin))
            self.executemany("INSERT INTO entries VALUES (?, ?, ?)", entries)
        self.execute("CREATE INDEX by_hash ON entries (hash)")
        self.execute(_SUPERSEDED)
        self.origin = lru_cache(1024)(self._origin)
        # Most inputs come in the order of last time. So while they do, entries are read ahead.
        self._ahead: dict[str, tuple[str, str | None, int]] = {}
        self._count = 1
        self._next = 0

    def find(self, input_hash: str) -> tuple[str, str | None, int] | None:
        """Return the hash, the output as a pack has it, and the number of its `origin`."""
        if found := self._ahead.get(input_hash):
            return found
        select = "SELECT rowid, hash, output, origin FROM entries WHERE hash = ?"
        if not (row := self.execute(select, (input_hash,)).fetchone()):
            return None
        at = row[0]
        if 0 <= at - self._next <= self._count:
            self._count = min(2 * self._count, _MOST_AHEAD)
            select = "SELECT hash, output, origin FROM entries WHERE rowid > ? AND rowid <= ?"
            self._ahead = {e[0]: e for e in self.execute(select, (at, at + self._count))}
            self._next = at + self._count + 1
        elif self._count == 1:
            self._next = at + 1
        else:  # One row that came from elsewhere need not be the end of the order.
            self._count //= 2
        return row[1:]  # type: ignore[no-any-return]

    def _origin(self, number: int) -> Origin:
        select = "SELECT job, usd, ms FROM origins WHERE rowid = ?"
        return Origin(*self.execute(select, (number,)).fetchone())


class OwnOutputs(ScratchTables):
    """The outputs that one run of a stage has made, for equal items that come later."""

    def __init__(self) -> None:
        super().__init__("own (hash PRIMARY KEY, output, size, usd, ms)")

    def add(self, input_hash: str, unit: Earlier) -> None:
        output = unit.output and to_json({n: getattr(unit.output, n) for n in _OF_A_VALUE})
        row = input_hash, output, unit.size, unit.usd, unit.ms
        self.execute("INSERT OR REPLACE INTO own VALUES (?, ?, ?, ?, ?)", row)

    def find(self, input_hash: str) -> tuple[Stored, int, float, float] | None:
        """Return the output, its size, and what it has cost in dollars and milliseconds."""
        select = "SELECT output, size, usd, ms FROM own WHERE hash = ?"
        row = self.execute(select, (input_hash,)).fetchone()
        return (Stored(**from_json(row[0])), row[1], row[2], row[3]) if row else None


_PACKS_AT_ONCE = 16
# A reader that meets so many packs below this size merges them.
_MOST_SMALL_PACKS = 32
_SMALL_BYTES = 64 * 2**10


class Pointer(ev.Value):
    """Leads to the checkpoints of one stage, from record `seq` on."""

    job: str
    stage: str
    seq: int


class KnownCode(ev.Value):
    """A function whose outputs the name holds, or which an operator has accepted as the same."""

    # See `Identity.code`.
    parts: dict[str, str]
    # Goes into its items' hashes. Functions that share their outputs have the same.
    salt: str
    at: datetime
    # With bound data of this digest, it also takes the outputs that format 1 has stored.
    format_1: str = ""


class SharedOutputs:
    """Stores the outputs under one `reuse=` name.

    Any number of jobs may read and add at once. A race can only cost a unit being run again.
    """

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._home = f"reuse/{short_hash(name)}"
        self._large = Values(store, f"{self._home}/values")

    def point_to(self, log: Log, stage: str) -> None:
        """Lead others to a stage's log, before its first checkpoint that has something to share."""
        pointer = Pointer(job=log.state.id, stage=stage, seq=log.state.seq)
        self._store.create(self._pointer_key(log.state.id, stage), to_json(pointer))

    def code(self, name: str) -> KnownCode | None:
        data = self._store.get(f"{self._home}/code/{name}")
        return KnownCode.model_validate_json(data) if data else None

    def latest_code(self) -> KnownCode | None:
        known = filter(None, map(self.code, all_names(self._store, f"{self._home}/code")))
        return max(known, key=lambda each: each.at, default=None)

    def add_code(self, name: str, code: KnownCode) -> KnownCode:
        """Return the record that counts, which is another job's if that came first."""
        is_first = self._store.create(f"{self._home}/code/{name}", to_json(code))
        return code if is_first else self.code(name) or code

    def note_bound(self, name: str, variables: dict[str, str], job: str) -> list[dict[str, str]]:
        """Note that a job binds this data. If none did before, return what another has bound."""
        folder = f"{self._home}/bound"
        data = self._store.get(f"{folder}/{name}")
        if data and from_json(data)[0] != job:
            return []
        self._store.create(f"{folder}/{name}", to_json([job, variables]))
        others = islice((each for each in all_names(self._store, folder) if each != name), 1)
        found = (self._store.get(f"{folder}/{each}") for each in others)
        return [from_json(each)[1] for each in found if each]

    def has_outputs(self) -> bool:
        return any(any(group.outputs) for group in self._all_groups())

    def index(self, since: float) -> ReuseIndex:
        """Return all that has been shared from that time on."""
        return ReuseIndex(group for group in self._all_groups() if group.at >= since)

    def _all_groups(self) -> Iterator[PackGroup]:
        # Pointers first: one is deleted only once its packs are there.
        for data in filter(None, map(self._store.get, self._keys("open"))):
            with suppress(CorruptLog, NewerFormat):
                yield from self._follow(Pointer.model_validate_json(data))
        yield from self._in_packs()

    def output(self, text: str) -> tuple[Any, int] | None:
        """Return an entry's output as JSON data with its size, or None if it has been cleared."""
        if text[0] != "@":
            return from_json(text), len(text)
        chain = self._large.chain(text[1:])
        return (from_json(chain[-1][1]), len(chain[-1][1])) if chain else None

    def _follow(self, pointer: Pointer) -> Iterator[PackGroup]:
        log = Log(self._store, pointer.job, "").view()
        stage = log.state.stages.get(pointer.stage)
        if log.state.ending or (stage and stage.sealed):
            self.take_over(log, pointer.stage)
        else:
            yield from self._groups_in(log, pointer)

    def take_over(self, log: Log, stage: str) -> None:
        """Move the outputs of a stage that is over into packs. Safe to repeat, and to die in."""
        key = self._pointer_key(log.state.id, stage)
        if data := self._store.get(key):
            with suppress(CorruptLog):
                self._replace([key], self._groups_in(log, Pointer.model_validate_json(data)))
                return
            self._store.delete(key)

    def _replace(self, keys: list[str], groups: Iterable[PackGroup]) -> None:
        written = self._write(groups)
        # If they have gone, another has done this too, or the name has been cleared.
        is_wanted = all(overlapped(self._store, self._store.get, keys))
        if unwanted := keys if is_wanted else written:
            self._store.delete(*unwanted)

    def _write(self, groups: Iterable[PackGroup]) -> list[str]:
        keys = []
        for pack in packed(groups):
            keys.append(f"{self._home}/packs/{timed_name(datetime.now(UTC))}")
            self._store.create(keys[-1], pack)
        return keys

    def _groups_in(self, log: Log, pointer: Pointer) -> Iterator[PackGroup]:
        if not (stage := log.state.stages.get(pointer.stage)):
            return
        for record in log.reader.scan(log.state, max(stage.first, pointer.seq), stage.last):
            for part in parts_of(record, pointer.stage):
                if not (inputs := part.inputs) or inputs.name != self._name:
                    continue
                hashes = log.reader.values.read(inputs.hashes, record.seq)
                found = outputs_in(log, part, record.seq, hashes)
                yield PackGroup(
                    job=log.state.public_id,
                    at=record.at.timestamp(),
                    usd=inputs.usd / len(hashes),
                    ms=inputs.ms / len(hashes),
                    hashes=[hashes[key] for key in found],
                    outputs=[*map(self._as_text, found.values())],
                )

    def _as_text(self, output: Any) -> str:
        text = to_json(output)
        return text.decode() if len(text) <= INLINE_BYTES else f"@{self._large.keep(output).blob}"

    def _in_packs(self) -> Iterator[PackGroup]:
        seen: set[str] = set()
        small: dict[str, bytes] = {}
        # Listed again, since a pack may have been merged into a new one before it was read.
        while unread := [key for key in self._keys("packs") if key not in seen]:
            seen.update(unread)
            for start in range(0, len(unread), _PACKS_AT_ONCE):
                keys = unread[start : start + _PACKS_AT_ONCE]
                for key, data in zip(
                    keys, overlapped(self._store, self._store.get, keys), strict=True
                ):
                    yield from unpacked(key, data) if data else ()
                    if data and len(data) < _SMALL_BYTES and len(small) < 1000:
                        small[key] = data
        if len(small) >= _MOST_SMALL_PACKS:
            self._replace([*small], (e for key, data in small.items() for e in unpacked(key, data)))

    def recall(self, job: str, hashes: dict[str, float]) -> None:
        """Withdraw the outputs that these inputs had before the time that is given for each."""
        self._write(PackGroup(job, at, 0, 0, [each], [None]) for each, at in hashes.items())

    def clear(self, *, dry_run: bool = False) -> int:
        """Delete all under the name, and return how many objects that is."""
        count = 0
        for folder in ("open", "packs", "values", "bound", "code"):
            while keys := self._keys(folder):
                count += len(keys)
                if dry_run:
                    break
                self._store.delete(*keys)
        return count

    def _keys(self, folder: str) -> list[str]:
        folder = f"{self._home}/{folder}"
        return [f"{folder}/{name}" for name in all_names(self._store, folder)]

    def _pointer_key(self, job: str, stage: str) -> str:
        return f"{self._home}/open/{short_hash(to_json([job, stage]).decode())}"
