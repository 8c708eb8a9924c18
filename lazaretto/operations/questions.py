"""Finding reviews in the logs: those that are open, and what became of one that was."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Literal, Self

from lazaretto.dispatch.channel import Channel
from lazaretto.errors import CorruptLog
from lazaretto.formatting.text import as_json
from lazaretto.model import events as ev
from lazaretto.model.summary import Summary, summarize
from lazaretto.model.tagged import untagged
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.values.answers import AnswerNotes

# Only pauses, resumes and refused requests come between a question and its end.
_RECORDS_SEARCHED = 100


class OpenQuestion:
    """The review that a job waits for, as record `asked` of its log has it."""

    def __init__(self, log: Log, stage: str, asked: int) -> None:
        record = log.reader.read(asked)
        waiting = record.event
        assert isinstance(waiting, ev.Waiting) and waiting.question
        self._log = log
        self._question = waiting.question
        self._seconds = waiting.wait.seconds
        self.job_id = log.state.id
        self.task = log.state.task
        self.is_paused = log.state.phase == "paused"
        self.stage = stage
        self.asked = asked
        self.asked_at = record.at
        self.refused = waiting.question.refused
        self.notes = AnswerNotes.from_shape(waiting.question.shape)

    @classmethod
    def of(cls, log: Log) -> Self | None:
        review = log.state.open_review
        return cls(log, review.stage, review.asked) if review else None

    @property
    def due_at(self) -> datetime | None:
        if not self._seconds:
            return None
        return self.asked_at + timedelta(seconds=min(self._seconds, 10**10))

    @property
    def token(self) -> str:
        """Of all that the person is asked. It outlasts an answer that is refused."""
        payload = self._question.payload
        parts = [self.job_id, self.stage, payload.blob, payload.value, self.notes.answer_schema]
        return hashlib.sha256(as_json(parts).encode()).hexdigest()[:16]

    @cached_property
    def payload(self) -> Any:
        return _value(self._log, self._question.payload, self.asked)

    def refused_answer(self) -> Any:
        """Only where `notes` name one."""
        seq = self.notes.refused_answer
        action = self._log.reader.read(seq).event
        assert isinstance(action, ev.Action) and action.data
        return _value(self._log, action.data, seq)


def open_questions(
    catalog: Catalog, channel: Channel, job_id: str | None = None, part: slice = slice(None)
) -> tuple[list[OpenQuestion], int]:
    """That part of them, oldest first, and how many there are in all.

    With `job_id`, those of that job and of the jobs that work for it.
    """
    own = catalog.view(job_id) if job_id else None
    logs = {own.state.id: own} if own else {}
    if own and not (own.state.phase != "finished" and summarize(own.state).children):
        jobs = [summarize(own.state, with_entries=False)]
    elif index := channel.whole_index():
        jobs = [*index.live()]
    else:
        logs = {log.state.id: log for log in catalog.views(catalog.ids("live"))}
        jobs = [summarize(log.state, with_entries=False) for log in logs.values()]
    asking = [job for job in (_family(own.state.id, jobs) if own else jobs) if job.in_review]
    # As a rule the question is a job's last record, so only the chosen logs have to be read.
    asking.sort(key=lambda job: (job.updated_at, job.id))
    chosen = [job.id for job in asking[part]]
    unread = catalog.views(each for each in chosen if each not in logs)
    read = [*unread, *(logs[each] for each in chosen if each in logs)]
    found = sorted(filter(None, map(OpenQuestion.of, read)), key=lambda each: each.asked_at)
    return found, len(asking) - len(chosen) + len(found)


def _family(job_id: str, jobs: list[Summary]) -> Iterable[Summary]:
    parents = {job.id: job.parent.id for job in jobs if job.parent}
    for job in jobs:
        ancestor: str | None = job.id
        while ancestor and ancestor != job_id:
            ancestor = parents.get(ancestor)
        if ancestor:
            yield job


@dataclass(frozen=True)
class Closing:
    """How a question ended.

    Attributes:
        is_final: false while a worker may still refuse the answer, and ask again.
    """

    how: Literal["answered", "timed out", "cancelled", "withdrawn"]
    at: datetime
    who: str = ""
    answer: Any = None
    is_final: bool = True


def closing_of(log: Log, asked: int) -> Closing | None:
    """Of the question in record `asked`. None if it is open, or if that record has no question."""
    state = log.state
    waiting = log.reader.read(asked).event if 0 < asked < state.seq else None
    if not (isinstance(waiting, ev.Waiting) and waiting.question and waiting.wait.review):
        return None
    review = state.review_of(waiting.wait.review)
    is_latest = review is not None and review.asked == asked
    if is_latest and review is state.open_review:
        return None
    closing = None
    for seq in range(asked + 1, min(state.seq, asked + _RECORDS_SEARCHED) + 1):
        record = log.reader.read(seq)
        match record.event:
            case ev.Action(action="answer", who=who, data=ev.Stored() as data):
                closing = Closing("answered", record.at, who, _value(log, data, seq), not is_latest)
            case ev.Action(action="cancel", who=who):
                return closing or Closing("cancelled", record.at, who)
            case ev.Woken(review=str()):
                return Closing("timed out", record.at)
            case ev.Waiting(question=ev.Question()):
                if not closing or record.event.wait.review == waiting.wait.review:
                    return Closing("withdrawn", record.at)
            case ev.Checkpoint() | ev.Ended():
                break
    return closing or Closing("withdrawn", record.at)


def _value(log: Log, stored: ev.Stored, seq: int) -> Any:
    try:
        return untagged(log.reader.values.read(stored, seq))
    except CorruptLog as damage:
        return f"({damage})"
