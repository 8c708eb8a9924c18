"""Gives jobs what they wait for from people: the answer to a review, or a value that is sent."""

import builtins
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, Literal, Self

from lazaretto import shared_clock
from lazaretto.errors import Refused, Rejected
from lazaretto.evidence.masking import storable
from lazaretto.formatting.text import as_json, duration
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.records import untagged
from lazaretto.model.summary import Derived, Summary, summarize
from lazaretto.operations.reports.models import stored_value
from lazaretto.quarantine.actions import Operator, OperatorCalls
from lazaretto.quarantine.dry_run import with_value
from lazaretto.quarantine.reports import Released
from lazaretto.storage.log.sent_values import SentValue, SentValues
from lazaretto.storage.log.writer import Log
from lazaretto.values.answers import AnswerNotes
from lazaretto.values.codec import Codec

# Only pauses, resumes and refused requests come between a question and its end.
_RECORDS_SEARCHED = 100
# The token of an answer that comes late is looked for among so many of the job's last questions.
_QUESTIONS_SEARCHED = 50


class Review(Derived):
    """A question that a job has asked with `job.review`, and that nobody has answered yet.

    Attributes:
        job_id: the id of the job that asks.
        task: the name of its task.
        stage: the review's name.
        payload: what the job shows the person, as JSON data. Secrets in it are not masked.
        answer_schema: the JSON Schema of the review's `returns=`, if it has one.
        asked_at: when the job asked.
        due_at: when the review times out and its default is taken, if it has a timeout.
        refused: why the last answer was refused, or `""`.
        has_default: whether `default` is known. It is false if release 0.1 asked the question,
            even with a `due_at`.
        default: the answer that is taken at `due_at`.
        token: identifies this exact question. Pass it to `Reviews.answer`.
    """

    job_id: str
    task: str
    stage: str
    payload: Any
    answer_schema: Any
    asked_at: datetime
    due_at: datetime | None
    refused: str
    has_default: bool = False
    default: Any = None
    token: str = ""


class Question:
    """What a job has asked in a review, as record `asked` of its log has it."""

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
    def open_in(cls, log: Log) -> Self | None:
        """Return the question that a job waits to have answered, if there is one."""
        review = log.state.open_review
        return cls(log, review.stage, review.asked) if review else None

    @property
    def due_at(self) -> datetime | None:
        if not self._seconds:
            return None
        return self.asked_at + timedelta(seconds=min(self._seconds, 10**10))

    @property
    def token(self) -> str:
        """A hash of all that the person is asked. It outlasts an answer that is refused."""
        payload = self._question.payload
        parts = [self.job_id, self.stage, payload.blob, payload.value, self.notes.answer_schema]
        return hashlib.sha256(as_json(parts).encode()).hexdigest()[:16]

    @cached_property
    def payload(self) -> Any:
        return stored_value(self._log, self._question.payload, self.asked)

    def refused_answer(self) -> Any:
        """Return the answer that a worker has refused. Call it only if `notes` name one."""
        seq = self.notes.refused_answer
        action = self._log.reader.read(seq).event
        assert isinstance(action, ev.Action) and action.data
        return stored_value(self._log, action.data, seq)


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


