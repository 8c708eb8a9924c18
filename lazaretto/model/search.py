"""What the list of jobs knows of each, and which of them a search means."""

import json
import re
import unicodedata
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from lazaretto.model.state import State
from lazaretto.model.summary import Derived, Progress, Summary

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Fewer characters of a random id than these would be found in many by chance.
_SHORTEST_START = 4
_SHORTEST_PART = 6
# Accents, and the optional vowel signs of Hebrew and Arabic. Other scripts' marks spell the word.
_ACCENTS = re.compile("[\u0300-\u036f\u05b0-\u05bc\u064b-\u0652]")
# Unicode does not take these apart into a letter and an accent.
_PLAIN_LETTERS = str.maketrans("øłđħ\u0131", "oldhi")


class ListedCall(Derived):
    """The part of a job's row that is searched. Its arguments are masked."""

    id: str
    task: str
    args: Any = []
    kwargs: Any = {}

    @property
    def fragments(self) -> set[bytes]:
        return _fragments(f"{self.id}\n{self.task}\n{arguments_text(self.args, self.kwargs)}")


class ListedStatus(Derived):
    """The part of a job's row that changes."""

    # First, where Redis looks for it.
    seq: int
    since: int
    state: State
    is_finished: bool = False
    # If so, its state and progress depend on theirs.
    has_children: bool = False
    progress: Progress = Progress()
    skipped: int = 0
    created_at: datetime | None = None
    updated_at: datetime | None = None
    # Only a small result with no secret in it is kept here.
    has_result: bool = False
    result: Any = None

    @classmethod
    def of(cls, job: Summary) -> "ListedStatus":
        return cls(
            seq=job.seq,
            since=job.since,
            state=job.state,
            is_finished=job.phase == "finished",
            has_children=bool(job.children) and job.phase != "finished",
            progress=job.progress,
            skipped=job.skipped,
            created_at=job.created_at,
            updated_at=job.updated_at,
        )


@dataclass(frozen=True)
class Search:
    """Case makes no difference.

    Attributes:
        text: a part of the job's id, of its task's name or of its arguments.
        task: a part of its task's name.
    """

    text: str = ""
    task: str = ""
    state: State | None = None

    def __bool__(self) -> bool:
        return bool(self._text or self._task or self.state)

    @cached_property
    def _text(self) -> str:
        return _folded(self.text.strip())

    @cached_property
    def _task(self) -> str:
        return _folded(self.task.strip())

    @cached_property
    def _quoted(self) -> str:
        """The text as it looks inside an argument that is a string."""
        return _folded(_as_json(self.text.strip())[1:-1])

    @property
    def fragments(self) -> set[bytes]:
        """A call that matches has all of these."""
        return _fragments(self._task) | (_fragments(self._text) & _fragments(self._quoted))

    def matches(self, call: ListedCall) -> bool:
        if not (self._text or self._task):
            return True
        task = _folded(call.task)
        if self._task not in task:
            return False
        if self._text in task or self._is_in_id(_folded(call.id)):
            return True
        arguments = _folded(arguments_text(call.args, call.kwargs))
        return self._text in arguments or self._quoted in arguments

    def _is_in_id(self, job_id: str) -> bool:
        if len(self._text) >= _SHORTEST_PART or not _UUID.fullmatch(job_id):
            return self._text in job_id
        return len(self._text) >= _SHORTEST_START and job_id.startswith(self._text)


def folded(text: str) -> str:
    """Return text without case and accents, which is how a search compares it."""
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", _ACCENTS.sub("", letters)).translate(_PLAIN_LETTERS)


def has_words(text: str, search: str) -> bool:
    """Say whether each word of `search` is somewhere in `text`, whatever the case and accents."""
    text = folded(text)
    return all(word in text for word in folded(search).split())


def arguments_text(args: Any, kwargs: Any) -> str:
    """As in a call. Either is text if the caller gave Celery an `argsrepr` or a `kwargsrepr`."""
    given = [*map(_as_json, args)] if isinstance(args, list) else [args]
    if isinstance(kwargs, dict):
        given += [f"{name}={_as_json(value)}" for name, value in kwargs.items()]
    else:
        given.append(kwargs)
    return ", ".join(filter(None, given))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.casefold())


def _fragments(text: str) -> set[bytes]:
    """Every three bytes in a row."""
    data = _folded(text).encode(errors="replace")
    return {data[start : start + 3] for start in range(len(data) - 2)}
