"""What the kernel says of the memory of our container. Both versions of cgroups are read."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# Version 1 has no word for "no limit", only a number near the largest.
_UNLIMITED = 2**60


@dataclass(frozen=True)
class MemoryGroup:
    """The cgroup whose limit is the first that we would reach."""

    folder: Path
    is_v2: bool

    def limit(self) -> int | None:
        """In bytes. It can be changed while the container runs."""
        with suppress(OSError, ValueError):
            if self.is_v2:
                return int((self.folder / "memory.max").read_text())
            found = int((self.folder / "memory.limit_in_bytes").read_text())
            return found if found < _UNLIMITED else None
        return None

    def in_use(self) -> int:
        """What the kernel cannot drop, as it can the page cache: anonymous memory, and tmpfs."""
        stat = _counts(self.folder / "memory.stat")
        names = ("anon", "shmem") if self.is_v2 else ("total_rss", "total_shmem")
        return sum(stat.get(name, 0) for name in names)


def limiting_group(root: Path = Path("/")) -> MemoryGroup | None:
    limits = {group: limit for group in _groups(root) if (limit := group.limit())}
    return min(limits, key=limits.__getitem__, default=None)


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed in our cgroup for lack of memory."""
    for group in _groups(root):
        with suppress(OSError, KeyError, ValueError):
            name = "memory.events" if group.is_v2 else "memory.oom_control"
            return _counts(group.folder / name)["oom_kill"]
    return 0


def _groups(root: Path) -> Iterator[MemoryGroup]:
    """Our own and those around it. In a container our own is often mounted as the outermost."""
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
