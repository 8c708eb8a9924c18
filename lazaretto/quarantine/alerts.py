"""Telling people of what needs them. Supervisors do it, off the path of any job."""

import html
import json
import logging
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from http.client import HTTPException
from typing import Any
from urllib.parse import quote, urlencode

from lazaretto.evidence.masking import Masker
from lazaretto.formatting.text import counted, plain
from lazaretto.model.summary import News, QuarantineEntry, WaitingJob
from lazaretto.quarantine.reports import diagnosis
from lazaretto.settings import Settings
from lazaretto.signals import job_quarantined
from lazaretto.storage.backends.base import Store, all_names
from lazaretto.storage.cache.alert_batches import AlertBatches
from lazaretto.storage.cache.client import LONGEST_REST, Cache
from lazaretto.storage.cache.index import Index
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.naming import short_hash

_MOST_TRIES = 12
_NEWS_AT_ONCE = 500
_SEVERAL = "several-"

logger = logging.getLogger("lazaretto")


class Alerts:
    """Tells of each new entry and each job that waits for a person. A topic is one webhook."""

    def __init__(
        self,
        store: Store,
        cache: Cache,
        settings: Settings,
        on_entry: Callable[[QuarantineEntry], object],
    ) -> None:
        self._on_entry = on_entry
        self._store = store
        self._cache = cache
        self._webhook_url = settings.webhook_url
        self._flower_url = settings.flower_url
        self._batches = AlertBatches(cache)
        self._listed_in = lru_cache(1000)(self._read_list)

    def spread_news(self) -> None:
        # Before the look, since whoever adds news ends the turn.
        self._cache.try_lock("news", LONGEST_REST)
        index = Index(self._cache)
        by_log = defaultdict(list)
        if news := index.news(_NEWS_AT_ONCE):
            self._cache.unlock("news")
        for entry in news:
            by_log[entry.log_id].append(entry)
        for log_id, entries in by_log.items():
            folder = LogReader(self._store, log_id).told_folder
            named = {_name_of(entry): entry for entry in entries}
            ours = {
                name: e for name, e in named.items() if self._cache.try_lock(f"{folder}/{name}", 60)
            }
            if ours:
                self._tell(folder, ours)
                index.told([*ours.values()])

    def _tell(self, folder: str, entries: dict[str, News]) -> None:
        """Tell of those entries that are not told yet by the store, which outlasts a rebuild.

        There an object is named after one entry, or lists several that were told of together.
        """
        told = set(all_names(self._store, folder))
        for name in [name for name in told if name.startswith(_SEVERAL)]:
            told.update(self._listed_in(f"{folder}/{name}"))
        new = [name for name in entries if name not in told]
        for entry in map(entries.__getitem__, new):
            is_task = isinstance(entry, QuarantineEntry) and entry.task_log
            if self._webhook_url and not (is_task and self._batches.goes_on(_topic_of(entry))):
                self._batches.add(_topic_of(entry), entry)
            if isinstance(entry, WaitingJob):
                fields = {
                    "job_id": entry.job_id,
                    "task": entry.task,
                    "stage": entry.stage,
                    "unit": None,
                }
                level = logging.WARNING if entry.status in ("review", "pilot") else logging.ERROR
                logger.log(level, "%s", plain(entry.sentence), extra=fields)
            else:
                self._on_entry(entry)
                job_quarantined.send(sender=entry.task, entry=entry)
        if len(new) == 1:
            self._store.create(f"{folder}/{new[0]}", b"")
        elif listed := " ".join(new):
            self._store.create(f"{folder}/{_SEVERAL}{short_hash(listed)}", listed.encode())

    def _read_list(self, key: str) -> list[str]:
        return (self._store.get(key) or b"").decode().split()

    def call_webhook(self) -> None:
        url = self._webhook_url
        while url and (alerts := self._batches.take()):
            if not (news := self._still_true(alerts.news)):
                self._batches.done(alerts, was_sent=False)
                continue
            body = json.dumps(_message(news, self._flower_url)).encode()
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            try:
                urllib.request.urlopen(request, timeout=10).close()
            except (OSError, HTTPException, ValueError) as error:
                # Only the kind of error: its text may hold the URL, which is a secret.
                reason = getattr(error, "code", None) or type(error).__name__
                last = alerts.tries >= _MOST_TRIES
                logger.warning(
                    "The webhook failed (%s); %s.", reason, "giving up" if last else "retrying"
                )
                if not last:
                    self._batches.retry(alerts, 2 ** (alerts.tries - 1))
                    continue
            if isinstance(news[0], QuarantineEntry) and news[0].task_log:
                self._batches.cover_burst(alerts.topic)
            self._batches.done(alerts, was_sent=True)

    def _still_true(self, news: list[News]) -> list[News]:
        """Leave out the jobs that someone has seen to while the batch was gathering."""
        if not isinstance(news[0], WaitingJob):
            return news
        jobs = Index(self._cache).summaries([each.log_id for each in news])
        waiting = {(job.id, _name_of(job.waits_for_person)) for job in jobs if job.waits_for_person}
        return [each for each in news if (each.log_id, _name_of(each)) in waiting]


