"""The fast path: calls rows for a moment, with no objects for a unit but its output."""

from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import partial
from time import monotonic
from types import CoroutineType
from typing import Any, NoReturn

from lazaretto.errors import Rejected
from lazaretto.tasks.unit import Unit, running
from lazaretto.tasks.units import awaiting
from lazaretto.tasks.units.calling import Caller, Wait
from lazaretto.tasks.units.pending import Output, UnitCall
from lazaretto.tasks.units.rows import ITEM, NUMBER, Row, Rows, pending_of

_MOST_BYTES = 2**20


class QuickCalls:
    """Makes calls that share a position and a checkpoint, on one thread or on several.

    A unit gets a `UnitCall` only if it asks for `current_unit()`, raises or must be awaited.

    Attributes:
        outputs: those of the units that have done nothing but return one, by their numbers.
        unusual: the calls of the other units. The first of them ends the calling.
        fn: what is called.
    """

    # For so long, nothing is looked at but the clock.
    SECONDS = 0.01

    def __init__(
        self, caller: Caller, counters: memoryview, seconds: float = SECONDS, *, on_threads: bool
    ) -> None:
        self.outputs: dict[int, Output] = {}
        self.unusual: dict[int, UnitCall] = {}
        self._caller = caller
        self._counters = counters
        self.fn = partial(_in_own_context, caller.wrapped) if on_threads else caller.wrapped
        self._calls: dict[int, UnitCall] = {}
        self._seconds: dict[int, float] = {}
        self._until = monotonic() + seconds

    def make(self, rows: Iterator[Row], counter: int, wait: Wait = awaiting.wait) -> None:
        """Call rows until the moment is over. `counter` shows the monitor which one is running."""
        # These are locals because a unit may last less than a microsecond.
        fn, encode, setup = self.fn, self._caller.encode, self._caller.setup.args
        counters, calls, outputs, seconds = self._counters, self._calls, self.outputs, self._seconds
        enter, leave, unit_of = running.set, running.reset, self._unit_of
        size = 0
        for row in rows:
            counters[counter] = number = row[NUMBER]
            token = enter((unit_of, row))
            began = monotonic()
            try:
                returned = fn(row[ITEM], *setup)
                if number in calls or type(returned) is CoroutineType:
                    output = self._finish(row, partial(_same, returned), wait)
                else:
                    try:
                        output = encode(returned)
                    except Rejected as error:
                        raise self._caller.refusal(pending_of(row), error) from None
            except BaseException as error:
                output = self._finish(row, partial(_raise, error), wait)
            ended = monotonic()
            leave(token)
            counters[counter] = 0
            if number in calls:
                if _is_unusual(call := calls[number]):
                    call.made, call.seconds = True, ended - began
                    call.outputs = [] if call.error is not None else [output]
                    self._until = 0
                    self.unusual[number] = call
                    return
                del calls[number]
            seconds[number] = ended - began
            outputs[number] = output
            size += output[1]
            if ended > self._until or size > _MOST_BYTES:
                return

    def _finish(self, row: Row, called: Callable[[], Any], wait: Wait) -> Output:
        """Have the general path do what follows the function's return."""
        self._caller.make(call := self.call_of(row), wait, called)
        return call.outputs[0] if call.outputs else (None, 0)

    def call_of(self, row: Row) -> UnitCall:
        """Return the call of a row that has been begun. Any thread may ask."""
        if not (call := self._calls.get(row[NUMBER])):
            call = self._caller.prepare([pending_of(row)])
            if row[NUMBER] in self._seconds:  # A thread that the unit has left behind may ask.
                call.unit._host = None
            call = self._calls.setdefault(row[NUMBER], call)
        return call

    def _unit_of(self, row: Row) -> Unit:
        return self.call_of(row).unit

    def has_ended(self, call: UnitCall) -> bool:
        """Return whether one of these calls has ended, and give it its outcome if so."""
        number = call.unit.number
        if number in self.outputs:
            call.made, call.seconds = True, self._seconds[number]
            call.outputs = [self.outputs[number]]
        return number in self.outputs or number in self.unusual

    def as_one_call(self, rows: Rows) -> UnitCall:
        """Take the outputs of these rows out, as those of a single call."""
        numbers = rows.column(NUMBER)
        call = UnitCall(rows, Unit("", self._caller.stage, numbers[0], "", 1), ())
        call.made, call.seconds = True, sum(map(self._seconds.__getitem__, numbers))
        call.outputs = [*map(self.outputs.pop, numbers)]
        return call


def _is_unusual(call: UnitCall) -> bool:
    unit = call.unit
    return call.error is not None or bool(
        unit._declarations or unit._attempt or unit._pending.earlier
    )


def _in_own_context(fn: Callable[..., Any], *args: Any) -> Any:
    """Keep what one call sets in a context variable from the thread's next call."""
    return copy_context().run(fn, *args)


def _same(value: Any) -> Any:
    return value


def _raise(error: BaseException) -> NoReturn:
    raise error
