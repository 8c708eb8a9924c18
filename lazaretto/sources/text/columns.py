"""Tells a table's rows from what is saved with them: headings, totals, notes and other tables.

There is one rule. The first rows show what each column holds, and whether it is always filled. A
row is not data if it departs from that and also has the looks or the place of something else. One
sign alone is never enough: a row with one bad cell is data, and so is a shop that is named Total.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import islice, pairwise, zip_longest

from lazaretto.errors import UsageError
from lazaretto.sources.text.rows import Cells, header_key

_LONGEST_TYPED = 300
_KINDS = re.compile(
    r"(?P<blank>|-|n/?a|#n/a|null|none|nan|\\n|\?)"
    r"|(?P<date>(?:\d{1,4}([./-])\d\d?\3\d{1,4}|\d{4}-\d\d|\d\d?:\d\d|\d\d?[ -][a-z]{3,9}[ -]\d+"
    r"|[a-z]{3,9}\.? \d\d?,? \d{4})(?:[ t:].*)?)"
    r"|(?P<number>[-+\u2212(]?[$€£¥]? ?-?\.?\d[\d\s.,']*(?:e[-+]?\d+)?"
    r"[-%)]? ?(?:[$€£¥]|(?-i:[A-Z]{3}))?)"
    r"|(?P<address>\S+@\S+\.\w+|\w+://\S+|[0-9a-f]{8}-[0-9a-f-]{27})",
    re.IGNORECASE,
)
_TYPED = ("date", "number", "address")
_TOTAL = (
    r"(?:sub-?)?tota(?:l[se]?|al|ux)|sum|somme|summa|suma|(?:zwischen|gesamt)?summe|gesamt|razem"
    r"|celkem|toplam|итого|всего|[合总總小][计計]|average"
)
_LABEL = re.compile(
    rf"\W*(?:(?:grand|sub|net|page|report) )?(?:{_TOTAL})"
    r"(?:\W*|:.*| \(.*| (?:for|of|due|amount)\b.*)"
    r"|.{1,40} total|(?:opening|closing|ending|beginning|final) balance.*|balance (?:\w+ )?forward"
    r"|(?:end|anfangs)?saldo|solde",
    re.IGNORECASE,
)
_NOTE = re.compile(
    r"\W*(?:generated|printed|exported|end of|source:|notes?:|\d+ (?:rows?|records))",
    re.IGNORECASE,
)
_PAGE = re.compile(r"\W*page \d+(?: of \d+)?\W*", re.IGNORECASE)
_UNIT = re.compile(r"[(\[].*[)\]]|[$€£¥%]|°[CF]|EUR|USD|GBP|CHF|[kmc]?[gml]|m?s|pcs|-")
_RULE = re.compile(r"[-=_:+ ]{2,}")
_PLAIN_AMOUNT = re.compile(r"-?\d+(?:\.\d\d?)?")
_YEAR = re.compile(r"(?:19|20)\d\d")


def kind_of(cell: str) -> str:
    """Return "blank", "text", or one of `_TYPED`."""
    return _kind_of_short(cell) if len(cell) <= _LONGEST_TYPED else "text"


@lru_cache(4096)
def _kind_of_short(cell: str) -> str:
    found = _KINDS.fullmatch(cell.strip())
    return found.lastgroup or "text" if found else "text"


def _amount(cell: str) -> Decimal:
    """Read a number well enough to add it up. A last mark before three digits parts thousands."""
    if kind_of(cell) != "number":
        return Decimal()
    if _PLAIN_AMOUNT.fullmatch(cell):
        return Decimal(cell)
    digits = re.sub(r"[^\d.,]", "", cell)
    whole, fraction = re.split(r"[.,](?=\d{1,2}$|\d{4,}$)|$", digits, maxsplit=1)
    if digits.startswith(("0.", "0,")):
        whole, fraction = "0", digits[2:]
    with suppress(ArithmeticError):
        amount = Decimal(f"0{re.sub('[.,]', '', whole)}.{fraction}")
        return -amount if re.search(r"[-\u2212(]", cell) else amount
    return Decimal()


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "9", cell.strip()[:_LONGEST_TYPED])


def _has_label(cells: Sequence[str]) -> bool:
    first = next((cell for cell in cells if kind_of(cell) == "text"), "")
    return len(first) < 80 and _LABEL.fullmatch(first.strip()) is not None


def _columns_of(rows: Sequence[Cells]) -> Iterator[tuple[str, ...]]:
    return zip_longest(*(row.cells for row in rows), fillvalue="")


def _usual_kind(cells: Sequence[str], share: float = 0.8) -> str:
    kinds = Counter(kind for kind in map(kind_of, cells) if kind != "blank")
    [(kind, count)] = kinds.most_common(1) or [("blank", 0)]
    return kind if count >= share * kinds.total() else "text"


def is_like_its_rows(header: Cells, below: Sequence[Cells]) -> bool:
    """Return whether a would-be header is itself a row.

    It is if it agrees with one column, and differs from none.
    """
    rows = [row for row in below if row.cells != header.cells and not row.fault]
    if _counts_off(header.cells) and not any(_counts_off(row.cells) for row in rows):
        return False
    agrees = False
    for name, cells in zip_longest(header.cells, _columns_of(rows[:50]), fillvalue=""):
        own, usual = kind_of(name), _usual_kind(cells, 0.6)
        if own == "blank":
            continue
        if usual in _TYPED and own != usual:
            return False
        is_code = _shape(name) != name.strip() and {*map(_shape, cells)} == {_shape(name)}
        agrees = (
            agrees or (own in _TYPED and usual != "text") or is_code or [*cells].count(name) > 1
        )
    return agrees


def _counts_off(cells: Sequence[str]) -> bool:
    """Return whether a row's numbers look like headings: years, or 36, 38, 40."""
    numbers = [cell.strip() for cell in cells if kind_of(cell) == "number"]
    if not (numbers and all(map(str.isdecimal, numbers))):
        return False
    steps = {int(b) - int(a) for a, b in pairwise(numbers)}
    return all(map(_YEAR.fullmatch, numbers)) or (
        len(numbers) > 2 and len(steps) == 1 and min(steps) > 0
    )


