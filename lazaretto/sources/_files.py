"""The files in a folder."""

import errno
import os
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

from lazaretto.errors import UsageError
from lazaretto.sources.base import Entry, Source

Parts = tuple[str, ...]


def files(folder: str | os.PathLike[str], pattern: str = "**/*") -> Source[Path]:
    """List the files in a folder that match a glob pattern, as `Path` objects in sorted order.

    A unit's key is the file's path relative to `folder`. A resume continues after the last finished
    path, so it does not see a new file that sorts before that one.

    Args:
        folder: A folder that every worker can reach under this path.
        pattern: A glob relative to `folder`, in which `**` matches any depth. By default all files
            match, including hidden ones and those in subfolders.

    Example:
        ```python
        photos = sources.files("/data/photos", "**/*.jpg")
        job.map("resize", resize, photos)
        ```
    """
    return Files(Path(folder), pattern)


def _leads_to(is_of_kind: Callable[[], bool], *, if_denied: bool) -> bool:
    """A link that leads nowhere is neither a file nor a folder.

    With `if_denied`, one that we may not follow counts, and is then one unit that fails.
    """
    try:
        return is_of_kind()
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR, errno.ENAMETOOLONG):
            return False
        if not if_denied:
            raise
        return True


class Files(Source[Path]):
    """What `files` returns."""

    # Not Path.glob: it cannot seek, and it passes over unreadable folders in silence.
    def __init__(self, folder: Path, pattern: str) -> None:
        self._folder = folder.expanduser()
        self._pattern = PurePosixPath(pattern).parts
        self._reference = f"files {folder} {pattern}"
        if not self._pattern or pattern.startswith("/") or ".." in self._pattern:
            raise UsageError(
                f'The pattern {pattern!r} must stay within the folder, as in "**/*.txt".'
            )
        if self._pattern[-1] == "**":
            self._pattern += ("*",)

    @property
    def reference(self) -> str:
        return self._reference

    def read(self, cursor: str | None) -> Iterator[Entry[Path]]:
        after = tuple(unquote(cursor, errors="surrogateescape").split("/")) if cursor else ()
        for parts in self._walk((), {self._pattern}, after):
            name = "/".join(parts)
            yield Entry(name, self._folder / name, quote(name, errors="surrogateescape"))

    def total(self) -> int:
        return sum(1 for _ in self._walk((), {self._pattern}, ()))

    def _walk(self, here: Parts, patterns: set[Parts], after: Parts) -> Iterator[Parts]:
        """`patterns` are what is left to match from `here` on."""
        for pattern in list(patterns):
            while pattern[0] == "**":
                patterns.add(pattern := pattern[1:])
        with os.scandir(self._folder.joinpath(*here)) as found:
            children = sorted(found, key=lambda child: child.name)
        for child in children:
            parts = (*here, child.name)
            if parts < after[: len(parts)]:
                continue
            rests = {p[1:] for p in patterns if p[0] != "**" and fnmatchcase(child.name, p[0])}
            if () in rests and parts > after and _leads_to(child.is_file, if_denied=True):
                yield parts
            if not child.is_symlink():  # `**` could go round a link for ever
                rests |= {pattern for pattern in patterns if pattern[0] == "**"}
            if (rests := rests - {()}) and _leads_to(child.is_dir, if_denied=False):
                yield from self._walk(parts, rests, after)
