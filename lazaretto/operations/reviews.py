"""The reviews that jobs are waiting for."""

import builtins
from datetime import datetime, timedelta
from typing import Any

from lazaretto.errors import CorruptLog, Refused
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model.summary import Derived
from lazaretto.model.tagged import untagged
from lazaretto.model.triage import objection
from lazaretto.quarantine.actions import act, whoever_runs_this
from lazaretto.quarantine.checking import with_value
from lazaretto.quarantine.listing import whole_index
from lazaretto.quarantine.reports import Released
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.services import Services


class Review(Derived):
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


class Reviews:
    def __init__(self, services: Services, who: str | None = None) -> None:
        self._services, self._who = services, who or whoever_runs_this()

    def list(self) -> builtins.list[Review]:
        """Oldest first."""
        catalog, index = self._services.catalog, whole_index(self._services)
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
        """Durable once this returns. With `stage`, refused if the job is at another review."""
        log = self._services.catalog.view(job_id)
        review = log.state.open_review
        place = ev.Place(
            part="unit", stage=stage or (review.stage if review else None), unit=1, key="1"
        )
        action = ev.Action(action="answer", who=self._who, why=storable(reason), place=place)
        if why_not := objection(log.state, action):
            raise Refused(why_not)
        action, checked = with_value(self._services, log, action, value, dry_run)
        state = act(self._services, log.state, action, dry_run=dry_run)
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
