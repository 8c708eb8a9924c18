"""A parked job as a folder that reproduces its failure with no Redis and no S3."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from celery import Task

from lazaretto.errors import Refused, Rejected
from lazaretto.evidence.stacks import task_function
from lazaretto.formatting import records as log_text
from lazaretto.formatting.text import as_json, as_text, plain, when
from lazaretto.model.events import Place
from lazaretto.model.records import is_tagged
from lazaretto.model.summary import Derived
from lazaretto.quarantine.dry_run import DryRun
from lazaretto.quarantine.plain_tasks import TaskReplay
from lazaretto.quarantine.reports import EntryReport, circumstances
from lazaretto.sources.base import Entry, Source
from lazaretto.storage.backends.directory import DirectoryStore
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import short_hash
from lazaretto.values.annotations import type_name
from lazaretto.values.arguments import from_data, to_data
from lazaretto.values.class_names import name_of, resolve
from lazaretto.values.codec import Codec

# Nothing of the job goes into this text: all of that is data, in case.json.
_TEST = '''\
"""Fails until the bug that parked this job is fixed. See postmortem.md."""

from pathlib import Path

from lazaretto.testing import replay_export


def test_the_parked_unit_passes():
    outcome = replay_export(Path(__file__).parent)
    assert outcome.passed, outcome.stack + outcome.detail
'''


class Exported(Derived):
    """The result of `Quarantine.export`.

    Attributes:
        folder: the folder that was written.
        about_input: a sentence that says whether `input.json` is the real input or a preview.
    """

    folder: str
    about_input: str


class Case(Derived):
    """`case.json`. Its two paths are relative to the export."""

    job_id: str
    task: str
    place: Place
    app: str
    module: str
    import_root: str
    working_folder: str
    # The type of what `input.json` holds, if that is the unit's real input.
    input_type: str | None


class _Recorded(Source[Any]):
    """The exported input, in place of a source that the test may not be able to reach."""

    def __init__(self, entry: Entry[Any]) -> None:
        self._entry = entry

    def keyed_by(self, key: object) -> "_Recorded":
        return self

    def resumes(self, reference: str) -> bool:
        return True

    def read(self, cursor: Any) -> Iterator[Entry[Any]]:
        yield self._entry


def export(
    dry_run: DryRun | TaskReplay,
    log: Log,
    entry: EntryReport,
    records: Iterable[dict[str, Any]],
    folder: Path,
    app: str | None,
) -> Exported:
    if folder.exists() and any(folder.iterdir()):
        raise Refused(f"{folder} is not empty. Name another folder.")
    if isinstance(dry_run, TaskReplay):
        kind, data, about_input = _input_of_task(dry_run, entry)
        module = task_function(dry_run.task).__module__
    else:
        kind, data, about_input = _input(dry_run, entry)
        module = dry_run.definition.fn.__module__
    file = Path(sys.modules[module].__file__ or "").resolve()
    root = file.parents[module.count(".") + (file.stem == "__init__")]
    case = Case(
        job_id=entry.log_id,
        task=entry.task,
        place=entry.place,
        app=app if app and not app.endswith(".py") else module,
        module=module,
        import_root=os.path.relpath(root, folder.resolve()),
        working_folder=os.path.relpath(Path.cwd(), folder.resolve()),
        input_type=kind,
    )
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # It holds real data.
        for job_id in {entry.task_log or entry.job_id, entry.log_id}:
            LogReader(log.reader.store, job_id).copy_to(DirectoryStore(folder / "store"))
        with (folder / "log.jsonl").open("w") as lines:
            told = [*log_text.lines(_written(records, lines), fold=True)]
        (folder / "case.json").write_text(case.model_dump_json(indent=2), "utf-8")
        (folder / "input.json").write_text(json.dumps(data))
        (folder / "postmortem.md").write_text(_postmortem(entry, about_input, told), "utf-8")
        # Named apart, because pytest cannot collect two files of one name.
        (folder / f"test_poison_{short_hash(entry.job_id + entry.place.id)[:8]}.py").write_text(
            _TEST
        )
    except OSError as error:
        raise Refused(f"{folder} cannot be written: {error.strerror}.") from None
    return Exported(folder=str(folder), about_input=about_input)


def _written(records: Iterable[dict[str, Any]], file: Any) -> Iterator[dict[str, Any]]:
    for record in records:
        print(as_json(record), file=file)
        yield record


def _input(dry_run: DryRun, entry: EntryReport) -> tuple[str | None, Any, str]:
    """Return the input's type and data, and a sentence on what the test does with them."""
    preview = "input.json is only a preview, and the test asks the job's source again."
    if entry.part != "unit":
        return None, None, "The job failed outside any unit, so there is no input."
    dry_run.only_find = True
    outcome = dry_run.perform()
    if dry_run.args is None:
        return (
            None,
            entry.input,
            f"The input cannot be read from here, so {preview} {outcome.detail}",
        )
    if dry_run.in_step:
        return (
            None,
            entry.input,
            "The step's arguments come from the log; input.json previews them.",
        )
    [item] = dry_run.args
    name = name_of(type(item))
    with suppress(Rejected, ImportError, AttributeError, ValueError):
        codec = Codec(resolve(name))
        if codec.decode(data := codec.encode(item)) == item:
            if is_tagged(data) and not data.keys() & {"types", "unset"}:
                data = data["value"]  # The case names the class.
            return name, data, "The test runs the unit on input.json."
    return None, entry.input, f"A {type_name(item)} like this one cannot be stored, so {preview}"


