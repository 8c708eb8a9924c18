"""Refusing an option that would do nothing in its stage."""

from collections.abc import Mapping
from typing import Any, Literal

from lazaretto.errors import UsageError
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.hooks import Hooks

Kind = Literal["units", "loop", "review", "wait", "inline", "children"]

_OF_RUNNING = (
    *("max_attempts", "on_poison", "max_poisoned", "transient", "retry_for", "unit_timeout"),
    *("unit_memory", "escalate_to", "checkpoint", "checkpoint_after", "cost", "limit"),
)
_REASONS: dict[Kind, dict[str, str]] = {
    "units": {},
    "inline": {"limit": "the calls are the child's. Give it to the child's @lz.job"},
    "loop": dict.fromkeys(
        ("on_poison", "max_poisoned"),
        "a turn cannot be skipped or deferred: the next one needs its output. Remove it",
    ),
    "review": dict.fromkeys(_OF_RUNNING, "a review runs no function. Remove it"),
    "wait": dict.fromkeys(_OF_RUNNING, "a wait runs no function. Remove it"),
    "children": dict.fromkeys(
        _OF_RUNNING,
        "a child is a job of its own. Give the option to the child's @lz.job or to its stages. A "
        "child that fails raises UnitFailed here, and one that is parked is waited for",
    ),
}
_IS_INLINE = (
    "this job is run inline, as one step of its parent. Delegate it with uses_tools=True, or "
    "without steps="
)
# What a stage of any kind does anyway.
_AS_IT_IS = {"on_poison": "park", "checkpoint": "each", "shards": 1}


def refuse_idle_options(
    name: str, kind: Kind, given: Mapping[str, Any], options: StageOptions, hooks: Hooks
) -> None:
    """`given` are the stage's own. The job's are defaults, which need not suit every stage."""
    if options.unit_memory and hooks.shares_process and kind in ("units", "loop", "inline"):
        raise UsageError(
            f'Stage "{name}" has unit_memory=, which only the prefork pool can enforce. Run the '
            "job on a worker with --pool=prefork, or remove the option."
        )
    reasons = _reasons(kind, options, hooks) if given else {}
    for option, value in given.items():
        if option in reasons and value is not None and value != _AS_IT_IS.get(option):
            raise UsageError(
                f'Stage "{name}" cannot take {option}=, which would do nothing, because '
                f"{reasons[option]}."
            )


def _reasons(kind: Kind, options: StageOptions, hooks: Hooks) -> dict[str, str]:
    reasons = dict(_REASONS[kind])
    if kind == "loop" and options.on_poison == "raise":
        del reasons["on_poison"]
    if kind == "review" and not (options.cost.usd or options.cost.ms):
        del reasons["cost"]
    if options.on_poison not in ("defer", "skip"):
        reasons.setdefault("max_poisoned", 'no unit is left out. Add on_poison="skip" or "defer"')
    if options.checkpoint != "auto":
        reasons.setdefault("checkpoint_after", 'each unit is saved. Add checkpoint="auto"')
    if not options.reuse:
        reasons |= dict.fromkeys(("reuse_by", "reuse_for"), 'nothing is reused. Add reuse="NAME"')
    if hooks.inline:
        reasons |= dict.fromkeys(
            ("reuse", "shards", "unit_timeout", "unit_memory", "escalate_to"), _IS_INLINE
        )
    return reasons
