"""The values in a graph's state that LangGraph's serializer would not give back as they are.

It makes a list of a tuple, a dict of a Counter and an offset of a time zone. A plain run passes
values from node to node in memory, so each such value is replaced by its tagged form.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from types import NoneType
from typing import Any

from langchain_core.load import Serializable
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Send
from pydantic_core import from_json, to_json

from lazaretto.errors import Rejected
from lazaretto.model.tagged import TAG, is_tagged
from lazaretto.values.codec import Codec
from lazaretto.values.comparing import difference
from lazaretto.values.plain import built_in_bytes
from lazaretto.values.unset import unset_fields, with_unset


class StateValues:
    """Packs and unpacks one graph's values. Its `schemas` may name classes that are local."""

    def __init__(self, schemas: Sequence[Any]) -> None:
        self._codec = Codec(known=schemas)

    def pack(self, value: Any, serde: SerializerProtocol) -> Any:
        """Return what `serde` has to store, which is `value` itself if it needs no `unpack`."""
        kind = type(value)
        if kind in (str, float, bool, NoneType) or (kind is int and value.bit_length() < 64):
            return value
        if (written := built_in_bytes(value)) and TAG.encode() not in written:
            with suppress(Exception):  # the serializer may be the user's
                if built_in_bytes(serde.loads_typed(serde.dumps_typed(value))) == written:
                    return value
        if kind in (list, Send) or (kind is dict and all(map(_is_plain_key, value))):
            return _with_parts(value, partial(self.pack, serde=serde))
        if kind is not dict or not is_tagged(value):
            with suppress(Exception):
                if not difference(value, serde.loads_typed(serde.dumps_typed(value))):
                    # LangChain's messages are many, and never have all their fields given.
                    unset = None if isinstance(value, Serializable) else unset_fields(value)
                    return {TAG: "", "value": value, "unset": unset} if unset else value
        try:
            return {TAG: to_json(self._codec.encode(value)).decode()}
        except Rejected as error:
            raise Rejected(f"The graph's state holds {error}") from None

    def unpack(self, value: Any) -> Any:
        if not is_tagged(value):
            return _with_parts(value, self.unpack)
        if "unset" in value:
            return with_unset(value["value"], value["unset"])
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
    """Return `value` with each of its parts changed, or `value` itself if none of them is."""
    kind = type(value)
    if kind not in (list, dict, Send):
        return value
    parts = [value.arg] if kind is Send else value.values() if kind is dict else value
    changed = [*map(change, parts)]
    if all(map(operator.is_, parts, changed)):
        return value
    if kind is Send:
        value = copy(value)
        [value.arg] = changed
        return value
    return dict(zip(value, changed, strict=True)) if kind is dict else changed
