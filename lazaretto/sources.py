"""Inputs that a resume can seek in. A checkpoint holds a cursor into one, never a copy of it."""

from lazaretto.errors import SourceChanged
from lazaretto.tasks.sources.base import Entry, Source
from lazaretto.tasks.sources.folder import files
from lazaretto.tasks.sources.objects import S3Object, s3
from lazaretto.tasks.sources.orm import queryset
from lazaretto.tasks.sources.paged import pages
from lazaretto.tasks.sources.query import sql
from lazaretto.tasks.sources.text.simple import jsonl, lines
from lazaretto.tasks.sources.text.table import csv

__all__ = [
    "Entry",
    "S3Object",
    "Source",
    "SourceChanged",
    "csv",
    "files",
    "jsonl",
    "lines",
    "pages",
    "queryset",
    "s3",
    "sql",
]
