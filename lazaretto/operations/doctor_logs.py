"""Its callers are moving to `doctor`."""

from lazaretto.operations.doctor import check_logs

__all__ = ["check_logs"]
