"""Telling people that a job was parked. Supervisors do it, off the path of any job."""

import json
import logging
import urllib.request
from http.client import HTTPException

from lazaretto.formatting.text import plain
from lazaretto.model.summary import QuarantineEntry
from lazaretto.quarantine.reports import diagnosis
from lazaretto.signals import job_quarantined
from lazaretto.storage.backends.base import Store
from lazaretto.storage.cache.alert_batches import AlertBatches
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.index import Index
from lazaretto.storage.log.reader import LogReader

_MOST_TRIES = 12

logger = logging.getLogger("lazaretto")


class Alerts:
    """Sends the signal for each new entry, and the webhook for each batch of like ones."""

    def __init__(self, store: Store, cache: Cache, webhook_url: str | None) -> None:
        self._store = store
        self._cache = cache
        self._webhook_url = webhook_url
        self._batches = AlertBatches(cache)

    def spread_news(self) -> None:
        store = self._store
        index = Index(self._cache)
        for entry in index.news(100):
            # A rebuilt index takes every parked job for news, so the store says who was told.
            told = LogReader(store, entry.log_id).told_key(f"{entry.place.id} {entry.at}")
            if not self._cache.turn(told, 60):
                continue
            if store.get(told) is None:
                if self._webhook_url:
                    self._batches.add(entry)
                job_quarantined.send(sender=entry.task, entry=entry)
                store.create(told, b"")
            index.told(entry)

    def call_webhook(self) -> None:
        url = self._webhook_url
        while url and (alerts := self._batches.take()):
            body = json.dumps(message(alerts.first, alerts.size)).encode()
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
            self._batches.done(alerts)


def message(entry: QuarantineEntry, count: int) -> dict[str, object]:
    """In the form of Slack's incoming webhooks."""
    jobs = "1 job was" if count == 1 else f"{count} jobs were"
    lines = [
        f"{jobs} parked in quarantine: {entry.task}",
        diagnosis(entry)[:600],
        f"lazaretto quarantine list --fingerprint {entry.fingerprint}",
        f"{'Job' if count == 1 else 'First job'}: {entry.job_id[:200]}",
    ]
    text = "\n".join(map(plain, lines))
    for character, name in {"&": "&amp;", "<": "&lt;", ">": "&gt;"}.items():
        text = text.replace(character, name)
    return {"text": text, "mrkdwn": False, "unfurl_links": False}
