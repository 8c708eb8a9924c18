"""The values in a job's log that its report shows."""

from typing import Any

from lazaretto.errors import CorruptLog
from lazaretto.model.tagged import untagged
from lazaretto.storage.log.rows import latest_output
from lazaretto.storage.log.writer import Log


def result_of(log: Log) -> Any:
    if not log.state.ending:
        return None
    try:
        return untagged(log.reader.values.read(log.state.ending.result, log.state.progressed))
    except CorruptLog as damage:
        return f"({damage})"


def last_output_of(log: Log) -> Any:
    found = latest_output(log, log.state.stage or "")
    return untagged(found[1]) if found else None
