"""The reviews that jobs are waiting for."""

import builtins
from datetime import datetime
from typing import Any

from lazaretto.errors import Refused
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.summary import Derived
from lazaretto.operations.questions import Closing, OpenQuestion, closing_of, open_questions
from lazaretto.quarantine.actions import OperatorCalls
from lazaretto.quarantine.checking import with_value
from lazaretto.quarantine.reports import Released
from lazaretto.storage.log.writer import Log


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
            Refused: the job waits for no such review, or the answer does not fit.
        """
        log, question = self._asking(job_id, stage, token)
        return self._answer(log, question, value, reason=reason, dry_run=dry_run)

    def _questions(
        self, job_id: str | None, part: slice = slice(None)
    ) -> tuple[builtins.list[OpenQuestion], int]:
        return open_questions(self._catalog, self._channel, job_id, part)

    def _closing(self, job_id: str, asked: int) -> Closing | None:
        return closing_of(self._catalog.view(job_id), asked)

    def _asking(
        self, job_id: str, stage: str | None, token: str | None
    ) -> tuple[Log, OpenQuestion]:
        """Raises `Refused` unless the job waits for the review that is meant."""
        log = self._catalog.view(job_id)
        question = OpenQuestion.of(log)
        stage = stage or (question.stage if question else None)
        if why_not := rules.objection(log.state, self._action(stage)):
            raise Refused(why_not)
        assert question
        if token is not None and token != question.token:
            raise Refused(f"Job {log.state.id} now asks another question. Read that one first.")
        return log, question

    def _answer(
        self, log: Log, question: OpenQuestion, value: Any, *, reason: str = "", dry_run: bool
    ) -> Released:
        action = self._action(question.stage, reason)
        action, checked = with_value(self._definitions, log, action, value, dry_run)
        state = self._actions.take(log.state, action, dry_run=dry_run)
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
        return ev.Action(action="answer", who=self._who, why=storable(reason), place=place)


def _as_review(question: OpenQuestion) -> Review:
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
