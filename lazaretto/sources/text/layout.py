"""Finding a CSV file's delimiter and header, or saying which option would decide them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lazaretto.errors import UsageError
from lazaretto.sources.base import ERROR_COLUMN
from lazaretto.sources.text.cells import field_key
from lazaretto.sources.text.columns import Columns, is_like_its_rows
from lazaretto.sources.text.rows import (
    MOST_CELLS,
    TOO_WIDE,
    Cells,
    header_key,
    is_too_wide,
    looks_like_data,
    rows,
)
from lazaretto.sources.text.scanner import Line, Lines

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_SAMPLE_SIZE = 2**18
_LONGEST_SAMPLED = 2**22
# What shops, banks and Excel itself save under the name of a spreadsheet.
_NO_CSV = {
    r"(?!<\w+>[,;])<(?:!|(?:html|head|meta|link|body|table|div|style|script|center|h\d|tr|p|br?|span|font)\b)"
    r"|mime-version:": "an HTML page",
    r"!type:": "a QIF file",
    r"<\?xml|<workbook\b|ofxheader:": "an XML document",
    r"""\[$|\{$|\[?\s*\{\s*"[^"]*"\s*:""": "JSON",
}


class Layout(NamedTuple):
    """How a CSV file is cut into columns, and where its data begins."""

    delimiter: str
    spaced: bool
    # Rows that end at or before this line are not data.
    header_ends: int
    # An empty one is a column that has to stay empty.
    names: list[str]


class Wishes(NamedTuple):
    """The options that the user gave. `header` is a line number, or 0 for no header."""

    delimiter: str | None
    header: int | None
    names: Sequence[str] | None
    required: Collection[set[str]]
    # The headers that a model takes. With none of them, each row would be all defaults.
    known: Collection[str] = ()
    quoting: bool | None = None
    footer: int | None = None
    # The header's last line, if the user has said how many lines it has.
    header_ends: int | None = None


def find_layout(lines: Lines, wishes: Wishes, file: str, *, checks: bool) -> Layout:
    """Without `checks`, the header is taken as format 1 took it, whatever the rows show."""
    sample = _sample(lines, wishes.header or 0)
    start = next((line.text[:1000].strip() for line in sample if line.text.strip()), "")
    if found := re.search(
        rf'([^"])"?{ERROR_COLUMN}"?\W*$', sample[0].text[-100:] if sample else ""
    ):
        # It is a file of failed rows, whatever the job's own files look like.
        names = wishes.names and [*wishes.names, ERROR_COLUMN]
        wishes = Wishes(found[1], 1, names, (), quoting=True, header_ends=1)
    for pattern, what in (
        _NO_CSV.items() if checks and not (wishes.header == 0 and wishes.delimiter) else ()
    ):
        if re.match(pattern, start, re.IGNORECASE):
            way = (
                "Use sources.jsonl or json.load"
                if what == "JSON"
                else "Save it as CSV in a spreadsheet program"
            )
            raise UsageError(f"{file} is {what}, and not CSV. {way}.")
    delimiter = wishes.delimiter
    if sample and len(first := sample[0].text) > MOST_CELLS:
        likeliest = delimiter or max(_DELIMITERS, key=first.count)
        if is_too_wide(first, likeliest, wishes.quoting):
            raise UsageError(f"Line 1 of {file} {TOO_WIDE}")
    skipped = 0
    if sample and (hint := re.fullmatch(r'"?sep=(.)"?[,;\t]*[\r\n]*', sample[0].text, re.I)):
        delimiter = delimiter or hint[1]
        skipped = 1
        sample = sample[1:]
    sample = [line for line in sample if line.end.line >= (wishes.header or 0)]
    if wishes.footer and next(lines, None) is None:  # the sample reaches the end of the file
        filled = [at for at, line in enumerate(sample) if line.text.strip(" ,;|\t\r\n\x1a")]
        sample = sample[: filled[-wishes.footer]] if len(filled) > wishes.footer else sample
    delimiter = delimiter or _delimiter(sample, wishes, file)
    if wishes.header == 0:
        return Layout(delimiter, False, skipped, list(wishes.names or ()))
    if not (table := _table(sample, delimiter, wishes)):
        return Layout(delimiter, False, skipped, [])
    at = 0 if wishes.header else _header_row(table, wishes, file)
    header = table[at]
    if fault := header.fault or header.lines[0].fault:
        raise UsageError(f"The header of {file}, line {header.lines[0].end.line}, {fault}")
    spaced = bool(header.cells[1:]) and all(
        cell[:1] == " " and cell[-1:] != " " for cell in header.cells[1:]
    )
    if spaced:
        [header] = _table(header.lines, delimiter, wishes, spaced=True)
    ends = max(header.lines[-1].end.line, wishes.header_ends or 0)
    below = [row for row in table if row.lines[0].end.line > ends]
    is_named = wishes.header or any(field_key(cell) in wishes.known for cell in header.cells)
    if checks and not is_named and is_like_its_rows(header, below):
        line = header.lines[0].end.line
        raise UsageError(
            f"{file} seems to have no header: line {line} is like the rows below it. Give "
            f"header=False and names=[...], or header={line} if that line is the header."
        )
    # A failed row may have cells beyond its error, over which a spreadsheet saves empty names.
    names = [*wishes.names] if wishes.names else _names(header, [] if found else below, file)
    if checks and not wishes.header_ends:
        _check_header_ends(header, below, names, file)
    return Layout(delimiter, spaced, ends, names)


def _check_header_ends(header: Cells, below: list[Cells], names: list[str], file: str) -> None:
    columns = Columns(names, below[1:], is_whole=True)
    if below and columns.is_under_header(below[0]) and not columns.is_header(below[0]):
        first, last = header.lines[0].end.line, below[0].lines[-1].end.line
        raise UsageError(
            f"Line {last} of {file} looks like a part of the header, such as a row of units, and "
            f"not like data. Give header=({first}, {last}) to leave it out, or "
            f"header=({first}, {first}) if it is data."
        )


def study(lines: Lines, layout: Layout, wishes: Wishes) -> tuple[list[Cells], Columns]:
    """Return the rows up to the header's last, and what the first rows of data show."""
    sample = _sample(lines, layout.header_ends + 1)
    is_whole = next(lines, None) is None
    above, below = (
        _table(part, layout.delimiter, wishes, spaced=layout.spaced)
        for part in (sample[: layout.header_ends], sample[layout.header_ends :])
    )
    if is_whole and wishes.footer:
        below = below[: -wishes.footer]
    return above, Columns(layout.names, below, is_whole=is_whole)


def _sample(lines: Lines, first: int) -> list[Line]:
    sample = []
    size = 0
    counted = 0
    for line in lines:
        if counted and len(line.text) > _LONGEST_SAMPLED:
            break
        sample.append(line)
        if line.end.line >= first and line.text.strip():
            size += len(line.text)
            counted += 1
        if counted >= _SAMPLE_LINES or (size > _SAMPLE_SIZE and counted > 5):
            break
    return sample


def _table(
    sample: list[Line], delimiter: str, wishes: Wishes, *, spaced: bool = False
) -> list[Cells]:
    found = rows(iter(sample), delimiter, spaced=spaced, quoting=wishes.quoting is not False)
    return [row for row in found if row.filled]


def _usual_width(table: list[Cells]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(row.cells) for row in table if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _delimiter(sample: list[Line], wishes: Wishes, file: str) -> str:
    def score(delimiter: str) -> tuple[int, int]:
        """How many rows it splits, and how many of them alike."""
        table = _table(sample, delimiter, wishes)
        split = sum(len(row.cells) > 1 for row in table)
        # In most rows or in the first, or else it only happens to be in some cells.
        counts = split and (len(table[0].cells) > 1 or 2 * split >= len(table))
        return (split, _usual_width(table)[1]) if counts else (0, 0)

    scores = {delimiter: score(delimiter) for delimiter in _DELIMITERS}
    best = [each for each in _DELIMITERS if scores[each] == max(scores.values()) > (0, 0)]
    for other in _DELIMITERS if len(best) == 1 else ():
        # Titles and decimal commas can outnumber the true delimiter, but its header has no comma.
        split = [row for row in _table(sample, other, wishes) if len(row.cells) > 1]
        alike = len(split) > 2 and len({len(row.cells) for row in split}) == 1
        if alike and best[0] not in split[0].lines[0].text and other != best[0]:
            best.append(other)
    if len(best) > 1:
        raise UsageError(
            f"The columns of {file} could be separated by {best[0]!r} or by {best[1]!r}. Say which "
            f"with delimiter={best[0]!r}."
        )
    return best[0] if best else ","


def _header_row(table: list[Cells], wishes: Wishes, file: str) -> int:
    if wishes.required and not wishes.names:
        headers = ({*map(field_key, row.cells)} for row in table)
        missing = [{min(any_of) for any_of in wishes.required if not any_of & h} for h in headers]
        if fewest := min(missing, key=len):
            raise UsageError(
                f"{file} has no column {', '.join(sorted(fewest))}, which its model needs. Name "
                "the file's columns with names=[...], or give the field an alias."
            )
        return missing.index(set())
    takes_any = not wishes.known or wishes.names
    if not (takes_any or any(field_key(c) in wishes.known for row in table for c in row.cells)):
        raise UsageError(
            f"{file} has no column that its model knows. Name the file's columns with "
            "names=[...], and give header=False if it has no header."
        )
    width, agreeing = _usual_width(table)
    # A title has one cell, the first. In a file of one column so has every row.
    first = next((at for at, row in enumerate(table) if "".join(row.cells[1:]).strip()), 0)
    if first and 2 * agreeing < len(table) - first:
        first = 0
        width = 1
    wide = next((at for at, row in enumerate(table) if len(row.cells) >= width), first)
    spills = any("".join(row.cells[len(table[first].cells) :]).strip() for row in table[wide:])
    # After a title with a delimiter in it, or else after a header that lacks a name.
    at = wide if wide > first and spills and _looks_like_names(table[wide]) else first
    if at:
        plain_title = at == first and width > 2 and all(len(r.cells) == width for r in table[at:])
        clear = plain_title or _after_gap(table, at) or _heads_data(table, at)
        if not (clear and _looks_like_names(table[at])):
            raise _unclear(table[at - 1], table[at], file)
    if _after_gap(table, at + 1) and not _after_gap(table, at + 2) and _heads_data(table, at + 1):
        raise _unclear(table[at], table[at + 1], file)
    return at


def _after_gap(table: list[Cells], at: int) -> bool:
    return at < len(table) and table[at].lines[0].end.line > table[at - 1].lines[-1].end.line + 1


def _heads_data(table: list[Cells], at: int) -> bool:
    """Whether this row has words where rows below it have numbers, dates or addresses."""
    below = table[at + 1 :]
    return _looks_like_names(table[at]) and 2 * sum(map(_looks_like_names, below)) < len(below)


def _looks_like_names(row: Cells) -> bool:
    return not any(looks_like_data(cell) for cell in row.cells)


def _unclear(one: Cells, other: Cells, file: str) -> UsageError:
    first, second = (row.lines[0].end.line for row in (one, other))
    return UsageError(
        f"The header of {file} could be line {first} or line {second}. Say which with "
        f"header={first}, and the columns with names=[...] if it lacks some."
    )


def _names(header: Cells, below: list[Cells], file: str) -> list[str]:
    names = [header_key(cell) for cell in header.cells]
    line = header.lines[0].end.line
    advice = "Name every column with names=[...]"
    for name, times in Counter(names).items():
        if name and times > 1:
            repeated = f"the header {name!r} {times} times"
            raise UsageError(f"Line {line} of {file} has {repeated}. {advice}.")
    for column, name in enumerate(names):
        aligned = (row for row in below if len(row.cells) == len(names))
        if not name and any(row.cells[column].strip() for row in aligned):
            raise UsageError(
                f"Line {line} of {file} has an empty header over column {column + 1}, which has "
                f"values. {advice}, or the header's line with header=."
            )
    return names
