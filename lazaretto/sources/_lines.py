"""Files with one item a line."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, TypeVar, overload

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from lazaretto.errors import UsageError
from lazaretto.sources.base import ERROR_COLUMN, Rejects, Source
from lazaretto.sources.text.cells import misfit
from lazaretto.sources.text.scanner import UNNAMED, Lines
from lazaretto.sources.text.source import Ordinary, PathLike, TextItem, TextSource

M = TypeVar("M", bound=BaseModel)

_ERROR_FIELD = re.compile(rf'''\s*,\s*"{ERROR_COLUMN}"\s*:\s*"(?:[^"\\]|\\.)*"''')


def lines(path: PathLike, *, encoding: str | None = None, keep_blank: bool = False) -> Source[str]:
    """Read the lines of a text file, without their line endings.

    A unit's key is its number among the lines that are used. A resume seeks to the next line. If a
    finished line has changed, the job is parked as `source_changed`.

    Args:
        path: A local path or an `s3://` URL. The file may be gzipped.
        encoding: The file's encoding. UTF-8, UTF-16 and UTF-32 are recognised. Any other file parks
            the job until this is given.
        keep_blank: Whether blank lines are units too.

    Example:
        ```python
        urls = sources.lines("urls.txt")
        job.map("fetch", fetch, urls)
        ```
    """
    return PlainLines(path, encoding, keep_blank)


@overload
def jsonl(path: PathLike, *, encoding: str | None = None) -> Source[Any]: ...
@overload
def jsonl(path: PathLike, *, model: type[M], encoding: str | None = None) -> Source[M]: ...
def jsonl(
    path: PathLike, *, model: type[BaseModel] | None = None, encoding: str | None = None
) -> Source[Any]:
    """Read a JSON Lines file, with one JSON value on each line.

    Blank lines are ignored. A line that is not valid JSON, or does not fit the model, is a poison
    unit. Keys and resumes work as for `lines`.

    Args:
        path: A local path or an `s3://` URL. The file may be gzipped.
        model: A pydantic model to convert each value to.
        encoding: The file's encoding. By default it is detected, as for `lines`.

    Example:
        ```python
        events = sources.jsonl("s3://logs/events.jsonl.gz", model=Event)
        job.map("load", load_event, events)
        ```
    """
    return JsonLines(path, encoding, model)


class PlainLines(TextSource[str]):
    """What `lines` returns."""

    kind = "lines"

    def __init__(self, path: PathLike, encoding: str | None, keep_blank: bool) -> None:
        super().__init__(path, encoding)
        self._keep_blank = keep_blank

    def parse(self, lines: Lines, cursor: dict[str, Any], studied: Any) -> Iterator[TextItem]:
        for line in lines:
            if line.fault or self._is_item(line.text):
                yield TextItem([line], line.text.rstrip("\r\n"))

    def parse_ordinary(self, texts: list[str], cursor: dict[str, Any], studied: Any) -> Ordinary:
        items = [text.rstrip("\r\n") for text in takewhile(self._is_item, texts)]
        return Ordinary(items, range(1, len(items) + 1))

    def _is_item(self, text: str) -> bool:
        return self._keep_blank or bool(text.strip().strip("\x1a"))

    def _as_rejects(self, failed: list[tuple[TextItem, str]], studied: Any) -> Rejects:
        """A line has no room for its error. The mark makes it UTF-8 under any `encoding=`."""
        return Rejects("txt", "".join(f"{found.item}\n" for found, _ in failed).encode("utf-8-sig"))


class JsonLines(PlainLines):
    """What `jsonl` returns."""

    kind = "jsonl"

    def __init__(self, path: PathLike, encoding: str | None, model: type[BaseModel] | None) -> None:
        super().__init__(path, encoding, keep_blank=False)
        self._model = model
        self.due = model or Any
        self.has_model = model is not None

    def study(self, sample: Lines, layout: None) -> bool:
        """Return whether the file is UTF-8."""
        return sample.encoding in (UNNAMED, "utf-8")

    def layout(self, sample: Lines) -> None:
        first = next((line.text.strip() for line in sample if line.text.strip()), "")
        if first in ("[", "{", "[{"):
            raise UsageError(
                f"{self.name} is one JSON document over many lines, and not JSON Lines. Load it "
                "with json.load, and map over the list."
            )

    def parse(self, lines: Lines, cursor: dict[str, Any], studied: Any) -> Iterator[TextItem]:
        for found in super().parse(lines, cursor, studied):
            value = text = found.item
            try:
                value = from_json(text)
                if type(value) is dict and ERROR_COLUMN in value:
                    text = _ERROR_FIELD.sub("", text)
                    del value[ERROR_COLUMN]
                item = self._model.model_validate_json(text) if self._model else value
            except ValidationError as error:
                yield TextItem(found.lines, value, misfit(error))
            except ValueError as error:
                reason = str(error).replace("at line 1 ", "at ")
                reason = reason.replace("recursion limit exceeded", "nested more than 200 deep")
                yield TextItem(found.lines, text, f"is not JSON: {reason}.")
            else:
                yield TextItem(found.lines, item)

    def parse_ordinary(self, texts: list[str], cursor: dict[str, Any], studied: Any) -> Ordinary:
        items = []
        with suppress(ValueError):
            for value in map(from_json, texts):
                if type(value) is dict and ERROR_COLUMN in value:
                    break
                items.append(value)
        return Ordinary(items, range(1, len(items) + 1))

    def as_model(self, item: Any, text: str, learnt: dict[str, Any], studied: Any) -> Any:
        assert self._model
        with suppress(ValueError):
            return self._model.model_validate_json(text.rstrip("\r\n"))

    def _as_rejects(self, failed: list[tuple[TextItem, str]], studied: Any) -> Rejects:
        lines = []
        for found, error in failed:
            text = _ERROR_FIELD.sub("", found.lines[0].text.strip())
            with suppress(ValueError):
                if type(value := from_json(text)) is dict and value:
                    text = f'{text[:-1]}, "{ERROR_COLUMN}": {json.dumps(error)}}}'
            lines.append(f"{text}\n")
        # A mark would trouble other readers, so it is there only to outrank `encoding=`.
        return Rejects("jsonl", "".join(lines).encode("utf-8" if studied else "utf-8-sig"))
