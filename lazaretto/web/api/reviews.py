"""The JSON routes of reviews."""

from lazaretto.web.api.base import Api
from lazaretto.web.base import Problem


class ReviewList(Api):
    """GET the open reviews."""

    async def get(self) -> None:
        job_id = self.text("job")
        self.send_json(await self.call_reviews(lambda reviews: reviews.list(job_id=job_id)))


class Answer(Api):
    """POST the answer to a review."""

    async def post(self, job_id: str) -> None:
        change = self.change()
        if "value" not in change.model_fields_set:
            raise Problem(400, "answer needs value in the request's body.")
        given = change.model_dump(include={"reason", "dry_run", "stage", "token"})
        self.send_json(await self.call_reviews(lambda r: r.answer(job_id, change.value, **given)))
