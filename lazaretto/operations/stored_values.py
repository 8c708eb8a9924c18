"""The values in a job's log that its report shows."""

from contextlib import suppress
from typing import Any

from lazaretto.errors import CorruptLog
from lazaretto.model.events import Span
from lazaretto.model.tagged import untagged
from lazaretto.storage.log.rows import latest
from lazaretto.storage.log.writer import Log


def result_of(log: Log) -> Any:
    if not log.state.ending:
        return None
    try:
        return untagged(log.reader.values.read(log.state.ending.result, log.state.progressed))
    except CorruptLog as damage:
        return f"({damage})"


def last_output_of(log: Log) -> Any:
    with suppress(CorruptLog):
        if (stored := latest(log, log.state.stage or "")) and stored.size < 2**20:
            value = log.reader.values.read(stored, 0)
            return untagged(value["outputs"][-1] if isinstance(stored, Span) else value)
    return None
