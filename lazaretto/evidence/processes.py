"""Looks at processes from outside: a run with its subprocesses, and the container's memory.

Both versions of cgroups are read.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# Set in the environment of a run, so that its subprocesses can be found once they are orphans.
RUN_VARIABLE = "LAZARETTO_RUN"
DUMP_SIGNAL = signal.SIGRTMAX - 3 if sys.platform == "linux" else signal.SIGUSR2
_HAS_PROC = sys.platform == "linux"
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
# Fields of /proc/PID/stat, counted from the one after the name.
_STATE = 0
_STARTED = 19
_EXIT_STATUS = 49


def _read(path: str) -> bytes:
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 4096)
        finally:
            os.close(file)
    except (FileNotFoundError, ProcessLookupError):
        return b""


def sleep_while_alive(pids: Iterable[int], seconds: float) -> bool:
    """Sleep, and return whether all these processes are still alive.

    It returns False as soon as one of them ends, and at once where the system cannot wait for that.
    """
    if not hasattr(os, "pidfd_open"):
        return False
    with suppress(OSError), ExitStack() as opened:
        exits = select.poll()
        for pid in pids:
            opened.callback(os.close, handle := os.pidfd_open(pid))
            exits.register(handle, select.POLLIN)
        return not exits.poll(seconds * 1000)
    return False


class ProcessTree:
    """Lets a watcher measure, freeze and kill a run with all that it has started."""

    def __init__(self, pid: int, token: str) -> None:
        self._pid = pid
        self._token = token
        self._head: psutil.Process | None = None
        self._descendants: set[psutil.Process] = set()
        self._started = b""
        with suppress(psutil.Error):
            self._head = psutil.Process(pid)

    def alive(self) -> bool:
        if _HAS_PROC:
            fields = self._stat()
            return bool(fields) and fields[_STATE] not in b"ZX"
        with suppress(psutil.Error):
            head = self._head
            return bool(head and head.is_running() and head.status() != psutil.STATUS_ZOMBIE)
        return False

    def _stat(self) -> list[bytes]:
        """Return the fields of /proc/PID/stat, or none once the process is gone.

        A watcher asks too often for psutil.
        """
        if fields := _read(f"/proc/{self._pid}/stat").rpartition(b")")[2].split():
            self._started = self._started or fields[_STARTED]
        # A later process may have the same id.
        return fields if fields and self._head and fields[_STARTED] == self._started else []

    def exit_code(self) -> int | None:
        """Return the exit code, which Linux keeps until the parent has collected the process."""
        with suppress(IndexError, ValueError):
            if (fields := self._stat())[_STATE] == b"Z":
                return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS]))
        return None

    def look_for_descendants(self) -> None:
        with suppress(psutil.Error):
            head = self._head if self._may_have_children() else None
            found = head.children(recursive=True) if head else []
            self._descendants = {each for each in self._descendants if each.is_running()} | {*found}

    def _may_have_children(self) -> bool:
        """Return whether to look for children.

        To find them, psutil reads every process of the machine.
        """
        if not _LISTS_CHILDREN:
            return True
        threads = f"/proc/{self._pid}/task"
        with suppress(OSError):
            return any(_read(f"{threads}/{each}/children") for each in os.listdir(threads))
        return False

    def memory(self) -> int:
        """Resident bytes. Of a subprocess only its own pages count: a fork shares the rest."""
        total = 0
        with suppress(psutil.Error):
            total += self._head.memory_info().rss if self._head else 0
        for each in self._descendants:
            with suppress(psutil.Error):
                total += each.memory_full_info().uss
        return total

    def signal(self, number: int) -> None:
        with suppress(psutil.Error):
            if self._head:
                self._head.send_signal(number)

    def kill_known_descendants(self) -> None:
        for each in self._descendants:
            with suppress(psutil.Error):
                each.kill()

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)
        deadline = time.monotonic() + 0.2
        with suppress(psutil.Error):
            while self._head and self._head.status() != psutil.STATUS_STOPPED:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.001)

    def end_descendants(self) -> None:
        # Repeated, because one of them may be starting another right now.
        for _ in range(5):
            doomed = self._descendants | set(filter(self._marked, psutil.process_iter()))
            for each in list(doomed):
                with suppress(psutil.Error):
                    doomed.update(each.children(recursive=True))
            for each in doomed:
                with suppress(psutil.Error):
                    each.kill()
            self._descendants = set()
            if not doomed:
                return

    def _marked(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            return process.environ().get(RUN_VARIABLE) == self._token
        return False


# Version 1 has no word for "no limit", only a number near the largest.
_UNLIMITED = 2**60


@dataclass(frozen=True)
class MemoryGroup:
    """The cgroup whose limit is the first that we would reach."""

    folder: Path
    is_v2: bool

    def limit(self) -> int | None:
        """Return the limit in bytes. It can be changed while the container runs."""
        with suppress(OSError, ValueError):
            if self.is_v2:
                return int((self.folder / "memory.max").read_text())
            found = int((self.folder / "memory.limit_in_bytes").read_text())
            return found if found < _UNLIMITED else None
        return None

    def in_use(self) -> int:
        """Return the bytes that the kernel cannot drop: anonymous memory and tmpfs.

        It can drop the page cache.
        """
        stat = _counts(self.folder / "memory.stat")
        names = ("anon", "shmem") if self.is_v2 else ("total_rss", "total_shmem")
        return sum(stat.get(name, 0) for name in names)


def limiting_group(root: Path = Path("/")) -> MemoryGroup | None:
    limits = {group: limit for group in _groups(root) if (limit := group.limit())}
    return min(limits, key=limits.__getitem__, default=None)


def oom_kills(root: Path = Path("/")) -> int:
    """Return how many processes the kernel has killed in our cgroup for lack of memory."""
    for group in _groups(root):
        with suppress(OSError, KeyError, ValueError):
            name = "memory.events" if group.is_v2 else "memory.oom_control"
            return _counts(group.folder / name)["oom_kill"]
    return 0


def _groups(root: Path) -> Iterator[MemoryGroup]:
    """Yield our own cgroup and those around it.

    In a container our own is often mounted as the outermost.
    """
    mounts = root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                home = mounts / "memory" if controllers else mounts
                own = Path(name.lstrip("/"))
                yield from (MemoryGroup(home / e, not controllers) for e in (own, *own.parents))


def _counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, path.read_text().splitlines())}
