"""Ends the stack's process groups when the command that started them ends, however it does.

Run as a script. Each line of input is a group to end, or its negative to forget one.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress


def _end(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        # To a worker this is a deploy, which costs its job no attempt.
        os.killpg(group, signal.SIGTERM)
        deadline = time.monotonic() + 4
        while time.monotonic() < deadline:
            time.sleep(0.02)
            os.killpg(group, 0)
        os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    groups: list[int] = []
    for number in map(int, sys.stdin):
        groups = [group for group in [*groups, number] if group > 0 and group != -number]
    for group in reversed(groups):
        _end(group)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
