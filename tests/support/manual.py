"""Reading the manual's code blocks, to run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.M | re.S)


def blocks(page):
    """Each code block of a page, as its language, its file name and its text."""
    return _BLOCK.findall((ROOT / page).read_text())


def save_files(page, folder):
    """Save each block that names a file, as a reader would."""
    for _, name, text in blocks(page):
        if name:
            (folder / name).write_text(text)


def command(page, start):
    """The one line in the page's shell blocks that starts like this."""
    lines = [line for kind, _, text in blocks(page) if kind == "sh" for line in text.splitlines()]
    [found] = [line for line in lines if line.startswith(start)]
    return found
