"""What a bucket does to a store's objects by itself: versions, locks and lifecycle rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from botocore.exceptions import ClientError

from lazaretto.storage.backends.s3 import S3Store

_NOT_READABLE_AT_ONCE = ("GLACIER", "DEEP_ARCHIVE")


@dataclass(frozen=True)
class Lifecycle:
    """As far as the keys may see it.

    Attributes:
        is_versioned: whether a deleted object stays, as an old version.
        is_locked: whether Object Lock keeps each new version for a time.
        rules_are_known: whether the rules could be read. The rest is empty without them.
        version_days: how long a rule lets an old version stay, if one removes them all.
        removes_markers: whether a rule removes the delete markers that are then left.
        harmful_rules: the names of those that delete or archive current objects.
    """

    is_versioned: bool
    is_locked: bool
    rules_are_known: bool
    version_days: int | None
    removes_markers: bool
    harmful_rules: list[str]


def lifecycle_of(store: S3Store) -> Lifecycle:
    """Only reads."""
    client = store.bucket.client
    lock = _ask(store, client.get_object_lock_configuration) or {}
    found = _ask(store, client.get_bucket_lifecycle_configuration)
    rules = [rule for rule in (found or {}).get("Rules", []) if rule["Status"] == "Enabled"]
    whole = [rule for rule in rules if _takes_in_all(rule, store.prefix)]
    expiries = (rule.get("NoncurrentVersionExpiration", {}) for rule in whole)
    days = [e["NoncurrentDays"] for e in expiries if e and not e.get("NewerNoncurrentVersions")]
    return Lifecycle(
        is_versioned=_is_versioned(store),
        is_locked="Rule" in lock.get("ObjectLockConfiguration", {}),
        rules_are_known=found is not None,
        version_days=min(days, default=None),
        removes_markers=any(
            rule.get("Expiration", {}).get("ExpiredObjectDeleteMarker") for rule in whole
        ),
        harmful_rules=[rule.get("ID", "") for rule in rules if _harms(rule, store.prefix)],
    )


def _ask(store: S3Store, call: Callable[..., Any], **more: str) -> Mapping[str, Any] | None:
    """Empty if the bucket has no such thing, and None if we may not know."""
    with store.bucket.errors():
        try:
            answer: Mapping[str, Any] = call(Bucket=store.bucket.name, **more)
        except ClientError as error:
            return {} if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404 else None
    return answer


def _is_versioned(store: S3Store) -> bool:
    client = store.bucket.client
    if (found := _ask(store, client.get_bucket_versioning)) is not None:
        # While it is suspended, the versions from before stay.
        return found.get("Status") in ("Enabled", "Suspended")
    # Keys that may not ask are still told an object's version.
    keys = (f"{store.prefix}jobs/{name}" for name in store.names("jobs", limit=3))
    heads = (_ask(store, client.head_object, Key=key) or {} for key in keys)
    return any(head.get("VersionId", "null") != "null" for head in heads)


def _conditions(rule: Mapping[str, Any]) -> dict[str, Any]:
    given = rule.get("Filter", {})
    return {"Prefix": rule.get("Prefix", ""), **given.get("And", given)}


def _takes_in_all(rule: Mapping[str, Any], prefix: str) -> bool:
    conditions = _conditions(rule)
    return prefix.startswith(conditions.pop("Prefix")) and not any(conditions.values())


def _harms(rule: Mapping[str, Any], prefix: str) -> bool:
    conditions = _conditions(rule)
    theirs = conditions["Prefix"]
    folders = [prefix + name for name in ("logs/", "jobs/", "live/", "parked/")]
    meets = any(ours.startswith(theirs) or theirs.startswith(ours) for ours in folders)
    expiry = rule.get("Expiration", {})
    archives = any(
        t.get("StorageClass") in _NOT_READABLE_AT_ONCE for t in rule.get("Transitions", [])
    )
    needs_tags = conditions.get("Tag") or conditions.get("Tags")  # and our objects have none
    return meets and not needs_tags and bool(expiry.get("Days") or expiry.get("Date") or archives)
