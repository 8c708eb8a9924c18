"""`.lazaretto/`: the local store, and what the commands remember beside it."""

import fcntl
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from pydantic import BaseModel

from lazaretto.errors import Refused
from lazaretto.storage.naming import short_hash

NAME = ".lazaretto"
LEASE_SECONDS = 3
# The app of a stack's worker and Flower, and the variable that tells them about their stack.
ENTRY = "lazaretto.local.celery_app:app"
VARIABLE = "LAZARETTO_LOCAL_STACK"
_STACK = "stack.json"


class RunningStack(BaseModel):
    """What another process needs to know in order to use a local stack.

    Attributes:
        target: the app, as `-A` names it in `folder`.
        redis: a URL with a password. Empty for a drill that uses the app's own servers.
        only: the id of the one job that `lazaretto run` runs.
        drill: the name of a drill's queue, and of its part of the store.
        queues: those that unfinished jobs are in, which the worker has to serve too.
        flower_socket: the file descriptor of the listening socket that the stack's Flower inherits.
    """

    home: str
    store: str
    folder: str
    target: str | None
    only: str | None
    drill: str | None
    redis: str = ""
    queues: list[str] = []
    flower_socket: int | None = None

    @classmethod
    def of_this_process(cls) -> Self:
        """Return the stack that has started this worker or Flower."""
        return cls.model_validate_json(os.environ[VARIABLE])

    @property
    def celery_variables(self) -> dict[str, str]:
        """Return the environment that points Celery at the stack. It outranks an app's settings."""
        names = "BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"
        return {f"CELERY_{name}": self.redis for name in names if self.redis}


class Home:
    """One `.lazaretto/` folder."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.store_url = (self.path / "store").as_uri()
        self.locks: list[IO[bytes]] = []

    @classmethod
    def find(cls) -> Self | None:
        """Return the one in this folder, or in the nearest one above it."""
        paths = (folder / NAME for folder in (Path.cwd(), *Path.cwd().parents))
        return next((cls(path) for path in paths if (path / "store").is_dir()), None)

    @classmethod
    def create(cls, folder: Path) -> Self:
        home = cls(folder / NAME)
        try:
            for name in ("store", "runs"):
                (home.path / name).mkdir(parents=True, exist_ok=True)
            (home.path / ".gitignore").write_text("*\n")
        except OSError as error:
            raise Refused(f"{home.path} cannot be written: {error.strerror}.") from None
        return home

    def share(self, stack: RunningStack) -> None:
        """Have other commands use this stack."""
        self.remember(_STACK, stack.model_dump_json())

    def withdraw(self, stack: RunningStack) -> None:
        shared = self.running_stack()
        if shared and shared.redis == stack.redis:  # or else another `run` has shared its own
            (self.path / _STACK).unlink(missing_ok=True)

    def running_stack(self) -> RunningStack | None:
        """Return the stack that is up. Of several `run` commands, it is that of the latest."""
        # One that was killed has left its file.
        text = self.recall(_STACK)
        return RunningStack.model_validate_json(text) if text and self.has_stack() else None

    def recall(self, name: str) -> str | None:
        with suppress(FileNotFoundError):
            return (self.path / name).read_text() or None
        return None

    def remember(self, name: str, text: str) -> None:
        draft = self.path / f"{name}.{short_hash(text)}"
        draft.touch(0o600)
        draft.write_text(text)
        draft.rename(self.path / name)

    def run_name(self, task: str, args: list[Any]) -> str:
        return f"runs/{short_hash(json.dumps([task, args]))}"

    def has_stack(self) -> bool:
        """Say whether a `lazaretto dev` or `run` is using this folder."""
        try:
            with (self.path / "stack.lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def lock(self, name: str, *, shared: bool, otherwise: str) -> None:
        """Take a lock until this command and its stack have gone. Waits for one that is going."""
        file = (self.path / f"{name}.lock").open("ab")
        deadline = time.monotonic() + 8
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                return self.locks.append(file)
            if time.monotonic() > deadline:
                raise Refused(otherwise)
            time.sleep(0.1)