class Reviews(OperatorCalls):
    """List and answer the questions that jobs ask with `job.review`. You get it as `lz.reviews`.

    Example:
        ```python
        for review in lz.reviews.list():
            if review.payload["amount"] < 100:
                lz.reviews.answer(review.job_id, True, token=review.token)
        ```
    """

    def list(self, *, job_id: str | None = None) -> builtins.list[Review]:
        """List the open reviews, oldest first.

        Args:
            job_id: list only the reviews of this job and of its child jobs.
        """
        return [*map(_as_review, self._questions(job_id)[0])]

    def answer(
        self,
        job_id: str,
        value: Any,
        *,
        stage: str | None = None,
        token: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> Released:
        """Answer the review that a job waits for, so that the job goes on.

        The answer is stored by the time that this returns. To check it, a child process runs the
        job function as far as the review. If the job's code is not loaded here, a worker checks
        it instead, and asks again if it does not fit.

        Args:
            job_id: the job's id, or a prefix that no other id has.
            value: the answer, as JSON data that fits the review's `returns=` and `verify=`.
            stage: refuse the answer unless the open review has this name.
            token: a `Review.token`. Refuse the answer unless the job still asks that question.
            reason: a remark, which is stored in the job's log.
            dry_run: check the answer, and change nothing.

        Raises:
            UnknownJob: no job has that id.
            Refused: the job waits for no such review, or the answer does not fit. If somebody has
                answered first, the message says who.
        """
        log, question = self._asking(job_id, stage, token)
        return self._answer(log, question, value, reason=reason, dry_run=dry_run)

    def _questions(
        self, job_id: str | None, part: slice = slice(None)
    ) -> tuple[builtins.list[Question], int]:
        """Return one page of the open questions, oldest first, and their total count.

        With `job_id`, they are those of that job and of the jobs that work for it.
        """
        reader = self._operator.channel.reader()
        if job_id:
            state = self._catalog.view(job_id).state
            has_family = state.open_children and state.phase != "finished"
            jobs = [summarize(state, with_entries=False)]
            jobs = [*_family(state.id, reader.unfinished())] if has_family else jobs
        else:
            jobs = reader.unfinished()
        # As a rule the question is a job's last record, so only the chosen logs have to be read.
        asking = sorted((job for job in jobs if job.in_review), key=lambda j: (j.updated_at, j.id))
        chosen = [job.id for job in asking[part]]
        found = [*filter(None, map(Question.open_in, reader.logs(chosen)))]
        return sorted(found, key=lambda each: each.asked_at), len(asking) - len(chosen) + len(found)

    def _closing(self, job_id: str, asked: int) -> Closing | None:
        return _closing_of(self._catalog.view(job_id), asked)

    def _asking(self, job_id: str, stage: str | None, token: str | None) -> tuple[Log, Question]:
        """Return a job's log and the question that is meant, or raise `Refused` if it is closed."""
        log = self._catalog.view(job_id)
        if meant := _question_meant(log, stage, token):
            self._refuse_if_answered(log, meant)
        question = Question.open_in(log)
        stage = stage or (question.stage if question else None)
        if why_not := rules.objection(log.state, self._action(stage)):
            raise Refused(why_not)
        assert question
        if token is not None and token != question.token:
            raise Refused(f"Job {log.state.id} now asks another question. Read that one first.")
        return log, question

    def _refuse_if_answered(self, log: Log, question: Question) -> None:
        """Raise `Refused`, with the name of whoever was first, if a question has its answer."""
        late = f'Review "{question.stage}" of job {question.job_id} was answered first by'
        if closing := _closing_of(log, question.asked):
            if closing.how == "answered":
                ago = duration(max(1, round((shared_clock.now() - closing.at).total_seconds())))
                raise Refused(f"{late} {closing.who}, {ago} ago.")
        elif first := self._catalog.inbox.request_about(question.job_id, question.asked):
            raise Refused(f"{late} {first.who}. That answer is pending, until its worker takes it.")

    def _answer(
        self, log: Log, question: Question, value: Any, *, reason: str = "", dry_run: bool
    ) -> Released:
        action = self._action(question.stage, reason)
        action, checked = with_value(self._operator.definitions, log, action, value, dry_run)
        try:
            state = self._operator.take(log.state, action, dry_run=dry_run)
        except Refused:
            # The check takes seconds, in which somebody else may have answered.
            self._refuse_if_answered(self._catalog.view(question.job_id), question)
            raise
        return Released(
            job_id=state.id,
            stage=question.stage,
            action="answer",
            dry_run=dry_run,
            state=state.name,
            checked=checked,
        )

    def _action(self, stage: str | None, reason: str = "") -> ev.Action:
        place = ev.Place(part="unit", stage=stage, unit=1, key="1")
        return self._operator.new_action("answer", reason, place=place)


def _as_review(question: Question) -> Review:
    return Review(
        job_id=question.job_id,
        task=question.task,
        stage=question.stage,
        payload=question.payload,
        answer_schema=question.notes.answer_schema,
        asked_at=question.asked_at,
        due_at=question.due_at,
        refused=question.refused,
        has_default=question.notes.has_default,
        default=question.notes.default,
        token=question.token,
    )


def _family(job_id: str, jobs: list[Summary]) -> Iterable[Summary]:
    """Yield those of `jobs` that are the job with this id, or work for it."""
    parents = {job.id: job.parent.id for job in jobs if job.parent}
    for job in jobs:
        ancestor: str | None = job.id
        while ancestor and ancestor != job_id:
            ancestor = parents.get(ancestor)
        if ancestor:
            yield job


def _question_meant(log: Log, stage: str | None, token: str | None) -> Question | None:
    """Return the job's latest question with this name and this token, whether open or not."""
    state = log.state
    # A snapshot of format 1 has only the question that is in no checkpoint yet.
    asked = state.questions | ({state.review.stage: state.review.asked} if state.review else {})
    names = sorted((name for name in asked if stage in (None, name)), key=lambda n: -asked[n])
    questions = (Question(log, name, asked[name]) for name in names[:_QUESTIONS_SEARCHED])
    return next((each for each in questions if token in (None, each.token)), None)


def _closing_of(log: Log, asked: int) -> Closing | None:
    """Say how the question in record `asked` has ended. None if it is open, or there is none."""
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
                answer = stored_value(log, data, seq)
                closing = Closing("answered", record.at, who, answer, not is_latest)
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


def send_value(
    operator: Operator, log: Log, name: str, value: Any, reason: str, *, dry_run: bool
) -> None:
    """Give a job its value for `name`. Raises `Refused` unless it then has this very value."""
    state = log.state
    if not isinstance(name, str) or not 0 < len(name) <= 500 or name != storable(name):
        raise Refused(
            "Give the name that the job passes to wait_for(): 1 to 500 characters of text."
        )
    if state.is_shard:
        raise Refused(f"Job {state.id} is a shard. Send the value to job {state.public_id}.")
    try:
        data = Codec.encode_given(value)
    except Rejected as error:
        raise Refused(f"The value is {error}") from None
    values = SentValues(log.reader)
    ours = SentValue(
        name=name, who=operator.who, why=storable(reason), at=datetime.now(UTC), value=data
    )
    if not (first := values.get(name)):
        _check_is_wanted(log, name)
    if not (dry_run or state.ending):
        with operator.waking(state.id):
            first = first or values.offer(ours)
    if first and first.timed_out:
        raise Refused(f'Job {state.id} has stopped waiting for "{name}": its time was up.')
    if first and _as_text(first.value) != _as_text(data):
        raise Refused(f'Job {state.id} has been sent another value for "{name}", by {first.who}.')


def _check_is_wanted(log: Log, name: str) -> None:
    state = log.state
    stage = state.stages.get(name)
    if state.review_of(name):
        raise Refused(f'"{name}" of job {state.id} is a review, so answer it as one.')
    if state.ending:
        raise Refused(f"Job {state.id} is {state.name}, and waits for nothing.")
    if stage and (stage.sealed or stage.kind != "wait"):
        raise Refused(f'Job {state.id} has a stage "{name}", and that does not wait for a value.')


def _as_text(data: Any) -> str:
    return json.dumps(untagged(data), sort_keys=True)
