"""A store in a directory, on a file system with hard links."""

import errno
import heapq
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lazaretto.errors import Misconfigured, Unavailable
from lazaretto.storage.backends.base import PAGE

_TRIES = 3
_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS)


class DirectoryStore:
    """The `Store` for `file://`."""

    overlap = 1
    burst = 1
    packs = True

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self.url = self._root.as_uri()

    def create(self, key: str, data: bytes) -> bool:
        folder, _, name = f"{self._root}/{key}".rpartition("/")
        with self._errors():
            # The folder may be new, and an empty one may be removed at any moment.
            for _ in range(_TRIES):
                with suppress(FileNotFoundError):
                    return _create_in(folder, name, data)
                _make_folder(Path(folder))
            return _create_in(folder, name, data)

    def get(self, key: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError):
            return (self._root / key).read_bytes()
        return None

    def delete(self, *keys: str) -> None:
        with self._errors():
            for key in keys:
                with suppress(FileNotFoundError):
                    os.unlink(f"{self._root}/{key}")

    def clear(self, folder: str) -> None:
        with self._errors(), suppress(FileNotFoundError):
            shutil.rmtree(self._root / folder)

    def remove_folder(self, folder: str) -> None:
        """If it is empty. No other store keeps anything of a folder without objects."""
        with suppress(OSError):
            os.rmdir(self._root / folder)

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
            kind = Misconfigured if error.errno in _REFUSALS else Unavailable
            raise kind(f"The store {self.url} cannot be used: {error.strerror}.") from error


def _create_in(folder: str, name: str, data: bytes) -> bool:
    home = os.open(folder, os.O_RDONLY)
    try:
        return _link_into(home, name, data)
    finally:
        os.close(home)


def _link_into(folder: int, name: str, data: bytes) -> bool:
    # A link appears whole or not at all, and unlike a rename it never replaces.
    draft = f".{os.urandom(16).hex()}"
    file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
    try:
        left = memoryview(data)
        while left:
            left = left[os.write(file, left) :]
        os.fsync(file)
        os.link(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except FileExistsError:
        return False
    finally:
        os.close(file)
        os.unlink(draft, dir_fd=folder)
        os.fsync(folder)
    return True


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
