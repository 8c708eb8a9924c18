"""The page of reviews."""

from lazaretto.web.pages.base import PAGE, Page


class ReviewList(Page):
    """The open reviews."""

    async def get(self) -> None:
        offset = self.number("offset") or 0
        found = await self.call_reviews(lambda r: r.list())
        shown = found[offset:][:PAGE]
        self.render(
            "lazaretto_reviews.html", reviews=shown, total=len(found), offset=offset, where={}
        )
