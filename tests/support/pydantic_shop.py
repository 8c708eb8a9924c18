"""The shop with a Pydantic AI agent. Only the workers that need it import that library."""

import asyncio
import os

import shop
from faults import misbehave, trace
from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, Tool, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import lazaretto
from lazaretto import current_unit
from lazaretto.contrib.pydantic_ai import checkpointed, run_agent

os.environ.update(PYDANTIC_AI_NO_VERSION_CHECK="1", PYDANTIC_AI_NO_BANNER="1")

TURNS = (["look_up"], ["weigh", "measure"], ["refund"])


def returns_in(messages):
    parts = (part for message in messages for part in message.parts)
    return [part.content for part in parts if part.part_kind == "tool-return"]


def clerk(faults=None, approval=False):
    """With no `faults` at all it leaves no trace, and runs anywhere."""

    def called(name):
        if faults is not None:
            unit = current_unit()
            misbehave(
                faults.get(name), "call", job=unit.job_id, name=name, key=unit.idempotency_key
            )
        return f"{name} done"

    def model(messages, info):
        turn = sum(message.kind == "response" for message in messages)
        called(f"model {turn + 1}")
        if turn == len(TURNS):
            return ModelResponse([TextPart(", ".join(returns_in(messages)))])
        return ModelResponse([ToolCallPart(name, {}) for name in TURNS[turn]])

    def plain(ctx: RunContext):
        return called(ctx.tool_name)

    async def slow(ctx: RunContext):
        await asyncio.sleep(0.05)
        output = called(ctx.tool_name)
        await asyncio.sleep(0.05)
        return output

    once = {"lazaretto": {"idempotent": False}}
    tools = [
        Tool(plain, name="look_up"),
        Tool(slow, name="weigh"),
        Tool(slow, name="measure"),
        Tool(plain, name="refund", metadata=once, requires_approval=approval),
    ]
    return Agent(FunctionModel(model), tools=tools)


def summary(result):
    return [result.output, result.usage.requests, result.usage.tool_calls]


def in_a_step(job, faults):
    trace("code", job=job.id, path=lazaretto.__file__)
    return job.step("help", lambda: summary(checkpointed(clerk(faults)).run_sync("Refund me")))


def with_approval(job, faults):
    return summary(run_agent(job, "help", clerk(faults, approval=True), "Refund me"))


def build(**given):
    built = shop.build(**given)
    built.in_a_step = built.lz.job(in_a_step)
    built.with_approval = built.lz.job(with_approval)
    return built
