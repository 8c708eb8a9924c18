"""Writing to a terminal or a pipe. Whatever came from a job stays text."""

import json
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import click
from pydantic import BaseModel
from rich.console import Console
from rich.table import Table
from rich.text import Text

_COLOURS = {
    "running": "cyan",
    "succeeded": "green",
    "quarantined": "yellow",
    "failed": "red",
    "failure": "red",
    "action": "magenta",
}
_SHORT_ID = 8


def plain(text: str, *, lines: bool = False) -> str:
    """`text` with every character that a terminal would obey written out."""
    if text.isprintable():
        return text
    return "".join(
        c.encode("unicode_escape").decode()
        if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") and not (lines and c == "\n")
        else c
        for c in text
    )


def say(text: str = "", **style: Any) -> None:
    click.secho(plain(text), **style)


def note(text: str) -> None:
    """For the person, and not for the pipe."""
    click.echo(plain(text), err=True)


def block(text: str, indent: str = "    ") -> None:
    for line in plain(text, lines=True).splitlines():
        click.echo(indent + line)


def as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_jsonable)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, default=_jsonable))


def _jsonable(value: Any) -> Any:
    return dict(value) if isinstance(value, BaseModel) else value.isoformat()


def when(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else ""


def short_ids(ids: Iterable[str]) -> dict[str, str]:
    """At a terminal, each UUID cut to a prefix that no other of these has."""
    ordered, short = sorted(set(ids)), {}
    for before, job_id, after in zip(["", *ordered], ordered, [*ordered[1:], ""], strict=False):
        prefix = job_id[:_SHORT_ID]
        unique = not before.startswith(prefix) and not after.startswith(prefix)
        is_uuid = len(job_id) == 36 and not job_id.strip("0123456789abcdef-")
        short[job_id] = prefix if unique and is_uuid and sys.stdout.isatty() else job_id
    return short


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The last column wraps at a terminal. In a pipe every row is one line, cut by tabs."""
    cells = ([plain("" if cell is None else str(cell)) for cell in row] for row in rows)
    if not sys.stdout.isatty():
        click.echo("\t".join(headings))
        for row in cells:
            click.echo("\t".join(row))
        return
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in cells:
        grid.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in row))
    Console(emoji=False, highlight=False).print(grid)


def facts(pairs: dict[str, object]) -> None:
    width = max(map(len, pairs))
    for name, value in pairs.items():
        if value not in (None, ""):
            shown = click.style(plain(str(value)), fg=_COLOURS.get(str(value)))
            click.echo(f"{click.style(name.ljust(width), bold=True)}  {shown}")
