"""Telling whether a unit of a redo has the input that one of the original had."""

import functools
import inspect
import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lazaretto.errors import SourceChanged
from lazaretto.model.events import Cursor
from lazaretto.sources._s3 import S3Object
from lazaretto.sources.base import Source
from lazaretto.sources.identity import identity
from lazaretto.sources.input_hash import Opaque, as_text, input_hash
from lazaretto.tasks.outputs import Outputs


def hash_of(value: Any) -> str | None:
    """None if it cannot be told from others. A file counts by its name."""
    with suppress(Exception):  # not only `Opaque`: a proxy may raise anything when it is looked at
        return input_hash(value, _described)
    return None


def _described(value: Any) -> str:
    if isinstance(value, Outputs):
        return input_hash([input_hash(each, _described) for each in value._unwatched().items()])
    if isinstance(value, Path | S3Object | Source):
        return ascii(value)
    if isinstance(value, functools.partial):
        return as_text([value.func, value.args, value.keywords], _described)
    if inspect.ismethod(value):
        return as_text([value.__func__, value.__self__], _described)
    if inspect.isfunction(value):
        held = [_content(cell, value) for cell in value.__closure__ or ()]
        return as_text([held, value.__defaults__, value.__kwdefaults__], _described)
    is_named = inspect.isclass(value) or inspect.isbuiltin(value) or inspect.ismodule(value)
    if is_named or getattr(value, "_holds_no_input", False) is True:
        return ascii(getattr(value, "__name__", type(value).__name__))
    if not any(name[:1] != "_" for name in getattr(value, "__dict__", ())):
        raise Opaque
    return identity(value)


def _content(cell: Any, owner: object) -> object:
    with suppress(ValueError):  # a variable that has no value yet
        return None if cell.cell_contents is owner else cell.cell_contents
    return None


def is_as_it_was(source: Source[Any], cursor: Cursor) -> bool:
    """For a source whose keys are positions: whether they still mean the same items."""
    if not (cursor.position and source.resumes(cursor.source)):
        return False
    try:
        next(iter(source.read(cursor.position)), None)
    except SourceChanged:
        return False
    return True


class StageInputs(NamedTuple):
    """The hashes of what a stage was given as a whole."""

    # What its function holds, by closure or `partial`.
    function: str | None
    # A step's arguments, or a loop's first state.
    arguments: str | None = None


class InputTable:
    """The hashes of one stage's items by their keys, in a temporary file.

    Equal items are told apart by how many of them have come before.
    """

    def __init__(self, hashes: Iterable[tuple[str, str | None]]) -> None:
        self._db = db = sqlite3.connect("", check_same_thread=False)
        db.executescript("PRAGMA journal_mode = OFF; CREATE TABLE read (key, hash);")
        db.executemany("INSERT INTO read VALUES (?, ?)", (each for each in hashes if each[1]))
        db.executescript(
            "CREATE TABLE inputs AS SELECT key, hash, "
            "row_number() OVER (PARTITION BY hash ORDER BY rowid) AS nth FROM read; "
            "CREATE INDEX by_key ON inputs (key); CREATE INDEX by_hash ON inputs (hash, nth);"
        )

    def of(self, key: str) -> tuple[str, int] | None:
        found = self._db.execute("SELECT hash, nth FROM inputs WHERE key = ?", (key,)).fetchone()
        return (found[0], found[1]) if found else None

    def key_with(self, hashed: tuple[str, int] | None) -> str | None:
        select = "SELECT key FROM inputs WHERE hash = ? AND nth = ?"
        found = self._db.execute(select, hashed).fetchone() if hashed else None
        return str(found[0]) if found else None

    def __del__(self) -> None:
        self._db.close()
