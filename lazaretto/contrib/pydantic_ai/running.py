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

from lazaretto.contrib.pydantic_ai.agent import checkpointed
from lazaretto.errors import Rejected, UsageError
from lazaretto.tasks.job import Job
from lazaretto.tasks.options import SharedOptions
from lazaretto.values.codec import Codec

Deps = TypeVar("Deps")
Out = TypeVar("Out")

_RESULT = TypeAdapter(AgentRunResult[Any])
_REQUESTS = TypeAdapter(DeferredToolRequests)
_RUN = "agent_run"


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
    """Run an agent to its end as a stage, and return the stored copy of its result.

    It is `checkpointed`. Each tool call that needs approval is a review: true approves it, and
    false denies it, as does text, which the model is given. A stage that was skipped returns None.

    Args:
        job: the job that the agent runs in.
        name: the stage's name: unique in the job, and the same on every run.
        agent: any agent.
        prompt: as for `agent.run`.
        deps: as for `agent.run`.
        message_history: as for `agent.run`.
        usage_limits: as for `agent.run`. They hold for the whole run, across its reviews.
        **options: a stage's options, as for `Job.step`.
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
        result = _RESULT.validate_json(stored[_RUN])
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
    stored = {_RUN: _RESULT.dump_json(replace(result, output=None)).decode()}
    if not isinstance(output, DeferredToolRequests):
        try:
            return stored | {"output": _codec_of(agent).encode_exact(output)}
        except Rejected as error:
            raise Rejected(f"The agent's output is {error}") from None
    for call in output.calls:
        raise UsageError(
            f'Tool "{call.tool_name}" is deferred for a result from elsewhere, and run_agent only '
            "asks for approvals. Run checkpointed(agent) in a step, and use job.wait_for."
        )
    return stored | {"requests": _REQUESTS.dump_json(output).decode()}


def _codec_of(agent: AbstractAgent[Any, Any]) -> Codec:
    """With a class at hand, one that cannot be imported by its name will do too."""
    return Codec(agent.output_type if inspect.isclass(agent.output_type) else Any)
