"""Warning of an option that a stage accepts, but that does nothing in a stage of its kind."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from lazaretto.evidence.stacks import PACKAGE
from lazaretto.tasks.options import StageOptions

Kind = Literal["units", "loop", "review", "wait", "inline", "children"]

_OF_RUNNING = (
    *("max_attempts", "on_poison", "max_poisoned", "transient", "retry_for", "unit_timeout"),
    *("unit_memory", "escalate_to", "checkpoint", "checkpoint_after", "cost", "limit"),
)
_REASONS: dict[Kind, dict[str, str]] = {
    "units": {},
    "inline": {"limit": "the calls are the child's, so give it to the child's @lz.job"},
    "loop": dict.fromkeys(
        ("on_poison", "max_poisoned"),
        "a turn cannot be skipped or deferred, since the next one needs its output",
    ),
    "review": dict.fromkeys(
        (*_OF_RUNNING, "idempotent"), "a review runs no function, and its answer is always saved"
    ),
    "wait": dict.fromkeys(
        (*_OF_RUNNING, "idempotent"), "it runs no function, and its value is always saved"
    ),
    "children": dict.fromkeys(
        _OF_RUNNING,
        "a child is a job of its own, so give the option to the child's @lz.job or to its "
        "stages. A child that fails raises UnitFailed here, and one that is parked is waited for",
    ),
}
# What a stage of any kind does anyway.
_AS_IT_IS = {"on_poison": "park", "checkpoint": "each", "idempotent": True}


def warn_of_idle_options(
    name: str, kind: Kind, given: Mapping[str, Any], options: StageOptions, *, inline: bool
) -> None:
    """`given` are the stage's own. The job's are defaults, which need not suit every stage."""
    for option, why in _idle(kind, given, options, inline):
        message = f'Stage "{name}": {option}= does nothing here, because {why}.'
        warnings.warn(message, stacklevel=_depth_of_job())


def _idle(
    kind: Kind, given: Mapping[str, Any], options: StageOptions, inline: bool
) -> Iterator[tuple[str, str]]:
    reasons = dict(_REASONS[kind])
    if kind == "loop" and options.on_poison == "raise":
        del reasons["on_poison"]
    if kind == "review" and not (options.cost.usd or options.cost.ms):
        del reasons["cost"]
    if options.on_poison not in ("defer", "skip"):
        reasons.setdefault("max_poisoned", 'on_poison= is neither "defer" nor "skip"')
    if not options.shares_checkpoints:
        reasons.setdefault(
            "checkpoint", "idempotent=False and Cost(human=True) give each unit its own checkpoint"
        )
        reasons.setdefault("checkpoint_after", "every unit has a checkpoint of its own")
    if not options.reuse:
        reasons |= dict.fromkeys(("reuse_by", "reuse_for"), "the stage has no reuse= with a name")
    elif inline:
        reasons["reuse"] = "this job is run inline, as one step of its parent"
    if inline and options.shards > 1:
        reasons["shards"] = "this job is run inline, as one step of its parent"
    for option, value in given.items():
        if option in reasons and value is not None and value != _AS_IT_IS.get(option):
            yield option, reasons[option]


def _depth_of_job() -> int:
    """So that the warning points at the line of the job, and is shown once for each such line."""
    frame = inspect.currentframe()
    depth = 0
    while frame and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
        depth += 1
    return depth
