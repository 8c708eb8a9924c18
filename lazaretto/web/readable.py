"""JSON data as HTML that reads as a document: text, labelled lists and tables."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from tornado.escape import xhtml_escape

from lazaretto.formatting.text import in_words, plain

T = TypeVar("T")

# What a value counts for beside its text, so that many small ones use up the room too.
_CHARACTERS_A_VALUE = 20
_MOST_COLUMNS = 12
# In a table, a longer text gets a wider column, and may be broken within a word.
_LONG_TEXT = 24


class Readable:
    """A value, as far as it fits into about `room` characters.

    Attributes:
        html: safe to put into a page.
        is_cut: whether anything is left out. Each such place says so.
    """

    def __init__(self, value: Any, room: int) -> None:
        self._room = room
        self.is_cut = False
        self.html = self._value(value)

    def _value(self, value: Any) -> str:
        self._room -= _CHARACTERS_A_VALUE
        if value and isinstance(value, dict):
            pairs = [
                f"<div><dt>{self._text(name)}</dt><dd>{self._value(each)}</dd></div>"
                for name, each in self._while_room(value.items())
            ]
            return f"<dl>{''.join(pairs)}</dl>{self._more(len(value) - len(pairs), 'fields')}"
        if value and isinstance(value, list):
            if columns := _columns(value):
                return self._table(value, columns)
            items = [f"<li>{self._value(each)}</li>" for each in self._while_room(value)]
            return f"<ul>{''.join(items)}</ul>{self._more(len(value) - len(items), 'items')}"
        return self._text(in_words(value))

    def _table(self, rows: list[dict[str, Any]], columns: list[str]) -> str:
        names = [self._text(name) for name in columns]
        labels = dict(zip(columns, (xhtml_escape(plain(n[:100])) for n in columns), strict=True))
        lines = [
            "".join(
                f'<td data-label="{label}">{self._value(row[name]) if name in row else ""}</td>'
                for name, label in labels.items()
            )
            for row in self._while_room(rows)
        ]
        head = "".join(f'<th scope="col">{name}</th>' for name in names)
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        return (
            '<div class="table-responsive"><table class="table table-sm lz-rows">'
            f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
            f"{self._more(len(rows) - len(lines), 'rows')}"
        )

    def _text(self, text: str) -> str:
        shown = text[: max(self._room, 200)]
        self._room -= len(shown)
        safe = "\t".join(
            plain(each, lines=True) for each in shown.replace("\r\n", "\n").split("\t")
        )
        rest = self._more(len(text) - len(shown), "characters")
        classes = "lz-text lz-long" if len(shown) > _LONG_TEXT else "lz-text"
        return f'<span class="{classes}">{xhtml_escape(safe)}</span>{rest}'

    def _while_room(self, items: Iterable[T]) -> Iterator[T]:
        for each in items:
            if self._room <= 0:
                return
            yield each

    def _more(self, count: int, things: str) -> str:
        if not count:
            return ""
        self.is_cut = True
        return f'<p class="lz-more">Not shown: {count:,} more of its {things}.</p>'


def _columns(rows: list[Any]) -> list[str]:
    """None, unless these are objects that are narrow enough for a table."""
    if not all(isinstance(row, dict) and row for row in rows):
        return []
    names = [*{name: None for row in rows for name in row}]
    return names if len(names) <= _MOST_COLUMNS else []
