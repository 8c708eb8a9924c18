"""The outputs under one `reuse=` name.

A job's checkpoints hold its inputs' hashes, so a unit can be reused from the moment that it is
saved, with no write of its own. Until its stage is over, a pointer leads others to that log. Then
its outputs are moved into packs, by whoever comes first, and no longer depend on the job.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from pydantic_core import from_json, to_json

from lazaretto.errors import CorruptLog, NewerFormat
from lazaretto.model import events as ev
from lazaretto.storage.backends.base import Store, all_names, overlapped
from lazaretto.storage.log.rows import outputs_in, parts_of
from lazaretto.storage.log.values import INLINE_BYTES, Values
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import short_hash, timed_name
from lazaretto.tasks.earlier_work.reuse_index import ReuseIndex
from lazaretto.tasks.earlier_work.reuse_packs import Group, packed, unpacked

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
    """Any number of jobs may read and add at once. A race can only cost a unit being run again."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._home = f"reuse/{short_hash(name)}"
        self._large = Values(store, f"{self._home}/values")

    def point_to(self, log: Log, stage: str) -> None:
        """Before the first checkpoint of this run that has something to share."""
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

    def _all_groups(self) -> Iterator[Group]:
        # Pointers first: one is deleted only once its packs are there.
        for data in filter(None, map(self._store.get, self._keys("open"))):
            with suppress(CorruptLog, NewerFormat):
                yield from self._follow(Pointer.model_validate_json(data))
        yield from self._in_packs()

    def output(self, text: str) -> tuple[Any, int] | None:
        """An entry's output as JSON data, with its size. None if it has been cleared meanwhile."""
        if text[0] != "@":
            return from_json(text), len(text)
        chain = self._large.chain(text[1:])
        return (from_json(chain[-1][1]), len(chain[-1][1])) if chain else None

    def _follow(self, pointer: Pointer) -> Iterator[Group]:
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

    def _replace(self, keys: list[str], groups: Iterable[Group]) -> None:
        written = self._write(groups)
        # If they have gone, another has done this too, or the name has been cleared.
        is_wanted = all(overlapped(self._store, self._store.get, keys))
        if unwanted := keys if is_wanted else written:
            self._store.delete(*unwanted)

    def _write(self, groups: Iterable[Group]) -> list[str]:
        keys = []
        for pack in packed(groups):
            keys.append(f"{self._home}/packs/{timed_name(datetime.now(UTC))}")
            self._store.create(keys[-1], pack)
        return keys

    def _groups_in(self, log: Log, pointer: Pointer) -> Iterator[Group]:
        if not (stage := log.state.stages.get(pointer.stage)):
            return
        for record in log.reader.scan(log.state, max(stage.first, pointer.seq), stage.last):
            for part in parts_of(record, pointer.stage):
                if not (inputs := part.inputs) or inputs.name != self._name:
                    continue
                hashes = log.reader.values.read(inputs.hashes, record.seq)
                found = outputs_in(log, part, record.seq, hashes)
                yield Group(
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

    def _in_packs(self) -> Iterator[Group]:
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
        self._write(Group(job, at, 0, 0, [each], [None]) for each, at in hashes.items())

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
