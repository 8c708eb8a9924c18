"""Writing to a terminal or a pipe. Whatever came from a job stays text.

Rich is imported only where it is used, since that would slow down every command.
"""

import io
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from lazaretto.formatting.text import as_json, plain

_COLOURS = {
    "running": "cyan",
    "succeeded": "green",
    "quarantined": "yellow",
    "failed": "red",
    "failure": "red",
    "action": "magenta",
}
_SHORT_ID = 8


def say(text: str = "", **style: Any) -> None:
    click.secho(plain(text), **style)


def tell(text: str) -> None:
    """Write to standard error, which is for the person and not for the pipe."""
    click.echo(plain(text), err=True)


def block(text: str, indent: str = "    ") -> None:
    for line in plain(text, lines=True).splitlines():
        click.echo(indent + line)


def print_json(value: Any) -> None:
    click.echo(as_json(value))


def print_file(lines: Iterable[str]) -> None:
    """Print a file's lines. In a pipe they are UTF-8 whatever the locale, as a download is."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.stdout.writelines(lines)
    sys.stdout.flush()


def short_ids(ids: Iterable[str]) -> dict[str, str]:
    """Return the ids to show. At a terminal, a UUID is cut to a prefix that no other has."""
    ordered = sorted(set(ids))
    short = {}
    for before, job_id, after in zip(["", *ordered], ordered, [*ordered[1:], ""], strict=False):
        prefix = job_id[:_SHORT_ID]
        unique = not before.startswith(prefix) and not after.startswith(prefix)
        is_uuid = len(job_id) == 36 and not job_id.strip("0123456789abcdef-")
        short[job_id] = prefix if unique and is_uuid and sys.stdout.isatty() else job_id
    return short


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. It wraps at a terminal, and in a pipe each row is one line with tabs."""
    cells = ([plain("" if cell is None else str(cell)) for cell in row] for row in rows)
    if not sys.stdout.isatty():
        click.echo("\t".join(headings))
        for row in cells:
            click.echo("\t".join(row))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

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
