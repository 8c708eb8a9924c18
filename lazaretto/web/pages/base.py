"""What the pages share."""

import shlex
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, Literal
from urllib.parse import quote, urlencode

import click
from celery import Celery

from lazaretto.evidence.masking import Masker
from lazaretto.formatting import progress, text
from lazaretto.model import summary
from lazaretto.model.search import arguments_text
from lazaretto.operations.client import Client
from lazaretto.operations.reports.models import JobReport, request_line
from lazaretto.quarantine import reports
from lazaretto.storage.naming import short_hash
from lazaretto.web.base import Handler

PAGE = 50
LINES_SHOWN = 300
_BADGES = {
    "running": "task-state-started",
    "succeeded": "text-bg-success",
    "failed": "text-bg-danger",
    "quarantined": "text-bg-warning",
}


class Page(Handler):
    """The base of every page.

    Attributes:
        has_actions: whether the page has the bar with the reason and "Dry run" for its buttons.
        selects: what the page's rows are, if they can be ticked for an action.
    """

    has_actions = False
    selects: Literal["jobs", "entries"] | None = None

    def get_template_namespace(self) -> dict[str, Any]:
        namespace: dict[str, Any] = super().get_template_namespace()
        return namespace | {
            "link": self.link,
            "api": partial(self.link, "api", "lazaretto"),
            "pager": self.pager,
            "page_links": self.page_links,
            "time": time_html,
            "entry_link": self.entry_link,
            "standing": reports.standing,
            "plain": lambda value: text.plain(str(value), lines=True),
            "masked": Masker().text,
            "as_text": text.as_text,
            "duration": text.duration,
            "words": progress,
            "arguments_text": arguments_text,
            "short_hash": short_hash,
            "shell_quote": shlex.quote,
            "entry_verbs": reports.verbs,
            "circumstances": reports.circumstances,
            "request_line": request_line,
            "badge": lambda state: _BADGES.get(state, "text-bg-secondary"),
            "refused": self.changes_refused(),
            "page_size": PAGE,
            "command": command_for(self.capp),
        }

    def link(self, *parts: str, **query: Any) -> str:
        prefix = (self.application.options.url_prefix or "").strip("/")
        path = "/".join(["", *filter(None, [prefix]), *(quote(part, safe="") for part in parts)])
        given = {name: value for name, value in query.items() if value}
        return f"{path}?{urlencode(given)}" if given else path

    def entry_link(self, entry: summary.QuarantineEntry, **query: Any) -> str:
        picking = {"stage": entry.stage, "unit": entry.unit, "token": entry.token}
        return self.link("quarantine", entry.job_id, **picking, **query)

    def pager(
        self, offset: int, total: int, address: Callable[[int], str], label: str = "Pages"
    ) -> bytes:
        """Return the links between the pages of a list, or nothing if it has only one.

        `address` gives the address of the page that begins at an offset.
        """
        if total <= PAGE:
            return b""
        position = f"{min(offset + 1, total)} to {min(offset + PAGE, total)} of {total}"
        steps = {
            "Previous": address(max(0, offset - PAGE)) if offset else None,
            "Next": address(offset + PAGE) if offset + PAGE < total else None,
        }
        return self.page_links(label, position, steps)

    def page_links(self, label: str, position: str, steps: dict[str, str | None]) -> bytes:
        """Return a row of links to other pages. A step that has no address is greyed out."""
        html: bytes = self.render_string(
            "lazaretto_page_links.html", label=label, position=position, steps=steps
        )
        return html

    def show_problem(self, text: str) -> None:
        self.render("lazaretto_problem.html", problem=text, is_download=False)


def time_html(moment: datetime | None) -> str:
    """Return a moment as an element, whose text the page's script puts in the browser's zone."""
    if not moment:
        return ""
    return f'<time datetime="{moment.isoformat(timespec="seconds")}">{text.when(moment)}</time>'


def is_redone(client: Client, job: JobReport) -> bool:
    """Return whether the job has a redo that has succeeded or may yet, so that it needs no other.

    If that redo leaves units skipped, it is its own page that offers to redo them.
    """
    redos = client.catalog.views(job.redone_by)
    return any(redo.state.name not in ("failed", "cancelled") for redo in redos)


# In the `meta` of click's context: those words, if it is `lazaretto` that has started Flower.
COMMAND = "lazaretto.command"


def command_for(app: Celery) -> str:
    """Return how commands on a page begin. Call it on the thread that started Flower."""
    if not (context := click.get_current_context(silent=True)):
        return "lazaretto"
    if COMMAND in context.meta:
        return str(context.meta[COMMAND])
    target = context.find_root().params.get("app")
    # With the plugin, an app that has no `Lazaretto` will do for Flower, but not for our `-A`.
    if isinstance(target, str) and hasattr(app, "lazaretto"):
        return f"lazaretto -A {shlex.quote(target)}"
    return "lazaretto"
