"""The rows of a Parquet file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypeVar, overload

from pydantic import BaseModel, ValidationError

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.evidence.masking import storable
from lazaretto.sources.base import (
    Block,
    BuiltIn,
    Entry,
    InBlocks,
    Rejects,
    Source,
    pair_with_errors,
    positions_from,
)
from lazaretto.sources.iterable import realign
from lazaretto.sources.text.cells import misfit
from lazaretto.sources.text.raw import RawFile, Touched
from lazaretto.sources.text.scanner import checksum
from lazaretto.sources.text.source import PathLike

if TYPE_CHECKING:
    from lazaretto.sources.row_groups import RowGroups

M = TypeVar("M", bound=BaseModel)

# A checksum takes a pass over the file, for which the first unit waits.
_CHEAP_TO_SUM = 2 * 2**30


@overload
def parquet(path: PathLike, *, columns: Sequence[str] | None = None) -> Source[dict[str, Any]]: ...
@overload
def parquet(
    path: PathLike, *, columns: Sequence[str] | None = None, model: type[M]
) -> Source[M]: ...
def parquet(
    path: PathLike, *, columns: Sequence[str] | None = None, model: type[BaseModel] | None = None
) -> Source[Any]:
    """Read the rows of one Parquet file, as dicts or as pydantic models.

    This needs the extra `lazaretto[parquet]`. Values have Python's own types, whether or not
    pandas is installed. A time with nanoseconds is of a subclass that holds them. A named pandas
    index is a column.

    A unit's key is its row number. A resume seeks to the row group of the next row. Any change to
    the file parks the job as `source_changed`.

    Args:
        path: The local path or `s3://` URL of a file, not of a folder.
        columns: The top-level columns to read. Defaults to all.
        model: A pydantic model to convert each row to. A row that does not fit is a poison unit.

    Example:
        ```python
        rows = sources.parquet("s3://lake/orders.parquet", columns=["id", "address"])
        job.map("geocode", geocode, rows)
        ```
    """
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise UsageError(
            "sources.parquet needs pyarrow. Install the extra: lazaretto[parquet]."
        ) from None
    names = None if columns is None else [columns] if isinstance(columns, str) else [*columns]
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        raise UsageError(
            f'columns= takes names, as in ["id", "text"], not {columns!r:.80}. Leave it out to '
            "read every column."
        )
    if model is not None and not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise UsageError(
            f"model= takes a subclass of pydantic's BaseModel, not {model!r:.80}. Leave it out to "
            "get dicts."
        )
    return ParquetRows(os.fspath(path), names and [*dict.fromkeys(names)], model)


class ParquetRows(BuiltIn[Any]):
    """What `parquet` returns.

    A cursor names the file by its `stamp`, its `crc` and its count of `rows`. The footer would not
    do, since files with different rows can have the same one. Then it has how many rows are
    `passed`, the mark of the `last` of them, and the `number` that was its key.
    """

    _is_by_position = True

    def __init__(self, path: str, columns: list[str] | None, model: type[BaseModel] | None) -> None:
        self._path = path
        self._name = storable(os.path.basename(path))
        self._columns = columns
        self._model = model

    @property
    def reference(self) -> str:
        return f"parquet {self._path}"

    def total(self) -> int:
        while True:
            with suppress(Touched), self._open() as file:
                return self._groups(file).count

    def read(self, cursor: Any) -> Iterator[Entry[Any]]:
        # Checked now, and not when the first entry is asked for.
        return self._follow(cursor and self._checked(cursor))

    def read_changed(self, cursor: Any) -> Iterator[Entry[Any]]:
        with suppress(SourceChanged):
            return self.read(cursor)
        while True:
            with suppress(Touched), self._open() as file:
                start = self._start(file)
                marks = map(_mark, self._groups(file).rows())
                passed, _ = realign(marks, cursor["passed"], cursor["last"])
                return self._follow(cursor | start | {"passed": passed})

    def _rejects(self, errors: Mapping[str, list[str]], cursor: Any) -> Rejects | None:
        with self._open() as file:
            groups = self._groups(file)
            marks = enumerate(map(_mark, groups.rows()))
            failed = pair_with_errors(marks, errors)
            return None if failed is None else Rejects("parquet", groups.with_errors(dict(failed)))

    def _follow(self, cursor: Any) -> Iterator[Entry[Any]]:
        return InBlocks(self._pieces(cursor))

    def _pieces(self, cursor: Any) -> Iterator[Entry[Any] | Block]:
        while True:
            with suppress(Touched), self._open() as file:
                cursor = self._verified(file, cursor) if cursor else self._start(file)
                for rows, faults in self._groups(file).batches_after(cursor["passed"]):
                    entry_at = partial(self._entry, cursor)
                    block = Block(rows, positions_from(cursor.get("number", 0) + 1), entry_at)
                    cursor = entry_at(len(rows) - 1, rows[-1]).cursor
                    if self._model or any(faults):
                        yield from map(self._judged, block.entries(), faults)
                    else:
                        yield block
                break
        # The last rows came from memory, so no read was left to notice a change.
        with suppress(FileNotFoundError):
            self._checked(cursor)

    def _entry(self, cursor: dict[str, Any], index: int, row: dict[str, Any]) -> Entry[Any]:
        """Return the entry of a row that comes `index` rows later than the one after `cursor`."""
        number = cursor.get("number", 0) + index + 1
        mark = _mark(row)
        after = {**cursor, "passed": cursor["passed"] + index + 1, "last": mark, "number": number}
        return Entry(str(number), row, after, None, self._model or Any, mark)

    def _judged(self, entry: Entry[Any], fault: str | None) -> Entry[Any]:
        if self._model and not fault:
            try:
                entry.item = self._model.model_validate(entry.item)
            except ValidationError as error:
                fault = misfit(error)
        entry.fault = fault and f"Row {entry.cursor['passed']} of {self._name} {fault}"
        return entry

    def _start(self, file: RawFile) -> dict[str, Any]:
        """The cursor before the first row."""
        rows = self._groups(file).count
        return {"stamp": file.stamp, "crc": _crc(file), "rows": rows, "passed": 0}

    def _checked(self, cursor: dict[str, Any]) -> dict[str, Any]:
        while True:
            with suppress(Touched), self._open() as file:
                return self._verified(file, cursor)

    def _verified(self, file: RawFile, cursor: dict[str, Any]) -> dict[str, Any]:
        if cursor["stamp"] == file.stamp:
            return cursor
        if cursor["crc"] is not None and cursor["crc"] == _crc(file):
            return cursor | {"stamp": file.stamp}
        try:
            rows = self._groups(file).count
            now = "as many" if rows == cursor["rows"] else str(rows)
            what = f"It had {cursor['rows']} rows, and now has {now}."
        except UsageError as error:
            what = str(error)
        raise SourceChanged(
            f"{self._name} has changed since row {cursor['passed']} was read. {what} Put the old "
            "file back and retry, accept the new one, or restart the stage."
        )

    def _open(self) -> RawFile:
        if self._path.endswith("/") or os.path.isdir(os.path.expanduser(self._path)):
            raise UsageError(
                f"{self._path} is a folder, and sources.parquet reads one file. Name a file in it, "
                "or give each file a stage of its own."
            )
        return RawFile(self._path)

    def _groups(self, file: RawFile) -> "RowGroups":
        from lazaretto.sources.row_groups import RowGroups  # it imports pyarrow

        return RowGroups(file, self._name, self._columns)


def _crc(file: RawFile) -> int | None:
    """What shows a file with another stamp to be a copy. In S3 the stamp itself does that."""
    file.settle()
    if file.is_remote or file.size > _CHEAP_TO_SUM:
        return None
    return checksum(file.ranges(), file.size)


def _mark(row: dict[str, Any]) -> str:
    # Quicker than `identity`, and as good here: no value from pyarrow has an address in its repr.
    return blake2b(repr(row).encode(), digest_size=8).hexdigest()
