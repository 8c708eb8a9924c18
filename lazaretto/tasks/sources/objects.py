"""The path of `S3Object` in the messages and results that release 0.1 has pickled."""

from lazaretto.sources import S3Object

__all__ = ["S3Object"]