def _name_of(news: News) -> str:
    if isinstance(news, WaitingJob):
        return short_hash(f"{news.status} {news.seq}")
    return short_hash(f"{news.place.id} {news.at}")


def _topic_of(news: News) -> str:
    about = news.task if isinstance(news, WaitingJob) else news.fingerprint
    return f"{news.status}-{short_hash(about)}"


_MOST_IDS = 100


def _message(news: Sequence[News], flower_url: str | None) -> dict[str, Any]:
    """Return the body of a post to the webhook: text in Slack's form, and fields for programs.

    All of `news` has one topic. The fields that describe a single job are those of the first.
    """
    first = news[0]
    jobs = [*dict.fromkeys(each.job_id for each in news)]
    if isinstance(first, WaitingJob):
        lines, page, fields = _of_waiting(first, len(jobs))
    else:
        lines, page, fields = _of_entry(first, len(jobs), len(news))
    url = flower_url and f"{flower_url.rstrip('/')}/{page}"
    noun = "task" if isinstance(first, QuarantineEntry) and first.task_log else "job"
    lines += (
        f"{noun.title() if len(jobs) == 1 else f'First {noun}'}: {first.job_id[:200]}",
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


def _of_waiting(first: WaitingJob, jobs: int) -> tuple[list[str], str, dict[str, Any]]:
    job = quote(first.job_id, safe="")
    if first.status == "review":
        what = counted(jobs, "job waits", "jobs wait") + " for a review"
        page = f"reviews?job={job}" if jobs == 1 else "reviews"
    elif first.status == "parked":
        what = counted(jobs, "job was", "jobs were") + " parked in quarantine"
        page = f"jobs/{job}" if jobs == 1 else "quarantine"
    else:
        what = counted(jobs, "job has spent its", "jobs have spent their") + " budget"
        if first.status == "pilot":
            what = counted(jobs, "job has finished its", "jobs have finished their") + " pilot"
        page = f"jobs/{job}" if jobs == 1 else "jobs?state=paused"
    return [f"{what}: {first.task}", first.sentence], page, {"count": jobs}


def _of_entry(
    first: QuarantineEntry, jobs: int, entries: int
) -> tuple[list[str], str, dict[str, Any]]:
    if first.task_log:
        count = entries
        what = counted(entries, "task is", "tasks are") + " in quarantine so far"
    elif first.status == "parked":
        count = jobs
        what = counted(jobs, "job was", "jobs were") + " parked in quarantine"
    else:
        count = entries
        going_on = "the job goes on" if jobs == 1 else f"{jobs} jobs go on"
        what = f"{counted(entries, 'unit was', 'units were')} {first.status}, and {going_on}"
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
