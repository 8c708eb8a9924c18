"""What the pages share."""

import shlex
from typing import Any
from urllib.parse import quote, urlencode

from lazaretto.evidence.masking import Masker
from lazaretto.formatting import progress, text
from lazaretto.model import summary
from lazaretto.model.search import arguments_text
from lazaretto.operations.reports import request_line
from lazaretto.quarantine import advice
from lazaretto.storage.naming import short_hash
from lazaretto.web.base import Handler
from lazaretto.web.command import command_for

PAGE = 50
LINES_SHOWN = 300
_BADGES = {
    "running": "task-state-started",
    "succeeded": "text-bg-success",
    "failed": "text-bg-danger",
    "quarantined": "text-bg-warning",
}


class Page(Handler):
    """The base of every page."""

    def get_template_namespace(self) -> dict[str, Any]:
        namespace: dict[str, Any] = super().get_template_namespace()
        return namespace | {
            "link": self.link,
            "entry_link": self.entry_link,
            "plain": lambda value: text.plain(str(value), lines=True),
            "masked": Masker().text,
            "as_text": text.as_text,
            "when": text.when,
            "duration": text.duration,
            "words": progress,
            "arguments_text": arguments_text,
            "short_hash": short_hash,
            "shell_quote": shlex.quote,
            "advice": advice,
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

    def show_problem(self, text: str) -> None:
        self.render("lazaretto_problem.html", problem=text)
