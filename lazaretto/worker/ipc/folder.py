"""The folder through which one worker's processes talk.

Files, because they outlive whichever process is killed:

    held/<token>    the main process has a job's message
    runs/<token>    a pool process is on it: its slot, with stacks/<token> beside it
    over/<token>    the pool is done with it, though the run never said so
    unstored/<token> the first record of a job that was sent by name, until the store has it
    revoked/<name>  ids that Celery was told to revoke
    unknown/<name>  the id of a job whose task this worker does not have
    reports/<tool>/ incidents that the monitor hands to a process which has that tool
    tasks/<name>    a slot with the message of a plain task that is running
    failed/<name>   a plain task's final failure, until the store has it
    asked/<name>    any other report on a plain task, and answers/<name> the monitor's answer
    lost/<name>     a slot from the folder of a worker that was killed outright
    store           the URL of the store, if plain tasks are watched
    offer           the tasks and the queues of this worker

If a cleaner empties it, the main process puts back what it had written.
"""

import fcntl
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from pydantic import BaseModel, ValidationError

from lazaretto.model.events import Created

T = TypeVar("T")

# The field of a Celery request in which its ticket goes from the main process to the pool.
TICKET = "lazaretto_ticket"
_TRIES_BESIDE_CLEANER = 5
_PREFIX = "lazaretto-worker-"
_WORK = ("held", "runs", "over", "unstored", "revoked", "unknown", "failed", "asked", "lost")
_KINDS = (*_WORK, "stacks", "reports", "tasks", "answers")


class Ticket(BaseModel):
    """One message in one worker's hands."""

    token: str
    job_id: str
    task: str
    dispatch: int
    folder: str
    lease: str
    worker: str
    main_pid: int
    time_limit: float | None = None
    revoked: bool = False
    # False if the job was sent by name, and the main process could not finish storing it.
    stored: bool = True
    started: bool = False
    # As `subprocess` gives it: a signal is negative.
    exit_code: int | None = None


