"""The reviews that jobs are waiting for."""

import builtins
from datetime import datetime, timedelta
from typing import Any

from lazaretto.errors import CorruptLog, Refused
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.summary import Derived
from lazaretto.model.tagged import untagged
from lazaretto.quarantine.actions import OperatorCalls
from lazaretto.quarantine.checking import with_value
from lazaretto.quarantine.reports import Released
from lazaretto.storage.log.writer import Log


class Review(Derived):
    """A question that a job is waiting to have answered."""

    job_id: str
    task: str
    stage: str
    payload: Any
    # The JSON Schema of the answer, if it has a type.
    answer_schema: Any
    asked_at: datetime
    # When its default will be taken.
    due_at: datetime | None
    # Why the last answer was not taken.
    refused: str


class Reviews(OperatorCalls):
    """`lz.reviews`. The CLI and Flower call this class too."""

    def list(self) -> builtins.list[Review]:
        """Oldest first."""
        catalog = self._catalog
        index = self._channel.whole_index()
        ids = (job.id for job in index.live() if job.in_review) if index else catalog.ids("live")
        found = filter(None, map(_open_review, catalog.views(ids)))
        return sorted(found, key=lambda review: review.asked_at)

    def answer(
        self,
        job_id: str,
        value: Any,
        *,
        stage: str | None = None,
        reason: str = "",
        dry_run: bool = False,
    ) -> Released:
        """Answer a job's review. The answer is durable once this returns.

        Args:
            job_id: the job's id, or a prefix that only it has.
            value: JSON data that fits the review's `returns` and `verify`.
            stage: with it, the call is refused if the job is at another review.
            reason: is kept in the job's log.
            dry_run: only check the answer.
        """
        log = self._catalog.view(job_id)
        review = log.state.open_review
        place = ev.Place(
            part="unit", stage=stage or (review.stage if review else None), unit=1, key="1"
        )
        action = ev.Action(action="answer", who=self._who, why=storable(reason), place=place)
        if why_not := rules.objection(log.state, action):
            raise Refused(why_not)
        action, checked = with_value(self._definitions, log, action, value, dry_run)
        state = self._actions.take(log.state, action, dry_run=dry_run)
        return Released(
            job_id=state.id,
            stage=place.stage,
            action="answer",
            dry_run=dry_run,
            state=state.name,
            checked=checked,
        )


def _open_review(log: Log) -> Review | None:
    if not (review := log.state.open_review):
        return None
    record = log.reader.read(review.asked)
    waiting = record.event
    assert isinstance(waiting, ev.Waiting) and waiting.question
    try:
        payload = untagged(log.reader.values.read(waiting.question.payload, record.seq))
    except CorruptLog as damage:
        payload = f"({damage})"
    seconds = waiting.wait.seconds
    return Review(
        job_id=log.state.id,
        task=log.state.task,
        stage=review.stage,
        payload=payload,
        answer_schema=waiting.question.shape,
        asked_at=record.at,
        due_at=record.at + timedelta(seconds=min(seconds, 10**10)) if seconds else None,
        refused=waiting.question.refused,
    )
