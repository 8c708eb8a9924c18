"""A file of failed rows, which `failures --rows` writes and the same source can read."""

from typing import NamedTuple

# The column with each row's error. A source leaves it out, and knows such a file by it.
ERROR_COLUMN = "lazaretto_error"


class Rejects(NamedTuple):
    """The content of such a file, and its format as a file's extension."""

    form: str
    content: bytes
