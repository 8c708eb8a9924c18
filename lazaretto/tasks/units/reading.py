"""Reads a map's feed no further than it must, and cuts what it gives into batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, count, islice, repeat, takewhile

from lazaretto.sources.base import Block
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.units.feed import Feed
from lazaretto.tasks.units.pending import Pending
from lazaretto.tasks.units.rows import COPY, KEY, NUMBER, ORIGIN, Row, Rows, pending_of
from lazaretto.values.copies import NO_COPY, digest_and_copy


class RowReader:
    """Holds the units that have been read, and not yet taken.

    Those that need no care are rows. Reading stops at any other unit, until the rows before it
    have been taken.

    Attributes:
        have_earlier: whether any row so far has had `Pending.earlier`.
    """

    def __init__(self, feed: Feed, options: StageOptions) -> None:
        self.have_earlier = False
        self._feed = feed
        self._pieces = feed.units_and_blocks()
        self._size = options.batch_size or 1
        self._is_one_at_a_time = options.at_once * options.most_in_transaction == 1
        self._rows: list[Row] = []
        self._needs_care: Pending | None = None
        # The rest of a block whose items are read one by one, and whether that may be done early.
        self._pulling: Iterator[Row] | None = None
        self._may_read_ahead = False

    def has_more(self) -> bool:
        """Read the next unit, unless that has been done. Return whether there is one."""
        return bool(self._rows or next(iter(self), None) or self._needs_care)

    @property
    def has_rows(self) -> bool:
        return bool(self._rows)

    def first(self) -> Pending:
        return pending_of(self._rows[0])

    def __iter__(self) -> Iterator[Row]:
        """Yield the rows in hand, and then read more as they are asked for."""
        return chain(self._rows[:], chain.from_iterable(iter(self._read, None)))

    def read_ahead(self, least: int, most: int) -> list[Row]:
        """Return the next `least` rows, and up to `most` where reading early changes nothing."""
        return [*islice(self, most if self._may_read_ahead else min(least, most))]

    def read_for_transaction(self, most: int) -> list[Row]:
        """Return the next rows that could run again. Nothing is read while locks are held."""
        rows = self.read_ahead(most if self._feed.may_read_ahead else 1, most)
        return [*takewhile(lambda row: row[COPY] is not NO_COPY, rows)]

    def take(self, count: int) -> Rows:
        taken = self._rows[:count]
        del self._rows[:count]
        return Rows(taken, have_earlier=self.have_earlier)

    def next_batch(self) -> Sequence[Pending]:
        """Take the units of the next call. One that is not new has a call to itself."""
        if self._rows and self._size == 1:
            return [pending_of(self._rows.pop(0))]
        if self._rows:
            return self.take(len([*islice(self, self._size)]))
        assert self._needs_care
        batch = [self._needs_care]
        self._needs_care = None
        while batch[-1].followers and self._read() is not None:
            following = self._needs_care
            if not (following and following.is_new and following.number <= _last_of(batch[-1])):
                break
            batch.append(following)
            self._needs_care = None
        return batch

    def _read(self) -> Iterable[Row] | None:
        """Read on, and return the new rows. Return None if none can follow for now."""
        if self._pulling or self._needs_care:
            return self._pulling
        piece = next(self._pieces, None)
        if isinstance(piece, Block):
            self._may_read_ahead = piece.may_read_ahead
            return self._rows_of(piece)
        if not piece:
            return None
        self._may_read_ahead = False
        earlier = piece.earlier
        # Only a batch can take reused units with it.
        if piece.alone or not piece.is_new or (earlier and earlier.before and self._size == 1):
            self._needs_care = piece
            return ()
        self.have_earlier |= earlier is not None
        entry = piece.entry
        row = piece.number, entry.item, entry.key, piece.digest, piece.pristine, piece
        self._let_go_of_last()
        self._rows.append(row)
        return [row]

    def _rows_of(self, block: Block) -> Iterable[Row]:
        first = self._feed.reached + 1
        origin = partial(self._pending, block, first)
        if not isinstance(block.items, list):
            self._pulling = self._pull(block, first, origin)
            return self._pulling
        try:
            digests, copies = block.digests_and_copies()
        except BaseException as error:
            self._feed.fail(error, first)
        rows = [*zip(count(first), block.items, block.keys, digests, copies, repeat(origin))]
        self._rows += rows
        self._pass(rows[-1] if rows else None)
        return rows

    def _pull(self, block: Block, first: int, origin: Callable[[Row], Pending]) -> Iterator[Row]:
        items = iter(block.items)
        rows = self._rows
        before_reading, may_refill = self._feed.before_reading, self._feed.may_refill
        row = None
        for number, key in enumerate(block.keys, first):
            before_reading(number)
            try:
                if (item := next(items, items)) is items:
                    break
                digest, copy = digest_and_copy(item)
            except BaseException as error:
                self._feed.fail(error, number)
            if copy is NO_COPY:
                self._let_go_of_last()
            if may_refill and copy is not item:
                self._feed.refuse_if_refilled(item, digest, number)
            rows.append(row := (number, item, key, digest, copy, origin))
            yield row
        self._pulling = None
        self._pass(row)

    def _let_go_of_last(self) -> None:
        """Drop the item of a row whose call is over, if it may hold a file or much memory."""
        if self._is_one_at_a_time and self._rows and (row := self._rows[-1])[COPY] is NO_COPY:
            self._rows[-1] = row[NUMBER], None, *row[KEY:]
            if isinstance(row[ORIGIN], Pending):
                row[ORIGIN].entry.item = None

    def _pass(self, last: Row | None) -> None:
        if last:
            self._feed.reached = last[NUMBER]
            self._feed.cursor = pending_of(last).entry.cursor

    def _pending(self, block: Block, first: int, row: Row) -> Pending:
        number, item, _, digest, copy, _ = row
        original = block.original(copy)
        entry = block.entry(number - first, original)
        entry.item = item
        feed = self._feed
        return Pending(feed.stage, number, entry, digest, feed.keyed(entry), pristine=original)


def _last_of(pending: Pending) -> int:
    return pending.number + pending.followers
