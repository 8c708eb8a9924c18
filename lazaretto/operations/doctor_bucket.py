"""Its callers are moving to `doctor`."""

from lazaretto.operations.doctor import check_bucket, what_deleting_leaves

__all__ = ["check_bucket", "what_deleting_leaves"]
