"""The `RunContext` of a call. A resume does not make the call, so that must leave it as it was."""

from collections.abc import Awaitable, Callable
from copy import copy
from typing import Any, NoReturn

from pydantic_ai import ModelResponse, RunContext

from lazaretto.contrib.pydantic_ai.inputs import Inputs
from lazaretto.errors import UsageError


def position_of(ctx: RunContext[Any], call_id: str | None) -> str | None:
    """Such as "2.1" for the first call of the second turn. A model may repeat ids across turns."""
    last = next((each for each in reversed(ctx.messages) if isinstance(each, ModelResponse)), None)
    ids = [call.tool_call_id for call in last.tool_calls] if last else []
    return f"{ctx.run_step}.{ids.index(call_id) + 1}" if call_id in ids else None


async def with_deps_unchanged(
    ctx: RunContext[Any], name: str, call: Callable[[], Awaitable[Any]]
) -> Any:
    before = Inputs(ctx.deps).digest
    try:
        return await call()
    finally:
        if Inputs(ctx.deps).digest != before:
            raise UsageError(
                f'The agent\'s deps have changed during "{name}", which a resume would not repeat. '
                "Have the call return what it found. If losing the change does no harm, as for a "
                "cache, keep it in a dataclass's field(compare=False)."
            )


def for_a_tool(ctx: RunContext[Any]) -> RunContext[Any]:
    """A copy with its own usage, so that what the tool's agents use can be told from the rest."""
    own = copy(ctx)
    own.__class__ = _ToolContext
    own.usage = copy(ctx.usage)
    return own


def _refused(method: str) -> Any:
    def refuse(ctx: RunContext[Any], *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            f'Tool "{ctx.tool_name}" calls ctx.{method}(), which a resume would not repeat. Call '
            "that from a hook, such as after_tool_execute."
        )

    return refuse


class _ToolContext(RunContext[Any]):
    """A tool's context. It refuses the calls that change the run, as a resume would lose them."""

    cancel = _refused("cancel")
    dequeue = _refused("dequeue")
    enqueue = _refused("enqueue")
    load_capability = _refused("load_capability")
    request_compaction = _refused("request_compaction")
    set_enqueue_priority = _refused("set_enqueue_priority")
    submit_output = _refused("submit_output")
    unload_capability = _refused("unload_capability")
