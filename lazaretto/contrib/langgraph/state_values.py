"""The values in a graph's state that LangGraph's serializer would not give back as they are.

It makes a list of a tuple, a dict of a Counter and an offset of a time zone. A plain run passes
values from node to node in memory, so each such value is replaced by its tagged form.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send
from pydantic_core import from_json, to_json

from lazaretto.errors import Rejected
from lazaretto.model.tagged import TAG, is_tagged
from lazaretto.values.codec import Codec
from lazaretto.values.comparing import difference


class StateValues:
    """Packs and unpacks one graph's values. Its `schemas` may name classes that are local."""

    def __init__(self, schemas: Sequence[Any]) -> None:
        self._codec = Codec(known=schemas)

    def pack(self, value: Any, serde: SerializerProtocol) -> Any:
        """Return what `serde` has to store, so that `unpack` can give `value` back."""
        kind = type(value)
        if value is None or kind in (bool, float) or (kind is str and value.isascii()):
            return value
        if kind in (list, Send) or (kind is dict and all(map(_is_plain_key, value))):
            return _with_parts(value, partial(self.pack, serde=serde))
        if kind is not dict or not is_tagged(value):
            with suppress(Exception):  # the serializer may be the user's
                if not difference(value, serde.loads_typed(serde.dumps_typed(value))):
                    return value
        try:
            return {TAG: to_json(self._codec.encode(value)).decode()}
        except Rejected as error:
            raise Rejected(f"The graph's state holds {error}") from None

    def unpack(self, value: Any) -> Any:
        if not is_tagged(value):
            return _with_parts(value, self.unpack)
        try:
            return self._codec.decode(from_json(value[TAG]))
        except Rejected as error:
            raise Rejected(
                f"A value in the graph's stored state is of another type: {error}. Put the type "
                "back and retry, or restart the job."
            ) from None


def _is_plain_key(key: Any) -> bool:
    return (type(key) is str and key != TAG) or (type(key) is int and key.bit_length() < 64)


def _with_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is list:
        return [*map(change, value)]
    if type(value) is dict:
        return {key: change(each) for key, each in value.items()}
    if type(value) is Send:
        value = copy(value)
        value.arg = change(value.arg)
    return value
