"""`reuse=` for one run of one map: looking its items up, and leaving its outputs for others."""

import hashlib
import logging
import time
import uuid
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from lazaretto import shared_clock
from lazaretto.errors import SourceChanged, UsageError
from lazaretto.model.events import Place
from lazaretto.sources._s3 import S3Object
from lazaretto.sources.base import Entry
from lazaretto.tasks.earlier_work.format_1_hash import Opaque, format_1_hash
from lazaretto.tasks.earlier_work.shared_outputs import (
    KnownCode,
    OwnOutputs,
    ReuseIndex,
    SharedOutputs,
)
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.reused import Earlier, Origin
from lazaretto.values.annotations import type_name
from lazaretto.values.digest import Digester, digest
from lazaretto.values.functions import identify

_MOST_RECALLED = 1000

# An output as JSON data, its size, and where it came from.
Found = tuple[Any, int, Origin]


class _Items(Digester):
    """Sees the whole of an item, with the content of its files, or else raises `Opaque`."""

    def of_object(self, value: Any) -> Any:
        if isinstance(value, S3Object) and not value.etag:
            raise Opaque("an S3Object with no ETag")
        if not isinstance(value, Path):
            return super().of_object(value)
        if value.exists() and not value.is_file():
            raise Opaque("a path that is not a plain file")
        with value.open("rb") as file:
            return "file", str(value), hashlib.file_digest(file, "sha256").digest()

    def of_opaque(self, value: Any) -> Any:
        raise Opaque(f"a {type_name(value)}")