class WorkerFolder:
    """The main process makes and removes it. The monitor and the pool processes open it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._name = str(path)
        self._stopping = str(self.path / "stopping")
        self._in_use: IO[bytes] | None = None
        self._store: str | None = None

    @classmethod
    def create(cls, store: str | None = None) -> "WorkerFolder":
        """Make a folder. Given a `store`, it takes over the plain tasks of its killed workers."""
        folder = cls(tempfile.mkdtemp(prefix=_PREFIX))
        folder._store = store
        folder.set_up()
        for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError):
                folder._clear_if_abandoned(WorkerFolder(path))
        return folder

    def _clear_if_abandoned(self, other: "WorkerFolder") -> None:
        """Remove the folder of a worker that was killed outright."""
        named = other.path / "store"
        is_heir = named.exists() and named.read_text("utf-8") == self._store
        # Another may only just have been made, or have failures for a worker of another store.
        is_stale = time.time() - other.path.lstat().st_mtime > 60 and not other.tokens("failed")
        if _is_ours(other.path) and (is_heir or is_stale) and (free := other.lock("in-use")):
            with free:
                for kind, ours in {"failed": "failed", "tasks": "lost"}.items() if is_heir else ():
                    for name in other.tokens(kind):
                        (other.path / kind / name).rename(self.path / ours / name)
                other.remove()

    def set_up(self) -> None:
        """Make all that is missing, and mark it as in use."""
        self._make_folders()
        if self._in_use:
            self._in_use.close()
        self._in_use = self.lock("in-use")
        if self._store:
            self._write("", "store", self._store)

    def _make_folders(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_ours(self.path):
            raise PermissionError(
                f"Another user has taken the worker's folder, {self.path}. Restart the worker, "
                "which gives it a new one."
            )
        for kind in _KINDS:
            (self.path / kind).mkdir(exist_ok=True)

    def _despite_cleaners(self, write: Callable[[], T]) -> T:
        """Call `write`, restoring the folders if a cleaner is at work that nobody has noticed."""
        for _ in range(_TRIES_BESIDE_CLEANER):
            with suppress(FileNotFoundError):
                return write()
            with suppress(FileNotFoundError):
                self._make_folders()
        return write()

    def is_whole(self) -> bool:
        return {*_KINDS, "in-use", "offer"} <= {*self.tokens("")}

    def has_work(self) -> bool:
        return any(map(self.tokens, _WORK))

    def changed_at(self) -> int:
        """Return a time that moves with each new file, since all are first written at the top."""
        with suppress(FileNotFoundError):
            return os.stat(self._name).st_mtime_ns
        return 0

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def keep_fresh(self) -> None:
        """Touch every file, since cleaners remove whatever looks unused for days."""
        for here, _, names in os.walk(self.path):
            for name in [".", *names]:
                with suppress(FileNotFoundError):
                    os.utime(os.path.join(here, name))

    @property
    def stopping(self) -> bool:
        return os.access(self._stopping, os.F_OK)

    @property
    def is_closed(self) -> bool:
        """Return whether the pool has ended, and the main process waits for the monitor to end."""
        return os.access(f"{self._name}/closed", os.F_OK)

    def announce_stop(self) -> None:
        with suppress(OSError):
            os.close(os.open(self._stopping, os.O_CREAT | os.O_WRONLY, 0o600))

    def lock(self, name: str, *, shared: bool = False) -> IO[bytes] | None:
        """Take a lock until its file is closed or its process dies. None if it is taken."""
        file = self._despite_cleaners(lambda: (self.path / name).open("ab"))
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file

    def tokens(self, kind: str) -> list[str]:
        try:
            return os.listdir(f"{self._name}/{kind}")
        except FileNotFoundError:
            return []

    def read(self, kind: str, token: str) -> Ticket | None:
        with suppress(FileNotFoundError, ValidationError):
            return Ticket.model_validate_json((self.path / kind / token).read_bytes())
        return None

    def hold(self, ticket: Ticket) -> None:
        self._write("held", ticket.token, ticket.model_dump_json())

    def report_over(self, ticket: Ticket) -> None:
        if (self.path / "held" / ticket.token).exists():
            self._write("over", ticket.token, ticket.model_dump_json())

    def clear(self, token: str) -> None:
        for kind in ("held", "runs", "stacks", "over"):
            (self.path / kind / token).unlink(missing_ok=True)

    def report_unstored(self, token: str, created: Created) -> None:
        self._write("unstored", token, created.model_dump_json())

    def read_unstored(self, token: str) -> Created | None:
        with suppress(FileNotFoundError):
            return Created.model_validate_json((self.path / "unstored" / token).read_bytes())
        return None

    def has_been_stored(self, token: str) -> bool:
        """Return whether the monitor has taken that first record away, and not a cleaner."""
        return not (self.path / "unstored" / token).exists() and self.is_whole()

    def clear_unstored(self, token: str) -> None:
        (self.path / "unstored" / token).unlink(missing_ok=True)

    def report_revoked(self, ids: list[str]) -> None:
        self._write("revoked", uuid.uuid4().hex, json.dumps(ids))

    def report_unknown(self, job_id: str) -> None:
        self._write("unknown", uuid.uuid4().hex, json.dumps(job_id))

    def take(self, kind: str) -> Iterator[Any]:
        """Yield what was reported as revoked or unknown. Each goes once the next is asked for."""
        for name in self.tokens(kind):
            yield json.loads((path := self.path / kind / name).read_bytes())
            path.unlink()

    def offer(self, status: str) -> None:
        self._write("", "offer", status)

    def read_offer(self) -> bytes:
        return (self.path / "offer").read_bytes()

    def note_monitor_has(self, tool: str) -> None:
        (self.path / f"monitor-has-{tool}").touch()

    def monitor_has(self, tool: str) -> bool:
        return (self.path / f"monitor-has-{tool}").exists()

    def offer_to_report(self, tool: str) -> None:
        (self.path / "reports" / tool).mkdir(exist_ok=True)

    def hand_over(self, tool: str, incident: str) -> None:
        """Leave an incident for a process that has offered to report to `tool`, if one has."""
        if (self.path / "reports" / tool).is_dir():
            self._write(f"reports/{tool}", uuid.uuid4().hex, incident)

    def take_handed_over(self, tool: str) -> Iterator[bytes]:
        """Yield the incidents left for `tool`. Of several processes that try, one gets each."""
        for path in (self.path / "reports" / tool).glob("*"):
            with suppress(FileNotFoundError):
                data = path.read_bytes()
                path.unlink()
                yield data

    def open_new(self, kind: str) -> IO[bytes]:
        return self._despite_cleaners(lambda: (self.path / kind / uuid.uuid4().hex).open("w+b"))

    def _write(self, kind: str, name: str, text: str) -> None:
        self.write(kind, name, text.encode())

    def write(self, kind: str, name: str, data: bytes) -> None:
        """Write a file that no reader sees until it is whole."""

        def write() -> None:
            draft = self.path / f"draft-{uuid.uuid4().hex}"
            draft.write_bytes(data)
            draft.rename(self.path / kind / name)

        self._despite_cleaners(write)


def _is_ours(path: Path) -> bool:
    return path.lstat().st_uid == os.getuid() and not path.is_symlink()
