"""The body of a post to the webhook: text in the form of Slack's, and fields for programs."""

import html
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlencode

from lazaretto.evidence.masking import Masker
from lazaretto.formatting.text import plain
from lazaretto.model.summary import News, QuarantineEntry, WaitingJob
from lazaretto.quarantine.reports import diagnosis

_MOST_IDS = 100


def message(news: Sequence[News], flower_url: str | None) -> dict[str, Any]:
    """All of `news` has one topic. The fields that describe a single job are those of the first."""
    first = news[0]
    jobs = [*dict.fromkeys(each.job_id for each in news)]
    if isinstance(first, WaitingJob):
        lines, page, fields = _of_waiting(first, len(jobs))
    else:
        lines, page, fields = _of_entry(first, len(jobs), len(news))
    url = flower_url and f"{flower_url.rstrip('/')}/{page}"
    lines += (
        f"{'Job' if len(jobs) == 1 else 'First job'}: {first.job_id[:200]}",
        *filter(None, [url]),
    )
    return {
        "text": html.escape("\n".join(map(plain, lines)), quote=False),
        "mrkdwn": False,
        "unfurl_links": False,
        "event": first.status,
        "task": first.task,
        "job_id": first.job_id,
        "job_ids": jobs[:_MOST_IDS],
        "stage": first.stage,
        "detail": first.detail,
        "at": first.at.isoformat(),
        "url": url,
        **fields,
    }


def _counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def _of_waiting(first: WaitingJob, jobs: int) -> tuple[list[str], str, dict[str, Any]]:
    job = quote(first.job_id, safe="")
    if first.status == "review":
        what = _counted(jobs, "job waits", "jobs wait") + " for a review"
        page = f"reviews?job={job}" if jobs == 1 else "reviews"
    elif first.status == "parked":
        what = _counted(jobs, "job was", "jobs were") + " parked in quarantine"
        page = f"jobs/{job}" if jobs == 1 else "quarantine"
    else:
        what = _counted(jobs, "job has spent its", "jobs have spent their") + " budget"
        page = f"jobs/{job}" if jobs == 1 else "jobs?state=paused"
    return [f"{what}: {first.task}", first.sentence], page, {"count": jobs}


def _of_entry(
    first: QuarantineEntry, jobs: int, entries: int
) -> tuple[list[str], str, dict[str, Any]]:
    if first.status == "parked":
        count = jobs
        what = _counted(jobs, "job was", "jobs were") + " parked in quarantine"
    else:
        count = entries
        going_on = "the job goes on" if jobs == 1 else f"{jobs} jobs go on"
        what = f"{_counted(entries, 'unit was', 'units were')} {first.status}, and {going_on}"
    lines = [
        f"{what}: {first.task}",
        diagnosis(first)[:600],
        f"lazaretto quarantine list --fingerprint {first.fingerprint}",
    ]
    page = f"quarantine?{urlencode({'fingerprint': first.fingerprint})}"
    if entries == 1:
        page = f"quarantine/{quote(first.job_id, safe='')}?token={first.token}"
    fields = first.model_dump(include={"unit", "cause", "attempts", "fingerprint"})
    return lines, page, fields | {"count": count, "key": first.key and Masker().text(first.key)}
