"""Makes a stage's calls inside transactions, and commits each with its receipt."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from lazaretto import errors
from lazaretto.model.position import RUNNING
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.transactions.databases import Transaction
from lazaretto.tasks.transactions.receipts import Receipt, units_of
from lazaretto.tasks.transactions.table import Table, first_line, is_conflict, is_refusal
from lazaretto.tasks.unit import audit_of
from lazaretto.tasks.units.buffer import SourceFacts, usd_of
from lazaretto.tasks.units.pending import Slot, UnitCall
from lazaretto.tasks.units.quick_calls import QuickCalls
from lazaretto.tasks.units.rows import Row, Rows

# With these, a unit has said what is to happen, whatever has led to them.
_DECISIONS = errors.Poison | errors.Fail | errors.RetryLater | errors.LazarettoError


class Committer:
    """The `Transactions` of one stage in one run.

    Attributes:
        slots: how many rows the run has, and so how many commits the log may be behind.
    """

    def __init__(
        self,
        run: Run,
        table: Table,
        name: str | None,
        slots: int,
        source: SourceFacts,
        options: StageOptions,
    ) -> None:
        """`name` is that of the run's rows. With none, every transaction is rolled back."""
        self.slots = slots
        self._run = run
        self._table = table
        self._name = name
        self._source = source
        self._options = options

    @contextmanager
    def around(self, call: UnitCall) -> Iterator[tuple[Any, ...]]:
        began = monotonic()
        transaction = self._table.begin(self._name, call.slot.number)
        try:
            try:
                with transaction.unit() as args:
                    yield args
            except Exception as error:
                raise (self._undo(transaction, error) or error)  # noqa: B904
            self._commit(transaction, call.slot, [call], began)
        finally:
            self._table.end(transaction, self._name, call.slot.number)
        transaction.run_hooks()

    def make_together(
        self, quick: QuickCalls, rows: list[Row], take: Callable[[int], Rows], slot: Slot
    ) -> tuple[list[UnitCall], Exception | None]:
        began = monotonic()
        calls: list[UnitCall] = []
        try:
            transaction = self._table.begin(self._name, slot.number)
        except Exception as error:
            return calls, error
        try:
            shared = _Shared(self._table, transaction, quick.fn)
            quick.fn = shared.call
            quick.make(iter(rows), RUNNING)
            calls += [quick.as_one_call(take(len(quick.outputs)))] if quick.outputs else []
            calls += quick.unusual.values()
            take(len(quick.unusual))
            self._run.owned.unwind_if_suspended()
            if (failure := shared.error or calls[-1].error) is not None:
                # After an error between two units, nothing shows which has caused it.
                if lost := self._undo(transaction, failure) or shared.error:
                    return calls, lost
                del transaction.hooks[shared.hooks_before :]
            if done := [call for call in calls if call.error is None]:
                self._commit(transaction, slot, done, began)
        except Exception as error:
            return calls, error
        finally:
            self._table.end(transaction, self._name, slot.number)
        transaction.run_hooks()
        return calls, None

    def _undo(self, transaction: Transaction, error: BaseException) -> Exception | None:
        """Take a failed unit's changes back. If the whole transaction is lost, return why."""
        decided = error if isinstance(error, _DECISIONS) else None
        if is_conflict(error):
            return decided or _conflict(error)
        if self._table.undo_unit(transaction):
            return None
        why = f"the connection to its database was lost: {first_line(error)}"
        return decided or errors.RetryLater(why)

    def _commit(
        self, transaction: Transaction, slot: Slot, calls: Sequence[UnitCall], began: float
    ) -> None:
        if not self._name:
            return
        receipt = self._receipt(slot, calls, began).as_text()
        try:
            self._table.commit(transaction, self._name, slot.number, receipt)
        except (errors.LookBeforeRetry, errors.UsageError):
            raise
        except Exception as error:
            if is_conflict(error):
                raise _conflict(error) from error
            if is_refusal(error):  # as by a deferred constraint
                raise
            why = f"its database has not answered a commit: {first_line(error)}"
            raise errors.LookBeforeRetry(why) from error

    def _receipt(self, slot: Slot, calls: Sequence[UnitCall], began: float) -> Receipt:
        run = self._run
        units = units_of(calls, run.log.reader.values, overlapping=self._options.concurrency > 1)
        units.setdefault("follows", slot.follows)
        declared = calls[-1].unit._declarations
        return Receipt(
            source=self._source.reference,
            total=self._source.total,
            in_pilot=bool(self._source.pilot),
            ms=round((monotonic() - began) * 1000, 3),
            usd=sum(usd_of(call, self._options) for call in calls),
            audit=audit_of(declared, None) if declared else None,
            read=sorted(run.checkpoints.read_by_units) or None,
            **units,
        )


def _conflict(error: BaseException) -> errors.RetryLater:
    why = f"another transaction was in its way: {first_line(error)}"
    return errors.RetryLater(why, after=round(random.uniform(0.1, 0.2), 3), alone=True)


class _Shared:
    """Calls units in one transaction, with a savepoint before each.

    Attributes:
        error: what has gone wrong between two units.
        hooks_before: how many hooks the transaction had before the last unit.
    """

    def __init__(self, table: Table, transaction: Transaction, fn: Callable[..., Any]) -> None:
        self.error: Exception | None = None
        self.hooks_before = 0
        self._table = table
        self._transaction = transaction
        self._fn = fn
        self._is_first = True

    def call(self, *args: Any) -> Any:
        transaction = self._transaction
        try:
            if not self._is_first:
                self._table.next_unit(transaction)
        except Exception as error:
            self.error = error
            raise
        self._is_first = False
        self.hooks_before = len(transaction.hooks)
        with transaction.unit() as last:
            return self._fn(*args, *last)
