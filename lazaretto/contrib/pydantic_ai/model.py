"""A model whose requests are steps."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from pydantic_ai import ModelResponse
from pydantic_ai.exceptions import ModelRetry, SkipModelRequest
from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel

from lazaretto.contrib.pydantic_ai.steps import Call, Steps
from lazaretto.errors import UsageError
from lazaretto.tasks.unit import current_unit


class SteppedModel(WrapperModel):
    """Makes a model's request a step. One is made for each try at a turn's request."""

    def __init__(self, wrapped: Model, steps: Steps, turn: int) -> None:
        super().__init__(wrapped)
        self._steps = steps
        self._turn = turn

    async def request(self, *args: Any, **kwargs: Any) -> ModelResponse:
        return await self._step("model", partial(self.wrapped.request, *args, **kwargs))

    async def compact_messages(self, *args: Any, **kwargs: Any) -> ModelResponse:
        return await self._step("compact", partial(self.wrapped.compact_messages, *args, **kwargs))

    def request_stream(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "A checkpointed agent cannot stream inside a unit, since only a whole response is "
            "stored. Use run() or run_sync(), with no event_stream_handler."
        )

    async def _step(self, kind: str, send: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
        async def send_and_pay() -> ModelResponse:
            response = await send()
            _pay_for(response)
            return response

        call = Call(f"{kind}:{self._turn}", send_and_pay, answers=(ModelRetry, SkipModelRequest))
        response: ModelResponse = await self._steps.request(call)
        return response


def _pay_for(response: ModelResponse) -> None:
    price = response.usage.cost
    if price is None:
        with suppress(LookupError, ValueError):  # a model that has no known price
            price = response.cost().total_price
    turned_down = [each.usage.cost for each in response.failed_attempts or () if each.usage]
    for usd in (price, *turned_down):
        if usd is not None:
            current_unit().spent(usd=float(usd))
