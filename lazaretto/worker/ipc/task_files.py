"""What a worker's processes tell each other about the plain tasks that it watches.

The files are pickles of plain data, which nobody but the worker's own user can write.
"""

import mmap
import os
import pickle
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from threading import get_ident
from typing import Any, Literal, NamedTuple

from lazaretto.celery_internals.broker import Received
from lazaretto.model.events import Failure, Told
from lazaretto.worker.ipc.folder import WorkerFolder

# A slot begins with its run's length, or 0, and with when that began on the monotonic clock.
_HEADER = struct.Struct("qd")
_MAPPED_BYTES = 8192


class TaskRun(NamedTuple):
    """One run of a plain task.

    Attributes:
        token: differs from that of every other run.
        acks_late: whether the broker still has the message.
        note: the `NotedRun` of a message that has been delivered before, as JSON.
    """

    token: str
    task_id: str
    task: str
    message: Received
    acks_late: bool = False
    thread: int = 0
    note: str | None = None

    @classmethod
    def of(cls, facts: tuple[Any, ...]) -> "TaskRun":
        token, task_id, task, acks_late, thread, note, *message = facts
        return cls(token, task_id, task, Received.of_parts(*message), acks_late, thread, note)


class Trouble(NamedTuple):
    """What the main process knows of a run's failure.

    Attributes:
        error: the name of the exception's type, and `text` is its text.
        frames: those of the traceback, outermost first, each as a file, a line and a function.
        pid: the pool process that has died, if one has.
    """

    told: Told
    error: str
    text: str
    traceback: str = ""
    frames: Sequence[tuple[str, int, str]] = ()
    pid: int | None = None
    seconds: float | None = None


class Report(NamedTuple):
    """News for the monitor. The main process waits for an answer only to `arrived` and `died`.

    | kind | the task |
    |---|---|
    | `arrived` | has been delivered before, and is about to run |
    | `died` | has died, and is about to be delivered again |
    | `leaves` | has died, and will be delivered again whatever the answer |
    | `failed` | has failed for good |
    | `ended` | had arrived, and has not failed; or, with `loss`, ran for long and is over |
    """

    kind: Literal["arrived", "died", "leaves", "failed", "ended"]
    run: TaskRun
    trouble: Trouble | Failure | None = None
    # When it has ended, on the monotonic clock.
    at: float = 0
    # The token of the record that a long run gets if its worker is taken for lost.
    loss: str = ""

    @property
    def name(self) -> str:
        return f"{self.run.token}-{self.kind}"


class Answer(NamedTuple):
    """Whether a task is in quarantine now. If not, it may have to run `alone`, and with a note."""

    is_held: bool = False
    alone: bool = False
    note: str | None = None


def facts_of(token: str, request: Any) -> tuple[Any, ...]:
    """Return what `TaskRun.of` takes. It is plain data, which is the quickest to write."""
    message = request.message
    return (
        token,
        request.id,
        request.type,
        request.task.acks_late,
        get_ident(),
        request.lazaretto_note,
        message.body,
        message.content_type,
        message.content_encoding,
        message.headers,
        message.properties,
        message.delivery_info,
    )


class TaskSlot:
    """A file with the task that is running, for the monitor to find if the main process dies.

    Writing it is all that a healthy task costs, so it is mapped into memory and used again.
    """

    def __init__(self, folder: WorkerFolder) -> None:
        self._file = folder.open_new("tasks")
        # Written out, because touching a hole of a full disk would be a SIGBUS.
        self._file.write(bytes(_MAPPED_BYTES))
        self._file.flush()
        self._map = mmap.mmap(self._file.fileno(), _MAPPED_BYTES)
        self._is_large = False

    def fill(self, facts: tuple[Any, ...]) -> None:
        data = pickle.dumps(facts)
        if (end := _HEADER.size + len(data)) <= _MAPPED_BYTES:
            self._map[_HEADER.size : end] = data
        else:
            self._is_large = True
            os.pwrite(self._file.fileno(), data, _HEADER.size)
        _HEADER.pack_into(self._map, 0, len(data), time.monotonic())

    def empty(self) -> None:
        _HEADER.pack_into(self._map, 0, 0, 0)
        if self._is_large:
            self._is_large = False
            self._file.truncate(_MAPPED_BYTES)

    @property
    def is_deleted(self) -> bool:
        """Whether a cleaner of temporary files has taken it."""
        return not os.fstat(self._file.fileno()).st_nlink


class RunningTasks:
    """Reads the slots, in the monitor. It reads each run only once."""

    def __init__(self, folder: WorkerFolder, kind: str = "tasks") -> None:
        self._folder = folder
        self._kind = kind
        self._known: dict[tuple[str, bytes], TaskRun] = {}

    def older_than(self, seconds: float) -> list[tuple[TaskRun, float]]:
        """Return the runs that have lasted so long, each with its age."""
        self._known = known = dict(self._read(time.monotonic() - seconds))
        now = time.monotonic()
        return [(run, now - _HEADER.unpack(header)[1]) for (_, header), run in known.items()]

    def _read(self, began_before: float) -> Iterator[tuple[tuple[str, bytes], TaskRun]]:
        for name in self._folder.tokens(self._kind):
            # The main process may be writing the next run, or have died while it did.
            with (
                suppress(OSError, struct.error, pickle.UnpicklingError, EOFError, ValueError),
                (self._folder.path / self._kind / name).open("rb", buffering=0) as file,
            ):
                size, began = _HEADER.unpack(header := file.read(_HEADER.size))
                if not size or began > began_before:
                    continue
                if run := self._known.get((name, header)):
                    yield (name, header), run
                    continue
                data = file.read(size)
                if os.pread(file.fileno(), _HEADER.size, 0) == header:
                    yield (name, header), TaskRun.of(pickle.loads(data))


def send(folder: WorkerFolder, kind: str, name: str, news: Report | Answer) -> int:
    """Leave a report or an answer in the folder, and return its size."""
    data = pickle.dumps(news)
    folder.write(kind, name, data)
    return len(data)


def receive(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def dump_of(folder: WorkerFolder, pid: int) -> Path:
    """Return the file to which a pool process writes its stack when a plain task ends it."""
    return folder.path / "stacks" / f"process-{pid}"
