"""The wrapper that gives each run of an agent its steps, when that run is inside a unit."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from pydantic_ai import AgentRun
from pydantic_ai.agent import AbstractAgent, WrapperAgent

from lazaretto.contrib.pydantic_ai.capability import Checkpoints
from lazaretto.contrib.pydantic_ai.inputs import Inputs
from lazaretto.contrib.pydantic_ai.run_names import RunNames
from lazaretto.contrib.pydantic_ai.steps import Steps
from lazaretto.errors import UsageError
from lazaretto.tasks.unit import running_unit

Deps = TypeVar("Deps")
Out = TypeVar("Out")

# What a run is given that decides its answer. `usage=` and the limits only count.
_DECIDING = (
    "deferred_tool_results",
    "deps",
    "instructions",
    "message_history",
    "model",
    "output_type",
    "toolsets",
    "user_id",
)


def checkpointed(
    agent: AbstractAgent[Deps, Out], *, name: str = "agent"
) -> AbstractAgent[Deps, Out]:
    """Wrap an agent so that, inside a unit, each model request and tool call is an inner step.

    The result of each call is stored as soon as the call ends, so after a crash only the calls that
    were running are made again. Outside a unit, the wrapper behaves like the plain agent.

    Inside a unit the agent cannot stream, and its tools must not change `deps`. A tool can set
    `idempotent` and `max_attempts` for its own calls, as in
    `metadata={"lazaretto": {"idempotent": False}}`.

    Args:
        agent: The Pydantic AI agent. It is not modified.
        name: The prefix of the step names. Give different names to agents that run at the same time
            in one unit. It cannot contain `:` or `#`.

    Returns:
        An agent with the same interface.

    Example:
        ```python
        def answer(question: str) -> str:
            return checkpointed(agent).run_sync(question).output

        job.map("answer", answer, questions, concurrency=8)
        ```
    """
    if not isinstance(agent, AbstractAgent):
        raise UsageError(f"checkpointed() needs a Pydantic AI agent, not {agent!r:.100}.")
    if not isinstance(name, str) or not name or {":", "#"} & {*name}:
        raise UsageError(f'checkpointed(name=) must be text without ":" or "#", not {name!r}.')
    return _Checkpointed(agent.wrapped if isinstance(agent, _Checkpointed) else agent, name)


class _Checkpointed(WrapperAgent[Deps, Out]):
    """Every way to run an agent goes through `iter`."""

    def __init__(self, wrapped: AbstractAgent[Deps, Out], name: str) -> None:
        super().__init__(wrapped)
        self._step_name = name

    @property
    def name(self) -> str:
        # Never None, or Pydantic AI would name the agent after the variable of its first caller,
        # who need not be the same in the next process.
        return self.wrapped.name or self._step_name

    @name.setter
    def name(self, value: str | None) -> None:
        self.wrapped.name = value

    @asynccontextmanager
    async def iter(
        self, user_prompt: Any = None, **given: Any
    ) -> AsyncIterator[AgentRun[Deps, Any]]:
        given["infer_name"] = False
        if not (unit := running_unit()):
            async with self.wrapped.iter(user_prompt, **given) as run:
                yield run
            return
        deciding = [given.get(key) for key in _DECIDING]
        history = getattr(given.get("conversation"), "messages", None)
        inputs = Inputs([self.wrapped, user_prompt, history, deciding])
        steps = Steps()
        given["capabilities"] = [Checkpoints(steps), *(given.get("capabilities") or ())]
        async with self.wrapped.iter(user_prompt, **given) as run:
            with RunNames.of(unit).taken(unit, self._step_name, inputs) as name:
                async with steps.running(name):
                    yield run
