"""The inner steps of one run of an agent: their names, and what each stores."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_ai import RunUsage
from pydantic_ai.exceptions import RunCancelled

from lazaretto import errors
from lazaretto.contrib.pydantic_ai import outcomes
from lazaretto.contrib.pydantic_ai.inputs import digest_of
from lazaretto.contrib.pydantic_ai.run_names import RunName, numbered
from lazaretto.tasks.unit import Unit, current_unit

# The key of a digest of the steps that led to a step. An output without it is an operator's.
_AFTER = "after_steps"
_USAGE = TypeAdapter(RunUsage)
_OURS = (errors.LazarettoError, errors.Fail, errors.Poison, errors.RetryLater)


class Call(NamedTuple):
    """What is to be a step.

    Attributes:
        name: the same on every attempt. A call that is made again gets a number after it.
        make: makes the call.
        options: for `Unit.astep`.
        answers: the exceptions that are stored as its outcome. Any other is a failure.
        used: after `make`, what other agents have used inside it.
        add_usage: is given that, with whether the call was made in this attempt.
    """

    name: str
    make: Callable[[], Awaitable[Any]]
    options: Mapping[str, Any] = {}
    answers: tuple[type[Exception], ...] = outcomes.ANSWERS
    used: Callable[[], RunUsage] = RunUsage
    add_usage: Callable[[RunUsage, bool], None] = lambda usage, was_made: None


class _Failure(NamedTuple):
    call: str
    step: str
    unit: Unit
    error: Exception


class Steps:
    """Belongs to one run, and is used on its event loop.

    A call that fails ends the unit's attempt, and is made again in the next. But if the agent
    recovers from the failure, as by a fallback, that is stored too: all later steps rest on it.
    """

    def __init__(self) -> None:
        self._run: RunName | None = None
        self._calls = Counter[tuple[str, str]]()
        self._ended: list[str] = []
        self._at_last_response = ""
        self._failures: list[_Failure] = []
        self._shielded: list[asyncio.Future[Any]] = []
        self._ours: Exception | None = None

    @asynccontextmanager
    async def running(self, name: RunName) -> AsyncIterator[None]:
        """Around the run."""
        self._run = name
        try:
            yield
            self._raise_if_swallowed()
            await self._store_failures(lambda call: True)
        except BaseException as error:
            may_finish = isinstance(error, Exception | errors.HandedOver | errors.OutcomeUnknown)
            if isinstance(error, RunCancelled) or not may_finish:
                for task in self._shielded:
                    task.cancel()
            raise
        finally:
            await asyncio.gather(*self._shielded, return_exceptions=True)

    async def request(self, call: Call) -> Any:
        self._raise_if_swallowed()
        with self.noting_our_errors():
            await self._store_failures(lambda failed: failed != call.name)
            response = await self._step(call, digest_of(sorted(self._ended)))
        self._at_last_response = digest_of(sorted(self._ended))
        return response

    async def tool(self, call: Call) -> Any:
        with self.noting_our_errors():
            self._name().check_before_a_tool()
        return await self.check(call)

    async def check(self, call: Call) -> Any:
        """For any other of the user's code that acts on the last response."""
        with self.noting_our_errors():
            return await self._step(call, self._at_last_response)

    @contextmanager
    def noting_our_errors(self) -> Iterator[None]:
        """A hook that tells the model of every error must not keep these from the unit."""
        try:
            yield
        except _OURS as error:
            self._ours = self._ours or error
            raise

    def _raise_if_swallowed(self) -> None:
        if self._ours:
            raise self._ours

    def _name(self) -> RunName:
        if not self._run:
            raise errors.UsageError(
                "A checkpointed agent cannot make a call before its run begins."
            )
        return self._run

    async def _step(self, call: Call, after: str) -> Any:
        unit = current_unit()
        self._calls[key := (unit.idempotency_key, call.name)] += 1
        step = f"{self._name().text}:{numbered(call.name, self._calls[key])}"
        is_the_runs_own = unit.idempotency_key == self._name().key
        was_made = False

        async def make() -> Any:
            nonlocal was_made
            was_made = True
            return await _outcome_of(call, step) | {_AFTER: after}

        if unit._opened().has_step(unit, f"{step}:error"):
            self._ended += [f"{step}:error"] * is_the_runs_own
            return outcomes.replay(await unit.astep(f"{step}:error", dict, returns=Any))
        try:
            stored = await self._shield(unit.astep(step, make, **call.options), call)
        except Exception as error:
            if is_the_runs_own and not isinstance(error, _OURS):
                self._ended.append(f"{step}:error")
                self._failures.append(_Failure(call.name, step, unit, error))
            raise
        await self._store_failures(lambda failed: failed == call.name)
        self._ended += [step] * is_the_runs_own
        if not (isinstance(stored, dict) and _AFTER in stored):
            return stored
        if stored[_AFTER] != after:
            raise errors.UsageError(
                f'The agent reached step "{step}" by other calls than when that step was stored. '
                "Put its tools and hooks back as they were and retry, or restart the job."
            )
        if "usage" in stored:
            call.add_usage(_USAGE.validate_python(stored["usage"]), was_made)
        return outcomes.replay(stored)

    def _shield(self, step: Awaitable[Any], call: Call) -> Awaitable[Any]:
        """Pydantic AI cancels the tools beside one that fails, which would leave this unknown."""
        if call.options.get("idempotent", True):
            return step
        self._shielded.append(task := asyncio.ensure_future(step))
        return asyncio.shield(task)

    async def _store_failures(self, is_recovered: Callable[[str], bool]) -> None:
        recovered = [each for each in self._failures if is_recovered(each.call)]
        self._failures = [each for each in self._failures if not is_recovered(each.call)]
        for _, step, unit, error in recovered:
            await unit.astep(f"{step}:error", outcomes.of_error, error, returns=Any)


async def _outcome_of(call: Call, step: str) -> dict[str, Any]:
    try:
        value = await call.make()
        write: Callable[[Any], dict[str, Any]] = outcomes.of_value
    except call.answers as answer:
        value = answer
        write = outcomes.of_error
    try:
        outcome = write(value)
    except errors.Rejected as error:
        raise errors.Rejected(f'Step "{step}" gave {error}') from None
    if (used := call.used()).has_values():
        outcome["usage"] = _USAGE.dump_python(used, mode="json")
    return outcome
