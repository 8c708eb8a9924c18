"""Files with one item a line."""

from collections.abc import Iterator
from typing import Any, TypeVar, overload

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from lazaretto.errors import UsageError
from lazaretto.sources.base import Source
from lazaretto.sources.text.cells import misfit
from lazaretto.sources.text.scanner import Lines
from lazaretto.sources.text.source import Found, PathLike, TextSource

M = TypeVar("M", bound=BaseModel)


def lines(path: PathLike, *, encoding: str | None = None, keep_blank: bool = False) -> Source[str]:
    """The lines of a file, without their endings.

    Args:
        path: a local path or an `s3://` URL. The file may be gzipped.
        encoding: by default it is found from the file.
        keep_blank: whether a blank line is a unit too.
    """
    return PlainLines(path, encoding, keep_blank)


@overload
def jsonl(path: PathLike, *, encoding: str | None = None) -> Source[Any]: ...
@overload
def jsonl(path: PathLike, *, model: type[M], encoding: str | None = None) -> Source[M]: ...
def jsonl(
    path: PathLike, *, model: type[BaseModel] | None = None, encoding: str | None = None
) -> Source[Any]:
    """The JSON value on each line that is not blank. A line that has none is a poison unit.

    Args:
        path: a local path or an `s3://` URL. The file may be gzipped.
        model: a pydantic model for each value.
        encoding: by default it is found from the file.
    """
    return JsonLines(path, encoding, model)


class PlainLines(TextSource[str]):
    """What `lines` returns."""

    kind = "lines"

    def __init__(self, path: PathLike, encoding: str | None, keep_blank: bool) -> None:
        super().__init__(path, encoding)
        self._keep_blank = keep_blank

    def parse(self, lines: Lines, cursor: dict[str, Any], *, from_top: bool) -> Iterator[Found]:
        for line in lines:
            if self._keep_blank or line.fault or line.text.strip().strip("\x1a"):
                yield Found([line], line.text.rstrip("\r\n"))


class JsonLines(PlainLines):
    """What `jsonl` returns."""

    kind = "jsonl"

    def __init__(self, path: PathLike, encoding: str | None, model: type[BaseModel] | None) -> None:
        super().__init__(path, encoding, keep_blank=False)
        self._model = model
        self.due = model or Any

    def layout(self, sample: Lines) -> None:
        first = next((line.text.strip() for line in sample if line.text.strip()), "")
        if first in ("[", "{", "[{"):
            raise UsageError(
                f"{self.name} is one JSON document over many lines, and not JSON Lines. Load it "
                "with json.load, and map over the list."
            )

    def parse(self, lines: Lines, cursor: dict[str, Any], *, from_top: bool) -> Iterator[Found]:
        for found in super().parse(lines, cursor, from_top=from_top):
            value = text = found.item
            try:
                value = from_json(text)
                item = self._model.model_validate_json(text) if self._model else value
            except ValidationError as error:
                yield Found(found.lines, value, misfit(error))
            except ValueError as error:
                reason = str(error).replace("at line 1 ", "at ")
                reason = reason.replace("recursion limit exceeded", "nested more than 200 deep")
                yield Found(found.lines, text, f"is not JSON: {reason}.")
            else:
                yield Found(found.lines, item)
