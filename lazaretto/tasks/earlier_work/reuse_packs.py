"""A pack is one object with many inputs' hashes and their outputs, in groups."""

import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import zstandard
from pydantic_core import from_json, to_json

_MOST_BYTES = 2 * 2**20
# What an entry and a group take in a pack, beyond the output.
_ENTRY_BYTES = 40
_GROUP_BYTES = 100


class Group(NamedTuple):
    """Units that one job finished at one time. Of several for one hash, the latest counts."""

    job: str
    at: float
    # What one of them cost.
    usd: float
    ms: float
    hashes: list[str]
    # JSON text; or `@` and the name of a large value; or None for an output that was recalled.
    outputs: list[str | None]


def packed(groups: Iterable[Group]) -> Iterator[bytes]:
    held: list[Group] = []
    size = 0
    for group in groups:
        held.append(group)
        size += _GROUP_BYTES + sum(_ENTRY_BYTES + len(each or "") for each in group.outputs)
        if size >= _MOST_BYTES:
            yield _compressed(held)
            held = []
            size = 0
    yield from [_compressed(held)] if held else []


def _compressed(groups: list[Group]) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(to_json(groups))


def unpacked(key: str, data: bytes) -> list[Group]:
    try:
        return [Group(*each) for each in from_json(zstandard.decompress(data), cache_strings=False)]
    except (zstandard.ZstdError, ValueError, TypeError):
        logging.getLogger("lazaretto").warning(
            "The reuse= data in %s is damaged, so its units will run again.", key
        )
        return []
