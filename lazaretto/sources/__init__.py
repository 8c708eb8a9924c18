"""Inputs that a resume can seek in. A checkpoint holds a cursor into one, never a copy of it."""

from lazaretto.errors import SourceChanged
from lazaretto.sources._csv import csv
from lazaretto.sources._files import files
from lazaretto.sources._lines import jsonl, lines
from lazaretto.sources._pages import pages
from lazaretto.sources._parquet import parquet
from lazaretto.sources._queryset import queryset
from lazaretto.sources._s3 import S3Object, s3
from lazaretto.sources._sql import sql
from lazaretto.sources.base import Source
from lazaretto.sources.entry import Entry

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
    "parquet",
    "queryset",
    "s3",
    "sql",
]
