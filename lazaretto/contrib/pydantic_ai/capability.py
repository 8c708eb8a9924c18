"""Where a run's calls are caught: around its model, its tools and its output.

Steps lie inside Pydantic AI's own counting and retrying, so a resume does those again.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import AbstractToolset, RunContext, RunUsage
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import Model
from pydantic_ai.output import OutputContext

from lazaretto.contrib.pydantic_ai.context import position_of, with_deps_unchanged
from lazaretto.contrib.pydantic_ai.model import SteppedModel
from lazaretto.contrib.pydantic_ai.steps import Call, Steps
from lazaretto.contrib.pydantic_ai.toolset import SteppedToolset


@dataclass
class Checkpoints(AbstractCapability[Any]):
    """The capability that makes the calls of one run of an agent into steps."""

    steps: Steps
    _turn: int = 0
    _used_by_tools: RunUsage = field(default_factory=RunUsage)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        # Another's wrapper may add tools, or send a request itself.
        return CapabilityOrdering(position="outermost")

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, handler: Any
    ) -> Any:
        self._turn = ctx.run_step
        return await handler(request_context)

    def get_wrapper_model(self, model: Model) -> Model:
        return SteppedModel(model, self.steps, self._turn)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return SteppedToolset(toolset, self.steps, self._used_by_tools)

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        """Output functions and validators may have effects, and need not say the same twice."""
        tool_call = output_context.tool_call
        position = position_of(ctx, tool_call.tool_call_id) if tool_call else None
        name = f"output:{position or ctx.run_step}"
        before = copy(ctx.usage)
        by_tools = copy(self._used_by_tools)

        def used() -> RunUsage:
            # Tools that end meanwhile add to the same usage.
            return (ctx.usage - before) - (self._used_by_tools - by_tools)

        async def process() -> list[Any]:
            # An output that is as the model gave it is not stored again, so any type will do.
            as_given = None
            with suppress(Exception):
                as_given = [deepcopy(output)]
            result = await with_deps_unchanged(ctx, name, lambda: handler(output))
            with suppress(Exception):
                if result is output and [result] == as_given:
                    return []
            return [result]

        step = self.steps.tool if output_context.has_function else self.steps.check
        changed = await step(
            Call(
                name,
                process,
                used=used,
                add_usage=lambda usage, was_made: None if was_made else ctx.usage.incr(usage),
            )
        )
        return changed[0] if changed else output
