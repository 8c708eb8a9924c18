"""The command line in an empty folder, with no settings."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil
from cluster import LAZARETTO
from servers import is_gone, wait_for


class Folder:
    def __init__(self, path):
        self.path, self._mark, self._started = path, uuid.uuid4().hex, []

    def start(self, *args, program=LAZARETTO, stdin=subprocess.DEVNULL, **environment):
        self._started.append(
            subprocess.Popen(
                [*program, *map(str, args)],
                cwd=self.path,
                env=os.environ | {"TEST_MARK": self._mark} | environment,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return self._started[-1]

    def start_shell(self, line, **environment):
        """A line as a reader of the manual would type it."""
        path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
        return self.start(line, program=["bash", "-c"], PATH=path, **environment)

    def shell(self, line, expect=0, **environment):
        """All that the line prints."""
        process = self.start_shell(f"exec 2>&1; {line}", **environment)
        out, _ = process.communicate(timeout=180)
        assert process.returncode == expect, out
        return out

    def cli(self, *args, expect=0, **options):
        process = self.start(*args, **options)
        out, err = process.communicate(timeout=120)
        assert process.returncode == expect, out + err
        return subprocess.CompletedProcess(args, expect, out, err)

    def json(self, *args, **options):
        return json.loads(self.cli(*args, "--json", **options).stdout)

    def processes(self):
        """All that our commands have started and that still runs."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                marked = process.environ().get("TEST_MARK") == self._mark
                # Redis writes its title over its environment, but keeps its output.
                logs_here = str(self.path) in os.readlink(f"/proc/{process.pid}/fd/1")
                if (marked or logs_here) and not is_gone(process.pid):
                    found.append(process)
        return found

    @property
    def store(self):
        return (self.path / ".lazaretto/store").as_uri()

    def kill_all(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        wait_for(lambda: not self.processes())

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
