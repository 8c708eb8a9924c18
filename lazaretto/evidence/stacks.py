"""Stacks as evidence: from an exception, or from what `faulthandler` wrote."""

import contextlib
import inspect
import linecache
import os
import re
import signal
import sysconfig
import traceback
from typing import Any, NamedTuple

from lazaretto import errors

PACKAGE = os.path.join(os.path.dirname(errors.__file__), "")
# Our frames are left out of a stack, and so of its fingerprint, but for those in these parts, which
# call the library as a job does. Notes are stored under fingerprints: this list must not change.
_LIKE_A_JOBS = tuple(
    PACKAGE + name for name in ("app.py", "cli/", "contrib/", "local/", "testing.py", "web/")
)
LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
# All that is outside these frames is the worker, and no part of a plain task.
_CELERYS_CALLERS = ("/celery/app/trace.py", "/celery/app/autoretry.py")
_CELERYS_FRAME = re.compile(r'^  File ".*/celery/app/\w+\.py", .*\n(?:    .*\n)*', re.MULTILINE)
_DUMPED = re.compile(r'  File "(.*)", line (\d+),? in (.*)')
_LONGEST = 8000


class Frame(NamedTuple):
    """One line of a stack."""

    file: str
    line: int
    function: str


class Stack(NamedTuple):
    """A stack as people read it, and the frames that go into a fingerprint."""

    text: str
    # The innermost frames of the user's code, without line numbers.
    frames: list[str]


def of_exception(error: BaseException, member: BaseException) -> Stack:
    """Of a group, the text shows every member, and the frames are those of `member`."""
    report = _report(error)
    own = report.stack if member is error else _report(member).stack
    frames = [Frame(each.filename, each.lineno or 0, each.name) for each in own or report.stack]
    pieces = (piece if len(piece) < 2000 else f"{piece[:2000]}...\n" for piece in report.format())
    return Stack(_shorten("".join(pieces)), _top(frames))


def _report(error: BaseException) -> traceback.TracebackException:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not (_is_ours(frame.filename) or frame.filename == contextlib.__file__)
    ]
    return report


def of_traceback(text: str, frames: list[Frame]) -> Stack:
    """From a traceback that another process has put into words, and its frames."""
    return Stack(_shorten(_CELERYS_FRAME.sub("", text)), _top(frames))


def task_function(task: Any) -> Any:
    """Return the function that a plain task's author wrote, without Celery's wrappers."""
    return inspect.unwrap(task.run)


def of_dump(dump: str) -> Stack:
    """The stack of the thread that crashed or, after a request for a dump, of the unit."""
    blocks = dump.split("\n\n")
    if "Fatal Python error" in dump:
        blocks.sort(key=lambda block: "Current thread" not in block)
    else:  # any thread may have taken the signal, and the main one is listed last
        blocks.reverse()
    return of_thread(next((block for block in blocks if frames_in(block)), ""))


def of_thread(dump: str) -> Stack:
    """From the part of a dump that is about one thread."""
    innermost_first = frames_in(dump)
    frames: list[Frame] = []
    for frame in innermost_first:
        if not (_is_ours(frame.file) or frame.file.endswith(_CELERYS_CALLERS)):
            frames.insert(0, frame)
        elif frames:
            break
    lines = ["Stack (most recent call last):\n"] if frames else []
    for file, line, function in frames:
        linecache.checkcache(file)
        lines.append(f'  File "{file}", line {line}, in {function}\n')
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source[:200]}\n")
    return Stack(_shorten("".join(lines)), _top(frames))


def frames_in(text: str) -> list[Frame]:
    """Those of a stack or of one thread's dump, in its own order."""
    return [Frame(file, int(line), function) for file, line, function in _DUMPED.findall(text)]


def _is_ours(file: str) -> bool:
    return file.startswith(PACKAGE) and not file.startswith(_LIKE_A_JOBS)


def _top(frames: list[Frame]) -> list[str]:
    # A job that is installed as a package has no frame outside the libraries.
    mine = [frame for frame in frames if not frame.file.startswith((*LIBRARIES, "<"))] or frames
    return [f"{os.path.basename(frame.file)}:{frame.function}" for frame in mine[:-4:-1]]


def _shorten(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    head = text[: _LONGEST // 4].rpartition("\n")[0]
    tail = text[-_LONGEST // 2 :].partition("\n")[2]
    return f"{head}\n  ...\n{tail}"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
