"""A toolset whose calls are steps, as are those of its tools' `args_validator`."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_ai import RunContext, RunUsage, ToolDefinition, ToolsetTool, WrapperToolset

from lazaretto.contrib.pydantic_ai.context import for_a_tool, position_of, with_deps_unchanged
from lazaretto.contrib.pydantic_ai.inputs import Inputs
from lazaretto.contrib.pydantic_ai.steps import Call, Steps
from lazaretto.errors import UsageError

# Pydantic AI's own tools, whose work is to change the run. A resume has to do that again.
_PART_OF_THE_RUN = ("capability-load", "tool-search")
_OPTIONS = {"idempotent", "max_attempts"}


@dataclass
class SteppedToolset(WrapperToolset[Any]):
    """Makes one run's tool calls steps. `used` is what they have added to the run's usage."""

    steps: Steps
    used: RunUsage

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = dict(await super().get_tools(ctx))
        for name, tool in tools.items():
            if tool.args_validator_func:
                tools[name] = copy(tool)
                tools[name].args_validator_func = partial(self._validate, name, tool)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        def call(ctx: RunContext[Any]) -> Awaitable[Any]:
            return self.wrapped.call_tool(name, tool_args, ctx, tool)

        if tool.tool_def.tool_kind in _PART_OF_THE_RUN:
            result = await call(ctx)
        else:
            with self.steps.noting_our_errors():
                options = _options_of(tool.tool_def)
            step = self._call(f"tool:{name}", tool_args, ctx, call)
            result = await self.steps.tool(step._replace(options=options))
        self.used.tool_calls += 1
        return result

    async def _validate(
        self, name: str, tool: ToolsetTool[Any], ctx: RunContext[Any], /, **args: Any
    ) -> None:
        async def validate(ctx: RunContext[Any]) -> None:
            assert tool.args_validator_func
            if inspect.isawaitable(result := tool.args_validator_func(ctx, **args)):
                await result

        await self.steps.check(self._call(f"args:{name}", args, ctx, validate))

    def _call(
        self,
        name: str,
        args: dict[str, Any],
        ctx: RunContext[Any],
        fn: Callable[[RunContext[Any]], Awaitable[Any]],
    ) -> Call:
        # A call that code has made, and not the model, has no position.
        name = f"{name}:{position_of(ctx, ctx.tool_call_id) or Inputs(args).digest}"
        own = for_a_tool(ctx)
        before = copy(own.usage)

        def add_usage(usage: RunUsage, was_made: bool) -> None:
            ctx.usage.incr(usage)
            self.used.incr(usage)

        make = partial(with_deps_unchanged, ctx, name, partial(fn, own))
        return Call(name, make, used=lambda: own.usage - before, add_usage=add_usage)


def _options_of(tool: ToolDefinition) -> Mapping[str, Any]:
    options = (tool.metadata or {}).get("lazaretto", {})
    if not isinstance(options, Mapping) or {*options} - _OPTIONS:
        raise UsageError(
            f'Tool "{tool.name}" has {options!r} as its "lazaretto" metadata. That takes '
            'idempotent and max_attempts, as in metadata={"lazaretto": {"idempotent": False}}.'
        )
    return options
