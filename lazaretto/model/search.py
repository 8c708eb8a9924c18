"""What the list of jobs shows of each, and which of them a search means."""

import json
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lazaretto.model.state import State
from lazaretto.model.summary import Derived, Progress, Summary

# Beyond this, the jobs that finished first leave the list: the broker may share Redis's memory.
MOST_JOBS = 50_000

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# Fewer characters of a random id than these would be found in many by chance.
_SHORTEST_START = 4
_SHORTEST_PART = 6
# Accents, and the optional vowel signs of Hebrew and Arabic. Other scripts' marks spell the word.
_ACCENTS = re.compile("[\u0300-\u036f\u05b0-\u05bc\u064b-\u0652]")
# Unicode does not take these apart into a letter and an accent.
_PLAIN_LETTERS = str.maketrans("øłđħ\u0131", "oldhi")
_as_json = json.JSONEncoder(ensure_ascii=False).encode


class Details(Derived):
    """What the list shows of a job, beyond its summary.

    Attributes:
        args, kwargs: its arguments, masked and shortened.
        has_result: whether `result` is filled in. Only a small one with no secret in it is.
        progress, skipped: for a finished job with children, its totals together with theirs.
    """

    args: Any = []
    kwargs: Any = {}
    has_result: bool = False
    result: Any = None
    progress: Progress | None = None
    skipped: int = 0


class Listed(NamedTuple):
    """One job in the list."""

    job: Summary
    details: Details


@dataclass(frozen=True)
class Search:
    """Which jobs are wanted. Case and accents make no difference, nor does the order of words.

    Attributes:
        text: words, each of which is a part of the job's id, its task's name or its arguments.
        task: words, each of which is a part of its task's name.
    """

    text: str = ""
    task: str = ""
    state: State | None = None

    def __bool__(self) -> bool:
        return bool(self.words or self.state)

    @cached_property
    def words(self) -> list[str]:
        return [*self._task_words, *(word for word, _ in self._text_words)]

    @property
    def literal_words(self) -> list[str]:
        """Return those words that the `searched_text` of every match has just as they are."""
        return [word for word in self.words if word.isprintable() and word == _quoted(word)]

    @cached_property
    def _task_words(self) -> list[str]:
        return folded(self.task).split()

    @cached_property
    def _text_words(self) -> list[tuple[str, str]]:
        return [(word, _quoted(word)) for word in folded(self.text).split()]

    def matches(self, text: str) -> bool:
        """Say whether a job with this `searched_text` has all the words."""
        job_id, task, arguments = text.split("\n", 2)
        return all(word in task for word in self._task_words) and all(
            word in task or word in arguments or quoted in arguments or _is_in_id(word, job_id)
            for word, quoted in self._text_words
        )


def searched_text(job_id: str, task: str, details: Details) -> str:
    """Return what a search looks at: a line each for the id, the task and the arguments."""
    parts = job_id, task, arguments_text(details.args, details.kwargs)
    return "\n".join(folded(part).replace("\n", " ") for part in parts)


def _is_in_id(word: str, job_id: str) -> bool:
    if word not in job_id:
        return False
    if len(word) >= _SHORTEST_PART or not _UUID.fullmatch(job_id):
        return True
    return len(word) >= _SHORTEST_START and job_id.startswith(word)


def _quoted(word: str) -> str:
    """Return a word as it looks inside an argument that is a string."""
    return _as_json(word)[1:-1]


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
    """Return arguments as in a call. Either is text if Celery got an `argsrepr` or `kwargsrepr`."""
    given = [*map(_as_json, args)] if isinstance(args, list) else [args]
    if isinstance(kwargs, dict):
        given += [f"{name}={_as_json(value)}" for name, value in kwargs.items()]
    else:
        given.append(kwargs)
    return ", ".join(filter(None, given))
