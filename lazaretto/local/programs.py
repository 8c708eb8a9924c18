"""Finding a server program, or installing conda-forge's build of it for this user."""

import asyncio
import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from lazaretto.errors import ConfigError


def redis_server(say: Callable[[str], object]) -> str:
    found = shutil.which("valkey-server") or shutil.which("redis-server")
    return found or from_conda_forge("valkey-server", "valkey-server", say)


def from_conda_forge(
    package: str, program: str, say: Callable[[str], object], cache: Path | None = None
) -> str:
    cache = cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lazaretto")
    prefix = cache / package
    path = prefix / "bin" / program
    complete = prefix / "complete"
    if complete.exists() and path.exists():
        return str(path)
    if not importlib.util.find_spec("rattler"):
        raise ConfigError(
            f"No {program} is on PATH. Install one, or install Lazaretto with its extra, as "
            "lazaretto[local], and it will fetch one for you."
        )
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (complete.exists() and path.exists()):
            say(f"No {program} is on PATH, so conda-forge's is being installed into {prefix}.")
            shutil.rmtree(prefix, ignore_errors=True)
            # Apart, because the installer leaves threads behind and we are about to fork.
            command = [sys.executable, "-m", __name__, package, str(prefix)]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode or not path.exists():
                reason = (done.stderr.strip().splitlines() or ["no reason given"])[-1]
                raise ConfigError(f"{package} could not be installed ({reason}). Put one on PATH.")
            complete.touch()
    return str(path)


async def _install(package: str, prefix: str) -> None:
    from rattler import VirtualPackage, install, solve

    found = await solve(["conda-forge"], [package], virtual_packages=VirtualPackage.detect())
    await install(found, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
    os._exit(0)
