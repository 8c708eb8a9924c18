"""A run of an agent as stages: one step up to each approval, and a review for that."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, TypeVar, Unpack

from pydantic import StrictBool, StrictStr, TypeAdapter
from pydantic_ai import (
    AgentRunResult,
    DeferredToolRequests,
    ModelMessage,
    ToolCallPart,
    ToolDenied,
    UsageLimits,
    UserContent,
    UserError,
)
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import BaseToolReturnPart

from lazaretto.contrib.pydantic_ai.agent import checkpointed
from lazaretto.contrib.pydantic_ai.outcomes import encode
from lazaretto.errors import Rejected, UsageError
from lazaretto.tasks.job import Job
from lazaretto.tasks.options import SharedOptions
from lazaretto.tasks.unit import current_unit
from lazaretto.values.codec import Codec
from lazaretto.values.comparing import difference

Deps = TypeVar("Deps")
Out = TypeVar("Out")

_RESULT = TypeAdapter(AgentRunResult[Any])
_REQUESTS = TypeAdapter(DeferredToolRequests)
_RUN = "agent_run"
_RETURNS = "tool_returns"


def run_agent(
    job: Job,
    name: str,
    agent: AbstractAgent[Deps, Out],
    prompt: str | Sequence[UserContent] | None,
    *,
    deps: Deps | None = None,
    message_history: Sequence[ModelMessage] | None = None,
    usage_limits: UsageLimits | None = None,
    **options: Unpack[SharedOptions],
) -> AgentRunResult[Out]:
    """Run a Pydantic AI agent as a stage of a job, and return its result.

    The agent is wrapped with `checkpointed`, so each model request and tool call is stored as soon
    as it ends.

    Each tool call that needs approval becomes a review, named `NAME:review:1` and so on. Answer
    `true` to approve the call or `false` to deny it. Any text also denies it, and is passed to the
    model as the reason.

    Args:
        job: The job to run the agent in.
        name: The stage's name. It must be unique in the job, and the same on every run.
        agent: The Pydantic AI agent.
        prompt: The user prompt, as for `agent.run`.
        deps: The agent's dependencies, as for `agent.run`. Tools must not change them.
        message_history: Earlier messages, as for `agent.run`.
        usage_limits: As for `agent.run`. They apply to the whole run, across its reviews.
        **options: The options of `Lazaretto.job` from `max_attempts` to `idempotent`.

    Returns:
        The stored copy of the agent's result, or `None` if the stage was skipped.

    Example:
        ```python
        @lz.job(max_cost_usd=2)
        def support(job: Job, question: str) -> str:
            return run_agent(job, "help", agent, question).output
        ```
    """
    agent = checkpointed(agent)
    given: dict[str, Any] = {"user_prompt": prompt, "message_history": message_history}
    reviews = (f"{name}:review:{number}" for number in count(1))
    for part in count(1):
        run = partial(_run_part, agent, given | {"deps": deps, "usage_limits": usage_limits})
        stored: Any = job.step(name if part == 1 else f"{name}:{part}", run, **options)
        if stored is None:
            return None  # type: ignore[return-value]
        if not (isinstance(stored, dict) and _RUN in stored):  # an operator has supplied it
            return AgentRunResult(_codec_of(agent).decode_given(stored))
        result = _read_run(stored)
        if "output" in stored:
            break
        requests = _REQUESTS.validate_json(stored["requests"])
        answers = {
            call.tool_call_id: _review(job, next(reviews), call, requests)
            for call in requests.approvals
        }
        given = {
            "message_history": result.all_messages(),
            "deferred_tool_results": requests.build_results(approvals=answers),
            "usage": result.usage,
        }
    return replace(result, output=_codec_of(agent).decode(stored["output"]))


def _review(
    job: Job, name: str, call: ToolCallPart, requests: DeferredToolRequests
) -> bool | ToolDenied:
    # As the tool will get them, with their defaults.
    args = requests.validated_args.get(call.tool_call_id) or call.args_as_dict()
    payload = {"tool": call.tool_name, "args": args}
    if metadata := requests.metadata.get(call.tool_call_id):
        payload["metadata"] = metadata
    answer = job.review(name, payload, returns=StrictBool | StrictStr)
    return ToolDenied(answer) if answer and isinstance(answer, str) else answer is True


async def _run_part(agent: AbstractAgent[Any, Any], given: dict[str, Any]) -> Any:
    """Up to the end, or to the next calls that need approval."""
    result: AgentRunResult[Any]
    try:
        result = await agent.run(output_type=[agent.output_type, DeferredToolRequests], **given)
    except UserError as error:
        # Such an agent keeps its own output_type, and this is said before it has done anything.
        if "custom run `output_type`" not in str(error):
            raise
        result = await agent.run(**given)
    output = result.output
    stored = _write_run(replace(result, output=None))
    if not isinstance(output, DeferredToolRequests):
        try:
            return stored | {"output": encode(output, _codec_of(agent).annotation)}
        except Rejected as error:
            raise Rejected(f"The agent's output is {error}") from None
    for call in output.calls:
        raise UsageError(
            f'Tool "{call.tool_name}" is deferred for a result from elsewhere, and run_agent only '
            "asks for approvals. Run checkpointed(agent) in a step, and use job.wait_for."
        )
    return stored | {"requests": _REQUESTS.dump_json(output).decode()}


def _write_run(result: AgentRunResult[Any]) -> dict[str, Any]:
    """Return a run in Pydantic AI's own format, and beside it the tool results that this alters."""
    stored: dict[str, Any] = {_RUN: _RESULT.dump_json(result).decode()}
    if not current_unit()._opened().codec.is_exact:
        return stored
    pairs = zip(_tool_returns(result), _tool_returns(_read_run(stored)), strict=True)
    for number, (part, copy) in enumerate(pairs):
        for field in ("content", "metadata"):
            if difference(value := getattr(part, field), getattr(copy, field)):
                try:
                    stored.setdefault(_RETURNS, []).append([number, field, encode(value)])
                except Rejected as error:
                    raise Rejected(f'Tool "{part.tool_name}" gave {error}') from None
    return stored


def _read_run(stored: dict[str, Any]) -> AgentRunResult[Any]:
    result = _RESULT.validate_json(stored[_RUN])
    parts = _tool_returns(result)
    for number, field, data in stored.get(_RETURNS, ()):
        setattr(parts[number], field, Codec().decode(data))
    return result


def _tool_returns(result: AgentRunResult[Any]) -> list[BaseToolReturnPart]:
    parts = (part for message in result.all_messages() for part in message.parts)
    return [part for part in parts if isinstance(part, BaseToolReturnPart)]


def _codec_of(agent: AbstractAgent[Any, Any]) -> Codec:
    """With a class at hand, one that cannot be imported by its name will do too."""
    return Codec(agent.output_type if inspect.isclass(agent.output_type) else Any)
