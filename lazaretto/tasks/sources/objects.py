"""The path under which pickles and exports name `S3Object`."""

from lazaretto.sources import S3Object

__all__ = ["S3Object"]
