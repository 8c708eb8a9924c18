"""Inputs for `job.map` that a resume can continue in, without reading them from the start.

A checkpoint stores a cursor into the input, and never a copy of it. So every worker must be able to
reach the input under the same path or URL. For another kind of input, subclass `Source`.
"""

from lazaretto.errors import SourceChanged
from lazaretto.sources._csv import csv
from lazaretto.sources._files import files
from lazaretto.sources._lines import jsonl, lines
from lazaretto.sources._pages import pages
from lazaretto.sources._parquet import parquet
from lazaretto.sources._queryset import queryset
from lazaretto.sources._s3 import S3Object, s3
from lazaretto.sources._sql import sql
from lazaretto.sources.base import Entry, Source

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