def _input_of_task(replay: TaskReplay, entry: EntryReport) -> tuple[str | None, Any, str]:
    with suppress(TypeError, ValueError):
        if from_data(data := to_data(replay.call)) == replay.call:
            return "call", data, "The test runs the task on input.json."
    return None, entry.input, "The test runs the task on its message, which input.json previews."


def dry_run_of(folder: Path, case: Case, task: Task) -> DryRun | TaskReplay:
    """Return what runs an exported case. `task` is its job, or its plain task."""
    log = Log(DirectoryStore(folder / "store"), case.job_id, "")
    if case.place.part == "task":
        replay = TaskReplay(task, log.view())
        if case.input_type:
            replay.call = from_data(json.loads((folder / "input.json").read_bytes()))
        return replay
    dry_run = DryRun(task._definition, log, case.place)
    dry_run.follows_original = False  # which is not in the export
    if case.input_type and case.place.key:
        codec = Codec(resolve(case.input_type))
        item = codec.decode(json.loads((folder / "input.json").read_bytes()))
        dry_run.items = _Recorded(Entry(case.place.key, item, 0))
    return dry_run


def _fenced(text: str) -> str:
    """Return a code block that nothing in `text` can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{plain(text.rstrip(), lines=True)}\n{fence}"


def _postmortem(entry: EntryReport, about_input: str, told: list[log_text.RecordLine]) -> str:
    facts = f"Job: {entry.job_id}\nTask: {entry.task}\nParked: {when(entry.at)}"
    parts = [
        f"# Post-mortem of failure {entry.fingerprint}",
        _fenced(f"{entry.diagnosis}\n\n{facts}"),
    ]
    parts += ["## Input", _fenced(f"{as_text(entry.input, 2)}\n\n{about_input}")]
    for number, attempt in enumerate(entry.failures, 1):
        lines = [circumstances(attempt), attempt.stack or attempt.detail, *attempt.logs]
        parts += [f"## Attempt {number}", _fenced("\n".join(lines))]
    parts += [
        "## Log",
        _fenced("\n".join(f"{s}  {when(at)}  {k}  {text}" for s, at, k, text in told)),
    ]
    for note in entry.notes:
        parts += ["## An earlier note", _fenced(f"{note.who}, {when(note.at)}\n{note.text}")]
    parts += ["## Cause and fix", "Write these down with `lazaretto quarantine note`."]
    return "\n\n".join(parts) + "\n"
