"""What an operator or `on_poison=` has decided for a unit that failed."""

from typing import Any, Literal

from lazaretto.errors import Poison, Rejected, SourceChanged, Unverified
from lazaretto.model.events import OnPoison, Settled
from lazaretto.model.fitting import fit
from lazaretto.model.parts import PlaceFailures
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.patches import patched, refuse_shown_text, with_fields
from lazaretto.tasks.units.pending import Output, Pending, UnitCall
from lazaretto.tasks.units.set_aside import GONE
from lazaretto.values.typed_numbers import as_typed

_REPLACED = (
    "This unit's item is not the one that failed here, so the decision made for that one was not "
    "applied. `retry` runs the unit on the current item."
)


def carry_out_orders(run: Run, caller: Caller, call: UnitCall) -> None:
    """Give the call its outcome, if it is not to be made, or else any patched arguments."""
    pending = call.batch[0]
    failed = run.state.failures_at(pending.place)
    order = failed.order and failed.order.action
    if (order or failed.fate) and _is_other_item(pending, failed):
        with call:
            raise SourceChanged(_REPLACED)
    elif failed.fate in ("defer", "skip") or order in ("skip", "dismiss"):
        leave_out(call, failed.fate or "skip")
    elif order or pending.entry.fault:
        if pending.alone:  # checking what was given runs the job's own code
            caller.announce(call)
        with call:
            _use_given_value(run, caller, call, failed)
        if pending.earlier:
            pending.earlier.input_hash = None  # Its output is not that of its item.
    elif pending.earlier and pending.earlier.objection and not failed.failures:
        with call:
            raise SourceChanged(pending.earlier.objection)


def _is_other_item(pending: Pending, failed: PlaceFailures) -> bool:
    """A unit that was set aside has been looked for, and may have been corrected since."""
    was, now = failed.place, pending.place
    if pending.late or not failed.failures:
        return False
    is_other = fit(was.digest, now.digest, may_vary=was.keyed == now.keyed) == "other"
    return is_other or now.mark not in (None, failed.mark)


def leave_out(call: UnitCall, fate: OnPoison | Literal["retry"]) -> None:
    """Give the call of a poisoned unit the outcome with which its stage goes on."""
    outcome: Literal["deferred", "skipped"] = "deferred" if fate == "defer" else "skipped"
    call.outputs = [(Settled(unit=call.unit.number, key=call.unit.key, outcome=outcome), 0)]


def is_left_out(call: UnitCall) -> bool:
    return type(call.outputs[0][0]) is Settled


def _use_given_value(run: Run, caller: Caller, call: UnitCall, failed: PlaceFailures) -> None:
    entry = call.batch[0].entry
    order = failed.order
    if not (order and order.data):
        raise SourceChanged(GONE) if entry.fault is GONE else Poison(entry.fault)
    data = run.log.reader.values.read(order.data, failed.ordered)
    if order.action == "supply":
        call.outputs = [_supplied(caller, call.batch[0], data)]
        return
    if order.partial and entry.fault is GONE:
        raise SourceChanged(GONE)
    data = as_typed(data)
    call.is_patched = True
    refuse_shown_text(data, caller.input_of(call), run.masker)
    if order.partial:
        call.args = with_fields(call.args, data, entry.due)
    else:
        fn = _unannotated if caller.is_batched else caller.fn
        call.args = patched(fn, call.args, data, entry.due)


def _supplied(caller: Caller, pending: Pending, data: Any) -> Output:
    try:
        return caller.check(pending, caller.codec.decode_given(data))
    except (Rejected, Unverified) as error:
        raise Rejected(f"The supplied output is refused: {error}") from None


def _unannotated(*items: Any) -> None:
    """Stands for a batch's function in a patch, whose input is one item and not a list."""
