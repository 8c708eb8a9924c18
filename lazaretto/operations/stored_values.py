"""Its callers are moving to `reports`."""

from lazaretto.operations.reports import result_of

__all__ = ["result_of"]
