"""The rows of a stage that have failed, whole, as a file to correct and to feed back.

The log has only masked and shortened evidence of a row. So the rows are read from their source.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from lazaretto import sources
from lazaretto.errors import LazarettoError, Refused, Rejected
from lazaretto.evidence.masking import fields_of
from lazaretto.formatting.text import as_json, csv_lines
from lazaretto.model.events import Place
from lazaretto.operations.exports.failures import FailedUnit, child_ids, own_failed_units
from lazaretto.quarantine.dry_run import DryRun, in_child
from lazaretto.sources.base import ERROR_COLUMN, Rejects, Source
from lazaretto.sources.iterable import Positional
from lazaretto.storage.catalog import shards_of
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definition, Definitions
from lazaretto.tasks.units.buffer import REDONE
from lazaretto.values.codec import AS_JSON
from lazaretto.values.digest import digest

Failed = list[tuple[FailedUnit, Place]]

_SECONDS_TO_READ = 600


def failed_rows(
    log: Log, definitions: Definitions, stage: str | None, form: str | None
) -> Rejects | None:
    """Return None if no row has failed. `form` is for a source that has no format of its own."""
    failed = _of_one_stage(log, definitions, stage)
    if not failed:
        return None
    found = _from_file(log, failed)
    if not found and (code := definitions.get(log.state.task)):
        found = _from_code(code, log, failed, form)
    if not found and not any(unit.input_shortened or not unit.cause for unit, _ in failed):
        found = _as_table([(unit.input, unit.error) for unit, _ in failed], form)
    if not found:
        error = Refused(
            f'The log has only parts of the failed rows of stage "{failed[0][0].stage}", and its '
            "source cannot be read from here, or no longer has them as they were."
        )
        if not code:
            error.add_note("If the job's code makes it, name the app: lazaretto -A APP ...")
        raise error
    if form not in (None, found.form):
        raise Refused(f"These rows come in their source's own format, which is {found.form}.")
    return found


def _of_one_stage(log: Log, definitions: Definitions, stage: str | None) -> Failed:
    failed = [each for each in own_failed_units(log, definitions) if each[0].status != "redone"]
    stages = [*dict.fromkeys(unit.stage for unit, _ in failed)]
    if stage is None and len(stages) > 1:
        raise Refused(f"Rows have failed in several stages. Name one of them: {', '.join(stages)}.")
    if stage and stage not in (*stages, *log.state.stages):
        raise Refused(f'Job {log.state.id} has no stage "{stage}".')
    if not failed and child_ids(log):
        raise Refused(
            f"Job {log.state.id} has no failed rows of its own. Ask for those of each child job. "
            "The job's failures name the children that have any."
        )
    return [each for each in failed if stage in (None, each[0].stage)]


def _errors_by_mark(failed: Failed) -> dict[str, list[str]]:
    errors = defaultdict(list)
    for unit, place in failed:
        errors[place.mark or ""].append(unit.error)
    return errors


def _from_file(log: Log, failed: Failed) -> Rejects | None:
    """Read the rows from the file that a checkpoint names, which needs none of the job's code."""
    stages = (each.state.stages.get(failed[0][0].stage) for each in (log, *shards_of(log)))
    for cursor in (stage.cursor for stage in stages if stage and stage.cursor.position):
        kind, _, path = cursor.source.removeprefix(REDONE).partition(" ")
        if kind in ("csv", "jsonl", "lines", "parquet"):
            known = (
                cursor.position["source"] if cursor.source.startswith(REDONE) else cursor.position
            )
            with suppress(LazarettoError, OSError):
                source = getattr(sources, kind)(re.sub(r' \[(?:null|").*\]$', "", path))
                return source._rejects(_errors_by_mark(failed), known)  # type: ignore[no-any-return]
            break
    return None


class _UpToSource(DryRun):
    """Runs a job as far as the start of one map, and reads the failed rows from its items."""

    def __init__(self, definition: Definition, log: Log, failed: Failed, form: str | None) -> None:
        super().__init__(definition, log, failed[0][1])
        self._failed = failed
        self._form = form
        self._rows: Rejects | None = None

    def read(self) -> Rejects | bool:
        os.dup2(2, 1)  # What the job prints must not land in the file.
        self.perform()
        return self._rows or False

    def items_for(self, stage: str, items: Iterable[Any]) -> Iterable[Any]:
        if stage == self._place.stage:
            source = items if isinstance(items, Source) else Positional(items)
            own = source._rejects(_errors_by_mark(self._failed), None)
            self._rows = own or self._as_table(source)
            self._owned.suspend(None)
        return items

    def _as_table(self, source: Source[Any]) -> Rejects | None:
        """Find the failed rows in a source by their digests, their checksums or their own keys."""
        names = [place.digest or place.mark or unit.key for unit, place in self._failed]
        keys = {
            place.key: name
            for (_, place), name in zip(self._failed, names, strict=True)
            if not place.mark
        }
        wanted = {*names}
        found = {}
        for entry in source.read(None):
            for name in wanted.intersection([digest(entry.item), entry.mark, keys.get(entry.key)]):
                found[name] = entry.item
            if len(found) == len(wanted):
                errors = (unit.error for unit, _ in self._failed)
                return _as_table([*zip(map(found.get, names), errors, strict=True)], self._form)
        return None


def _from_code(code: Definition, log: Log, failed: Failed, form: str | None) -> Rejects | None:
    dry_run = _UpToSource(code, log, failed, form)
    found = in_child(dry_run, dry_run.read, seconds=_SECONDS_TO_READ)
    return found if isinstance(found, Rejects) else None


def _as_table(failed: list[tuple[Any, str]], form: str | None) -> Rejects:
    rows = [_as_row(item) | {ERROR_COLUMN: error} for item, error in failed]
    if form == "jsonl":
        return Rejects(form, "".join(f"{as_json(row)}\n" for row in rows).encode())
    columns = dict.fromkeys(name for row in rows for name in row if name != ERROR_COLUMN)
    lines = csv_lines([*columns, ERROR_COLUMN], rows)
    return Rejects("csv", "".join(lines).encode(errors="backslashreplace"))


def _as_row(item: Any) -> dict[str, Any]:
    """Return an item's fields, or an ORM row's attributes, or else the item as one column."""
    public = {n: v for n, v in getattr(item, "__dict__", {}).items() if not n.startswith("_")}
    row = {}
    for name, value in (fields_of(item) or public or {"item": item}).items():
        try:
            row[str(name)] = AS_JSON.encode(value)
        except Rejected:
            row[str(name)] = str(value)
    return row
