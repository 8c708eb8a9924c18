"""A store in a directory, on a file system with hard links."""

import heapq
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lazaretto.errors import Unavailable
from lazaretto.storage.store import PAGE


class DirectoryStore:
    overlap = 1

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self.url = self._root.as_uri()

    def create(self, key: str, data: bytes) -> bool:
        path = self._root / key
        # A link appears whole or not at all, and unlike a rename it never replaces.
        draft = path.with_name(f".{uuid.uuid4().hex}")
        with self._errors():
            _make_folder(path.parent)
            try:
                with open(draft, "xb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                os.link(draft, path)
            except FileExistsError:
                return False
            finally:
                draft.unlink(missing_ok=True)
                _sync(path.parent)
        return True

    def get(self, key: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError):
            return (self._root / key).read_bytes()
        return None

    def delete(self, key: str) -> None:
        with self._errors():
            (self._root / key).unlink(missing_ok=True)

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        with self._errors(), suppress(FileNotFoundError), os.scandir(self._root / folder) as found:
            names = (e.name for e in found if e.name > after and e.name[0] != "." and e.is_file())
            return heapq.nsmallest(limit, names)
        return []

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(f"The store {self.url} cannot be used: {error.strerror}.") from error


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