@dataclass
class _Sum:
    """The sum of a column over some rows."""

    total: Decimal = Decimal()
    addends: int = 0


class Columns:
    """What the first rows of a table show of its columns, and so of any other row."""

    def __init__(self, names: Sequence[str], sample: Sequence[Cells], *, is_whole: bool) -> None:
        """Study the rows in `sample`. With `is_whole`, the file has no others."""
        self._names = [*filter(None, names)]
        gaps = [b.lines[0].end.line - a.lines[-1].end.line for a, b in pairwise(sample)]
        # Some files have a blank line after every row.
        self._usual_gap = min(gaps, default=1)
        ends = (place for place, gap in enumerate(gaps, 1) if gap > self._usual_gap and place > 1)
        block = [row for row in sample[: next(ends, None)] if not row.fault]
        sure = block[:-1] if is_whole and len(block) > 2 and block[-1] is sample[-1] else block
        plain = [row for row in sure if not _has_label(row.cells)] or sure
        width = Counter(len(row.cells) for row in plain).most_common(1)
        columns = [*_columns_of([row for row in plain if len(row.cells) == width[0][0]])]
        self._kinds = [*map(_usual_kind, columns)]
        self._filled = [n for n, cells in enumerate(columns) if all(map(str.strip, cells))]
        self._most_words = (
            max((len(cell.split()) for cell in columns[0]), default=0) if columns else 0
        )
        self._largest = {
            place: max(abs(_amount(cell)) for cell in cells)
            for place, cells in enumerate(columns)
            if self._kinds[place] == "number"
        }
        self._plain_totals = {
            place: abs(sum(map(_amount, columns[place]), Decimal())) for place in self._largest
        }
        # The rows that add up those above them, and whether chance could hardly have that.
        self._sums: dict[tuple[str, ...], bool] = {}
        self._totals = self.add_up(sample)
        self._has_all_sums = is_whole
        # Sums in the middle show that the file has subtotals, with more to come.
        self._has_subtotals = not is_whole and any(map(_has_label, self._sums))

    def _amounts(self, cells: Sequence[str]) -> dict[int, Decimal]:
        return {place: _amount(cells[place]) for place in self._largest if place < len(cells)}

    def add_up(self, rows: Iterable[Cells]) -> dict[int, Decimal]:
        """Find the sums among the table's rows, from its first. Return each column's total."""
        every, since_subtotal = defaultdict[int, _Sum](_Sum), defaultdict[int, _Sum](_Sum)
        for row in rows:
            amounts = self._amounts(row.cells)
            matches = [
                len(amount.as_tuple().digits) > 3 and each.addends > 2
                for place, amount in amounts.items()
                for each in (every[place], since_subtotal[place])
                if amount and amount == each.total and each.addends > 1
            ]
            if matches:
                self._sums[(*row.cells,)] = any(matches)
            if matches and _has_label(row.cells):
                since_subtotal.clear()
                continue
            for place, amount in amounts.items():
                for each in every[place], since_subtotal[place]:
                    each.total += amount
                    each.addends += bool(amount)
        self._has_all_sums = True
        return {place: every[place].total for place in self._largest}

    def needs_all_sums(self, row: Cells) -> bool:
        """Return whether only adding up a long table would show if this last row is its total."""
        if self._has_all_sums or not self._has_only_numbers(row.cells):
            return False
        amounts = self._amounts(row.cells).items()
        return any(
            abs(each) > max(self._largest[n], abs(self._totals[n]) / 2) for n, each in amounts
        )

    def _has_only_numbers(self, cells: Sequence[str]) -> bool:
        """Return whether a row has only numbers after its first cell, and no date or id in that."""
        is_identified = len(cells) > 1 and kind_of(cells[0]) in _TYPED
        return not is_identified and all(kind_of(c) in ("number", "blank") for c in cells[1:])

    def _is_large(self, cells: Sequence[str], times: int) -> bool:
        return any(abs(each) > times * self._largest[n] for n, each in self._amounts(cells).items())

    def follows_gap(self, row: Cells, line_before: int) -> bool:
        return row.lines[0].end.line - line_before > self._usual_gap

    def may_differ(self, cells: list[str]) -> bool:
        """Return whether a row needs a closer look, which most rows of data do not."""
        if self._has_subtotals or len(cells) < len(self._kinds):
            return True
        if cells[0].endswith("otal") or (self._sums and (*cells,) in self._sums):
            return True
        return "" in cells and not all(cells[place] for place in self._filled)

    def _departures(self, cells: Sequence[str]) -> tuple[set[int], set[int]]:
        """Return the columns in which a row lacks a value, and those where it has mere text."""
        kinds = [*map(kind_of, cells[: len(self._kinds)]), *["blank"] * len(self._kinds)]
        lacking = {place for place in self._filled if kinds[place] == "blank"}
        typed = (place for place, kind in enumerate(self._kinds) if kind in _TYPED)
        return lacking, {place for place in typed if kinds[place] == "text"}

    def is_heading(self, row: Cells) -> bool:
        """Return whether a row has only words, although the table has numbers or dates."""
        lacking, worded = self._departures(row.cells)
        is_typed = worded or any(self._kinds[place] in _TYPED for place in lacking)
        return bool(is_typed) and all(kind_of(cell) not in _TYPED for cell in row.filled)

    def is_header(self, row: Cells) -> bool:
        return [*map(header_key, row.filled)] == self._names

    def is_under_header(self, row: Cells) -> bool:
        """Whether a first row still belongs to the header, as units or a line of dashes do."""
        lacking, worded = self._departures(row.cells)
        if row.fault or not self._kinds:
            return False
        if all(_RULE.fullmatch(cell) for cell in row.filled):
            return True
        if lacking and all(_UNIT.fullmatch(cell.strip()) for cell in row.filled):
            return True
        has_unit = any(_UNIT.fullmatch(row.cells[place].strip()) for place in worded)
        has_words = any(not re.search(r"\d", row.cells[place]) for place in worded)
        is_plain = has_unit or (has_words and (len(worded) > 1 or 0 in lacking))
        return bool(worded and is_plain) and len(row.cells) > 1 and self.is_heading(row)

    def is_title(self, row: Cells) -> bool:
        is_words = len(row.filled) == 1 and kind_of(row.filled[0]) == "text"
        return is_words and bool(self._departures(row.cells)[0])

    @property
    def has_only_text(self) -> bool:
        return not any(kind in _TYPED for kind in self._kinds)

    def is_total(self, row: Cells) -> bool:
        """Return whether a row is labelled as a total, and adds up or lacks what others have."""
        if row.fault or not _has_label(row.cells):
            return False
        lacking, worded = self._departures(row.cells)
        adds_up = self._has_subtotals or (*row.cells,) in self._sums
        if not adds_up and self._is_large(row.cells, 2):
            # The bare word may be a name, so its number must be near the first rows' sum, or more.
            amounts = self._amounts(row.cells).items()
            is_whole = any(10 * abs(n) >= 9 * self._plain_totals[place] > 0 for place, n in amounts)
            adds_up = is_whole or row.cells[0].strip().lower() != "total"
        return bool(lacking or 0 in worded or adds_up)

    def is_aside(self, row: Cells, *, follows_gap: bool) -> bool:
        """Return whether a row is a title or a page's number, wherever it stands."""
        return self.is_title(row) and (follows_gap or _PAGE.fullmatch(row.filled[0]) is not None)

    def is_footer(self, row: Cells, *, follows_gap: bool) -> bool:
        """Return whether a row that no data follows is a total or a note."""
        cells = row.cells
        lacking, worded = self._departures(cells)
        if _has_label(cells):
            return self.is_total(row) or follows_gap
        if self.is_title(row):
            is_wordy = len(lacking) > 1 and len(row.filled[0].split()) > self._most_words + 1
            is_note = is_wordy or 0 in worded or _NOTE.match(row.filled[0])
            if is_note or self.is_aside(row, follows_gap=follows_gap):
                return True
        if self._sums.get((*cells,)) and not (len(cells) > 1 and kind_of(cells[0]) in _TYPED):
            return True
        # A total under any other name has only numbers, and not what a row begins with.
        if not self._has_only_numbers(cells):
            return False
        if (*cells,) in self._sums and any(abs(n) > 3 for n in self._amounts(cells).values()):
            return 0 in lacking | worded  # 1, 2 and 3 add up as well.
        return bool(lacking - {0}) and (0 in worded or (0 in lacking and self._is_large(cells, 1)))


