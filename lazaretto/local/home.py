"""`.lazaretto/`: the local store, and what the commands remember beside it."""

import fcntl
import json
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

from lazaretto.dispatch.channel import WatchingChannel
from lazaretto.errors import Refused
from lazaretto.operations.client import Client
from lazaretto.storage.backends.urls import open_store
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.connecting import address_of_url
from lazaretto.storage.naming import short_hash

NAME = ".lazaretto"
LEASE_SECONDS = 3
_REDIS = "redis-url"


class Home:
    """One `.lazaretto/` folder."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.store_url = (self.path / "store").as_uri()
        self.locks: list[IO[bytes]] = []

    @classmethod
    def find(cls) -> Self | None:
        """In this folder or the nearest one above it."""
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

    def client(self) -> Client:
        """A stack that is running hears of changes through the store's inbox."""
        client = Client.on_store(open_store(self.store_url))
        if url := self.recall(_REDIS):
            cache = Cache(partial(address_of_url, url, {}), client.catalog.store)
            return replace(client, channel=WatchingChannel(client.catalog, cache))
        return client

    def share_redis(self, url: str) -> None:
        """Let other commands see what the stack's worker is doing. `url` has a password."""
        self.remember(_REDIS, url)

    def withdraw_redis(self, url: str) -> None:
        if self.recall(_REDIS) == url:  # or else another `run` has shared its own since
            (self.path / _REDIS).unlink(missing_ok=True)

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
        """Whether a `lazaretto dev` or `run` is using this folder."""
        try:
            with (self.path / "stack.lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def lock(self, name: str, *, shared: bool, otherwise: str) -> None:
        """Held until this command and its stack have gone. Waits for a stack that is going."""
        file = (self.path / f"{name}.lock").open("ab")
        deadline = time.monotonic() + 8
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                return self.locks.append(file)
            if time.monotonic() > deadline:
                raise Refused(otherwise)
            time.sleep(0.1)
