"""Reads the items of a paginated API."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.sources.base import Entry, SeenKeys, Source, read_from
from lazaretto.sources.iterable import Positional

T = TypeVar("T")

Fetch = Callable[[Any], tuple[Iterable[T], Any]]


def pages(fetch: Fetch[T]) -> Source[T]:
    """Read the items of a paginated API.

    A unit's key is its position among all items. A checkpoint stores the page's token, so tokens
    must still be valid at a resume.

    A resume in the middle of a page fetches that page again, and parks the job as `source_changed`
    if its finished items differ. If items hold something that changes on every fetch, such as a
    signed URL, give the stage `key=`. Then only keys are compared.

    Args:
        fetch: `fetch(token)` returns a tuple of the page's items and the next page's token, which
            must be JSON data. The first call gets `None`. A next token of `None` or `""` ends the
            source, and an empty page does not.

    Example:
        ```python
        def fetch(token):
            page = client.list_orders(after=token)
            return page.items, page.next_token

        job.map("sync", sync_order, sources.pages(fetch))
        ```
    """
    return Pages(fetch)


class Pages(Source[T]):
    """Reads each page that `fetch` gives as an iterable of its own, for `pages`."""

    _is_by_position = True
    _checks_all_before = False

    def __init__(self, fetch: Fetch[T], key: Callable[[Any], object] | None = None) -> None:
        self._fetch = fetch
        self._key = key

    @property
    def reference(self) -> str:
        return "pages"

    def keyed_by(self, key: Callable[[Any], object]) -> "Pages[T]":
        return Pages(self._fetch, key)

    def read_changed(self, cursor: Any) -> Iterator[Entry[T]]:
        return self.read(cursor, changed=True)

    def read(self, cursor: Any, *, changed: bool = False) -> Iterator[Entry[T]]:
        cursor = cursor or {}
        token = cursor.get("token")
        within = cursor.get("within")
        number = cursor.get("number", 0)
        ended = cursor.get("ended", False)
        asked = SeenKeys()
        while not ended:
            if asked.count(repr(token)) > 1:
                raise UsageError(f"fetch gave the token {token!r} again, so the pages never end.")
            items, following = self._page(token)
            ended = following in (None, "")
            page = Positional(items).keyed_by(self._key) if self._key else Positional(items)
            try:
                entries = read_from(page, within, changed=changed)
            except SourceChanged as error:
                raise SourceChanged(f"On the page with the token {token!r}, {error}") from None
            for entry in entries:
                number += 1
                after = {"token": token, "within": entry.cursor}
                if entry.cursor[0] == len(items):  # so that a finished page is not fetched again
                    after = {"token": following, "ended": ended}
                key = entry.key if self._key else str(number)
                key = f"#{number}" if self._key and entry.fault else key
                yield replace(entry, key=key, cursor=after | {"number": number})
            token = following
            within = None

    def _page(self, token: Any) -> tuple[list[T], Any]:
        page = self._fetch(token)
        if not isinstance(page, tuple) or len(page) != 2 or isinstance(page[0], str | dict | set):
            raise UsageError(
                "fetch(token) must return a pair: a list of items, and the next token."
            )
        return list(page[0] or ()), page[1]
