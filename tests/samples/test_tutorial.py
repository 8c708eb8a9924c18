"""The tutorial's commands are run in order, and print what it shows."""

import re
import signal
from urllib.request import urlopen

import manual
import pytest
from servers import wait_for

PAGE = "docs/tutorial.md"


def in_general(text):
    """Without what differs between runs: ids, numbers, the folder and the columns' widths."""
    text = re.sub(r"\b[0-9a-f]{8}[0-9a-f-]*|\d+(\.\d+)?", "#", text)
    return " ".join(re.sub(r"\S*/\.lazaretto", "HOME", text).split())


def assert_shows(output, shown):
    rest = in_general(output)
    for line in map(in_general, shown.splitlines()):
        if line != "...":
            assert line in rest, output
            rest = rest.partition(line)[2]


class Reader:
    """Someone who follows the tutorial, with its two terminals."""

    def __init__(self, here):
        self.here = here
        self.dev = None
        self.flower = None
        self.printed = []

    def start_dev(self, line, shown):
        if self.dev:
            self.dev.send_signal(signal.SIGINT)
            self.dev.wait(60)
        log = self.here.path / "dev.log"
        log.write_text("")
        self.dev = self.here.start_shell(f"exec {line} >>dev.log 2>&1")
        self.flower = wait_for(lambda: re.search(r"Flower is at (\S+)\. ", log.read_text()))[1]
        assert_shows(log.read_text(), shown)

    def type(self, line, shown):
        if line.endswith(" dev"):
            return self.start_dev(line, shown)
        if line.startswith("kill"):
            # As a unit starts, so that the kill is well inside it.
            seen = max(3, len(self.calls()))
            wait_for(lambda: len(self.calls()) > seen)
        keeping = f'[ -f ids ] && . ./ids; {line} || exit; echo "JOB=$JOB REDO=$REDO" > ids'
        self.printed.append(self.here.shell(keeping))
        return assert_shows(self.printed[-1], shown)

    def edit(self, diff):
        assert "InvalidOperation" in urlopen(f"{self.flower}/quarantine").read().decode()
        old, new = (line[1:] for line in diff.splitlines())
        code = self.here.path / "tasks.py"
        code.write_text(code.read_text().replace(old, new))

    def calls(self):
        log = self.here.path / "calls.log"
        return re.findall(r"order (\d+)", log.read_text()) if log.exists() else []


@pytest.mark.long
def test_the_tutorial(here):
    manual.save_files(PAGE, here.path)
    reader = Reader(here)
    for kind, _, text in manual.blocks(PAGE):
        if kind == "diff":
            reader.edit(text)
        if kind == "console":
            for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.M):
                reader.type(line, shown)

    assert re.findall(r'Result +"(.*)"', "".join(reader.printed)) == ["590.00", "615.00"]
    assert "No worker" not in "".join(reader.printed)
    # Each order once, one more for the kill, two for order 60's retries, and one for the redo.
    assert (len(reader.calls()), reader.calls().count("60")) == (64, 4)
