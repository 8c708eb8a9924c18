"""What `doctor` and `gc` say of a bucket's versions and lifecycle rules."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lazaretto.operations.doctor import Finding, fine, problem, warning
from lazaretto.storage.backends.base import Store

if TYPE_CHECKING:
    from lazaretto.storage.backends.s3_lifecycle import Lifecycle

_CURE = (
    "Give the bucket a lifecycle rule with NoncurrentVersionExpiration and "
    "ExpiredObjectDeleteMarker."
)


def check_bucket(store: Store) -> Iterator[Finding]:
    if not (found := _lifecycle(store)):
        return
    if not found.is_versioned:
        yield fine("versioning", "The bucket is not versioned, so what is deleted is gone.")
    elif found.version_days is None:
        yield warning("versioning", _what_stays(found), _CURE)
    elif not found.removes_markers:
        detail = f"{_what_stays(found)} Its delete markers stay, and slow listings down."
        yield warning("versioning", detail, _CURE)
    else:
        yield fine("versioning", _what_stays(found))
    if found.harmful_rules:
        names = ", ".join(map(repr, found.harmful_rules))
        detail = f"The lifecycle rule {names} deletes or archives records that jobs still need."
        yield problem("lifecycle", detail, "Keep the store out of that rule, and set retention.")
    elif found.rules_are_known:
        yield fine("lifecycle", "No lifecycle rule deletes or archives the store's records.")


def what_deleting_leaves(store: Store) -> str:
    """Empty if it leaves nothing."""
    if not (found := _lifecycle(store)) or not found.is_versioned:
        return ""
    return _what_stays(found) + (f" {_CURE}" if found.version_days is None else "")


def _lifecycle(store: Store) -> "Lifecycle | None":
    if not store.url.startswith("s3:"):
        return None
    from lazaretto.storage.backends.s3 import S3Store  # boto3 is slow to import
    from lazaretto.storage.backends.s3_lifecycle import lifecycle_of

    return lifecycle_of(store) if isinstance(store, S3Store) else None


def _what_stays(found: "Lifecycle") -> str:
    if found.version_days is not None:
        until = f"for {found.version_days} more {'day' if found.version_days == 1 else 'days'}"
    elif found.rules_are_known:
        until = "permanently"
    else:
        until = "unless a lifecycle rule removes them (these credentials cannot read the rules)"
    locked = " Object Lock keeps them for its own period in any case." if found.is_locked else ""
    return (
        f"The bucket is versioned: a deleted job's data stays readable as old versions, {until}."
        f"{locked}"
    )