class Reuse:
    """Looks up and shares the outputs under one `reuse=` name.

    Making one parks the job if the name's outputs were made by other code.

    Attributes:
        notice: why nothing is reused, if that is for the data that is bound to the function.
    """

    def __init__(self, run: Run, caller: Caller, options: StageOptions) -> None:
        assert options.reuse
        self._run = run
        self._stage = caller.stage
        self._options = options
        self._shared = SharedOutputs(run.log.reader.store, options.reuse)
        self._items = _Items()
        self._index: ReuseIndex | None = None
        self._has_pointer = False
        self._recalled: dict[str, float] = {}
        # The units of this run by their hashes: those that are done, and in order those that run.
        self._own = OwnOutputs()
        self._under_way: dict[str, Earlier] = {}
        self._started: deque[str] = deque()
        self._failed = {each.place.digest for each in run.state.failed_units(caller.stage)}
        functions = {"fn": caller.fn, "setup": options.setup, "reuse_by": options.reuse_by}
        code, variables = identify(run.app.package, **functions)
        bound = self._items.hash(sorted(variables.items()), 16)
        name = digest(code)
        known = self._known_code(name, code, bound)
        self._code = (name, known) if known else None
        # Outputs are converted as the format says that their job was begun in.
        self._salt = known and f"{known.salt} {bound} {run.job_log.state.begun_in}".encode()
        self._finds_format_1 = known is not None and known.format_1 == bound
        self.notice = self._notice_of(bound, variables) if known else ""

    def _known_code(self, name: str, code: dict[str, str], bound: str) -> KnownCode | None:
        """Return the name's record of this code. A job of format 1 goes on without one."""
        run = self._run
        shared = self._shared
        if known := shared.code(name):
            return known
        job = run.job_log.state
        latest = shared.latest_code()
        if job.begun_in == 1 and not (latest or job.redo or job.fork):
            return None
        choices = job.reuse_choices | run.state.reuse_choices
        verb, said_of = choices.get(self._stage, (None, ""))
        verb = verb if said_of in ("", name) else None
        if verb == "restart":
            shared.clear()
        new = KnownCode(parts=code, salt=uuid.uuid4().hex, at=shared_clock.now())
        if verb == "restart" or not shared.has_outputs():
            return shared.add_code(name, new)
        if verb != "accept" and run.hooks.minds_reused_code:
            place = Place(part="function", stage=self._stage, digest=name)
            run.fail_at(place, SourceChanged(self._question(code, latest)))
        kept = {"salt": latest.salt, "format_1": latest.format_1} if latest else {"format_1": bound}
        return shared.add_code(name, new.model_copy(update=kept))

    def _question(self, code: dict[str, str], latest: KnownCode | None) -> str:
        how = "by a release that did not record its code"
        if latest:
            names = _differing(latest.parts, code)
            how = f"by other code. What differs: {', '.join(names) or 'the function'}"
        return (
            f'The outputs under reuse="{self._options.reuse}" were made {how}. If they are still '
            "right, `accept` goes on reusing them. `restart` deletes them and runs the whole stage."
        )

    def _notice_of(self, bound: str, variables: dict[str, str]) -> str:
        if not (other := self._shared.note_bound(bound, variables, self._run.state.public_id)):
            return ""
        names = ", ".join(_differing(other[0], variables))
        notice = (
            f'Nothing under reuse="{self._options.reuse}" is reused, because data that is bound '
            f"to the function is new. What differs: {names}."
        )
        logging.getLogger("lazaretto").warning("%r", notice)
        return notice

    def hash_of(self, entry: Entry[Any]) -> str | None:
        """Return None for an item that cannot be looked up, and is left to fail as a unit."""
        by = self._options.reuse_by
        try:
            item = by(entry.item) if by else entry.item
        except Exception as error:
            entry.fault = f"reuse_by= raised {type(error).__name__}: {error}"
            return None
        try:
            return self._items.hash(item, 16, self._salt) if self._salt else format_1_hash(item)
        except OSError:
            return None
        except (Opaque, RecursionError) as error:
            held = error if isinstance(error, Opaque) else "itself, or is nested too deep"
            raise UsageError(
                f'{"What reuse_by= returns" if by else "An item"} in stage "{self._stage}" is or '
                f"holds {held}, so reuse= cannot tell whether it has changed. Give the stage a "
                "reuse_by= that returns plain data with all that the output depends on, as in "
                "lambda row: (row.id, row.text)."
            ) from None

    def _in_format_1(self, entry: Entry[Any]) -> str:
        by = self._options.reuse_by
        with suppress(Opaque, OSError):
            return format_1_hash(by(entry.item) if by else entry.item)
        return ""

    def find(self, hashed: str, entry: Entry[Any]) -> Found | None:
        """Return the output that the name had for this item when this run began."""
        if not (index := self._index):
            age = self._options.reuse_for or self._run.app.retention()
            since = shared_clock.now().timestamp() - age if age else 0
            self._index = index = self._shared.index(since)
        found = index.find(hashed)
        if not found and self._finds_format_1:
            found = index.find(self._in_format_1(entry))
        if found and found[1] and (output := self._shared.output(found[1])):
            return output[0], output[1], index.origin(found[2])
        return None

    def find_own(self, hashed: str) -> Found | None:
        """Return the output of an equal item that this run has finished."""
        while self._started and (first := self._under_way[self._started[0]]).is_settled:
            del self._under_way[done := self._started.popleft()]
            if first.output:
                self._own.add(done, first)
        if not (found := self._own.find(hashed)):
            return None
        stored, size, usd, ms = found
        log = self._run.log
        return (
            log.reader.values.read(stored, log.state.seq),
            size,
            Origin(log.state.public_id, usd, ms),
        )

    def under_way(self, hashed: str, entry: Entry[Any]) -> Earlier | None:
        """Return an equal unit that has been started, and is likely to have an output."""
        equal = self._under_way.get(hashed)
        if not equal or (equal.is_settled and not equal.output) or self._run.hooks.inline:
            return None
        return None if self._failed and digest(entry.item) in self._failed else equal

    def will_run(self, unit: Earlier, *, is_ordinary: bool) -> None:
        """Call this before a unit whose output is to be shared."""
        if not self._has_pointer:
            self._shared.point_to(self._run.log, self._stage)
            self._has_pointer = True
            # The store may have lost it since, and outputs without it would look like format 1's.
            if self._code and not self._shared.code(self._code[0]):
                self._shared.add_code(*self._code)
        if is_ordinary and unit.input_hash and unit.input_hash not in self._under_way:
            self._under_way[unit.input_hash] = unit
            self._started.append(unit.input_hash)

    def recall(self, hashed: str, *, now: bool) -> None:
        """Withdraw an item's shared output, because an operator has said that it is wrong."""
        self._recalled[hashed] = time.time()
        if now or len(self._recalled) >= _MOST_RECALLED:
            self._write_recalled()

    def _write_recalled(self) -> None:
        self._shared.recall(self._run.state.public_id, self._recalled)
        self._recalled = {}

    def close(self) -> None:
        if self._index:
            self._index.close()
        self._own.close()
        self._write_recalled()
        stage = self._run.state.stages.get(self._stage)
        if stage and stage.sealed:
            self._shared.take_over(self._run.log, self._stage)


def _differing(was: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name in now | was if was.get(name) != now.get(name)][:10]
