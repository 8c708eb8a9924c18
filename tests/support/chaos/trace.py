"""A file of what really happened, which every process of a run adds to.

Its clock is the monotonic one, which all hosts share and no fault skews.
"""

import json
import os
import time
from pathlib import Path


def folder():
    return Path(os.environ["CHAOS_FOLDER"])


def trace(what, **facts):
    line = json.dumps({"what": what, "at": time.monotonic(), **facts}) + "\n"
    descriptor = os.open(folder() / "trace", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    try:
        os.write(descriptor, line.encode())
    finally:
        os.close(descriptor)


class TraceReader:
    """Follows a trace as it grows."""

    def __init__(self, path):
        self._path = path
        self._offset = 0

    def news(self):
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            whole_lines = file.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in whole_lines)
        # A process that is killed in mid-write leaves half a line in front of the next one.
        return [json.loads(line[line.rfind(b'{"what": ') :]) for line in whole_lines]
