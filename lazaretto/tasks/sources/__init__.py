"""Inputs that a resume can seek in. A checkpoint holds a cursor into one, never a copy of it."""

from lazaretto.tasks.sources.base import Entry, Source
from lazaretto.tasks.sources.folder import files

__all__ = ["Entry", "Source", "files"]
