"""Going through a table's rows with an eye on those that follow, to find where its data ends."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from lazaretto.errors import UsageError
from lazaretto.sources.text.columns import Columns
from lazaretto.sources.text.rows import Cells

# The most rows of totals and notes that are looked for at the end.
_AHEAD = 8
NOT_DATA = "not like data"
_IF_DATA = "If every row is data, give footer=0."


def without_footer(rows: Iterator[Cells], footer: int) -> Iterator[Cells]:
    held = deque(islice(rows, footer))
    for row in rows:
        held.append(row)
        yield held.popleft()


def judged(
    rows: Iterator[Cells],
    every_row: Callable[[], Iterator[Cells]],
    columns: Columns,
    line_before: int,
    footer: int,
    file: str,
) -> Iterator[tuple[Cells, str | None]]:
    """Yield each row with the reason why it is not data, if it is not.

    `every_row` reads the table again, which is done only to check a sum at the end of a long one.
    `footer` rows have been left out already. A second table raises `UsageError`, since none of its
    rows may run, whatever becomes of poison units.
    """
    ahead = deque(islice(rows, _AHEAD + 1))
    while ahead:
        row = ahead.popleft()
        why = None
        follows_gap = columns.follows_gap(row, line_before)
        is_odd = follows_gap or columns.may_differ(row)
        if is_odd and (heading := _next_header(columns, row, ahead, follows_gap)):
            rest = footer + 1 + len(ahead) + sum(1 for _ in rows)
            raise UsageError(
                f"A second table seems to begin at line {row.lines[0].end.line} of {file}. Give "
                f"footer={rest} to leave it out, or header={heading.lines[0].end.line} to read "
                f"only that one. {_IF_DATA}"
            )
        if len(ahead) < _AHEAD and columns.needs_all_sums(row):
            columns.add_up(every_row())
        if len(ahead) < _AHEAD and _is_footer(columns, [row, *ahead], line_before):
            why = (
                f"looks like a total or a note, and {NOT_DATA}. Give "
                f"footer={footer + 1 + len(ahead)} to leave out the rows from there on. {_IF_DATA}"
            )
        elif is_odd and (columns.is_total(row) or columns.is_aside(row, follows_gap=follows_gap)):
            why = (
                f"looks like a subtotal or a title, and {NOT_DATA}. Delete it, or leave it out "
                f'with on_poison="skip". {_IF_DATA}'
            )
        yield row, why
        line_before = row.lines[-1].end.line
        ahead.extend(islice(rows, 1))


def _next_header(
    columns: Columns, row: Cells, ahead: deque[Cells], follows_gap: bool
) -> Cells | None:
    """Return that of a table that begins at `row`. It has a title or blank rows above it."""
    following = [row, *islice(ahead, 4)]
    titles = 0
    while titles < len(following) - 2 and columns.is_title(following[titles]):
        titles += 1
    heading = following[titles]
    if not (ahead and (titles or follows_gap)) or heading.fault or len(heading.filled) < 2:
        return None
    if columns.has_only_text:
        return heading if titles and follows_gap else None
    is_new = columns.is_heading(heading) and (titles or not columns.is_header(heading))
    return heading if is_new else None


def _is_footer(columns: Columns, rest: list[Cells], line_before: int) -> bool:
    """The first must be no data, and what follows it at least no whole rows."""
    for place, row in enumerate(rest):
        follows_gap = columns.follows_gap(row, line_before)
        is_scrap = place and (len(row.filled) == 1 and columns.may_differ(row))
        if not (is_scrap or columns.is_footer(row, follows_gap=follows_gap)):
            return False
        line_before = row.lines[-1].end.line
    return True
