"""How ids and numbers become parts of keys."""

import hashlib
import re
import uuid
from datetime import datetime

_PLAIN = re.compile(r"[a-z0-9][a-z0-9_-]{0,99}")
_OF_TASK = "--task-"


def job_key(job_id: str) -> str:
    """Any text as one harmless path segment, also on a file system that ignores case."""
    if _PLAIN.fullmatch(job_id):
        return job_id
    return f"~{short_hash(job_id)}"


def task_log_id(task_id: str, message_digest: str = "") -> str:
    """The id of the log of one message of a plain task. With no digest, how all of them begin.

    It is not the task's id, since many messages may have that, and so may a job.
    """
    is_usable = len(task_id) <= 80 and job_key(task_id) == task_id
    return f"{task_id if is_usable else short_hash(task_id)}{_OF_TASK}{message_digest[:12]}"


def task_logs_start(log_id: str) -> str:
    """How the ids of all logs of the same plain task begin, or "" for the id of a job."""
    found = re.fullmatch(f"(.+{_OF_TASK})[0-9a-f]{{12}}x*", log_id) if _OF_TASK in log_id else None
    return found[1] if found else ""


def looks_like_child(job_id: str) -> bool:
    """The id of a shard or a child is a UUID of version 5, and Celery's own are of version 4."""
    return len(job_id) == 36 and job_id[13:15] == "-5"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def newest_first(number: int) -> str:
    """A name that sorts before those of smaller numbers, so that one listing finds the last."""
    return f"{10**12 - number:012d}-{number}"


def number_of(name: str) -> int | None:
    """The inverse of `newest_first`. None for an object that is not ours."""
    number = name.rpartition("-")[2]
    return int(number) if number.isdecimal() and newest_first(int(number)) == name else None


def timed_name(at: datetime) -> str:
    """A new name, which sorts by `at`."""
    return f"{at:%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:8]}"


def first_markers(job_id: str) -> dict[str, bytes]:
    """Return the objects by which a job that has been accepted is found, by their keys."""
    return {f"{folder}/{job_key(job_id)}": job_id.encode() for folder in ("live", "jobs")}
