"""The page of reviews."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from lazaretto.formatting.text import as_json, in_words
from lazaretto.operations.client import Client
from lazaretto.operations.reviews.form import Entered, Form, send_draft
from lazaretto.operations.reviews.questions import Question
from lazaretto.web.base import Problem
from lazaretto.web.pages.base import PAGE, Page
from lazaretto.web.readable import Readable

# The characters of a payload that are shown: among others, and on a page that has no other.
_ROOM_IN_LIST = 10_000
_ROOM_ALONE = 1_000_000


@dataclass(frozen=True)
class _Card:
    """A question, with all that has to be read from the store to show it."""

    question: Question
    payload: Readable
    default: Readable
    style: str
    form: str


class _Draft(BaseModel):
    """What the page's script posts. Programs use the JSON route, which takes the value itself."""

    job_id: str
    stage: str
    token: str
    entered: Entered
    draft: Any
    reason: str = ""
    dry_run: bool = False


class ReviewList(Page):
    """The open reviews. With `job`, that job's; with `asked` too, how that question ended."""

    async def get(self) -> None:
        offset = self.number("offset") or 0
        job_id = self.text("job")
        asked = self.number("asked")

        def read(client: Client) -> dict[str, Any]:
            reviews = client.reviews
            # First, so that a question which is asked again meanwhile is among the cards.
            closing = reviews._closing(job_id, asked) if job_id and asked else None
            questions, total = reviews._questions(job_id, slice(offset, offset + PAGE))
            is_alone = job_id and (total == 1 or any(q.job_id == job_id for q in questions))
            cards = [_card(q, _ROOM_ALONE if is_alone else _ROOM_IN_LIST) for q in questions]
            return {"cards": cards, "total": total, "closing": closing, "is_alone": is_alone}

        self.render(
            "lazaretto_reviews.html",
            **await self.with_client(read),
            job_id=job_id,
            offset=offset,
            where={"job": job_id},
            in_words=in_words,
        )

    async def post(self) -> None:
        try:
            given = _Draft.model_validate_json(self.request.body)
        except ValidationError:
            raise Problem(400, "That is not a review's form. Load the page again.") from None
        sent = await self.with_client(lambda client: send_draft(client.reviews, **dict(given)))
        self.send_json(vars(sent))

    def show_problem(self, text: str) -> None:
        if self.request.method == "POST":
            self.send_json({"error": text})
        else:
            super().show_problem(text)


def _card(question: Question, room: int) -> _Card:
    form = Form(question)
    return _Card(
        question=question,
        payload=Readable(question.payload, room),
        default=Readable(question.notes.default, room),
        style=form.style,
        form=as_json(form.as_data()),
    )