# The most rows of totals and notes that are looked for at the end.
ROWS_AHEAD = 8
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
    ahead = deque(islice(rows, ROWS_AHEAD + 1))
    while ahead:
        row = ahead.popleft()
        why = None
        follows_gap = columns.follows_gap(row, line_before)
        is_odd = follows_gap or columns.may_differ(row.cells)
        if is_odd and (heading := _next_header(columns, row, ahead, follows_gap)):
            rest = footer + 1 + len(ahead) + sum(1 for _ in rows)
            raise UsageError(
                f"A second table seems to begin at line {row.lines[0].end.line} of {file}. Give "
                f"footer={rest} to leave it out, or header={heading.lines[0].end.line} to read "
                f"only that one. {_IF_DATA}"
            )
        if len(ahead) < ROWS_AHEAD and columns.needs_all_sums(row):
            columns.add_up(every_row())
        if len(ahead) < ROWS_AHEAD and _is_footer(columns, [row, *ahead], line_before):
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
    """Return the header of a second table that begins at `row`, if one does.

    It has a title or blank rows above it.
    """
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
    """Return whether the first of these last rows is no data, and no whole row follows it."""
    for place, row in enumerate(rest):
        follows_gap = columns.follows_gap(row, line_before)
        is_scrap = place and (len(row.filled) == 1 and columns.may_differ(row.cells))
        if not (is_scrap or columns.is_footer(row, follows_gap=follows_gap)):
            return False
        line_before = row.lines[-1].end.line
    return True
