"""Parkings that wait for the webhook, gathered by fingerprint."""

from typing import NamedTuple

from lazaretto.model.summary import QuarantineEntry
from lazaretto.storage.cache.client import Cache, Key

_GATHER_SECONDS = 5
# After a message, more of the same are gathered for this long.
_QUIET_SECONDS = 300
_SENDING_SECONDS = 60


class AlertBatch(NamedTuple):
    """What one webhook message tells of."""

    first: QuarantineEntry
    size: int
    tries: int


class AlertBatches:
    """The batches that are gathering or due. Supervisors add to them and take them."""

    _due = Key("bursts")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def add(self, entry: QuarantineEntry) -> None:
        fingerprint = entry.fingerprint
        due = self._cache.now() + _GATHER_SECONDS
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.rpush(self._cache.key("burst", fingerprint), entry.model_dump_json())
            batch.zadd(self._due, {fingerprint: due}, nx=True)
            batch.delete(self._cache.turn_key("bursts")).execute()

    def take(self) -> AlertBatch | None:
        with self._cache.redis() as client:
            while fingerprints := self._cache.take(self._due, 1, _SENDING_SECONDS):
                if alerts := self._open(fingerprints[0]):
                    return alerts
                client.zrem(self._due, fingerprints[0])
                if client.exists(self._cache.key("burst", fingerprints[0])):  # added just now
                    client.zadd(self._due, {fingerprints[0]: 0})
        return None

    def _open(self, fingerprint: str) -> AlertBatch | None:
        key = self._cache.key("burst", fingerprint)
        with self._cache.redis() as client:
            if not (first := client.lindex(key, 0)):
                return None
            tries = client.incr(self._cache.key("burst-tries", fingerprint))
            return AlertBatch(QuarantineEntry.model_validate_json(first), client.llen(key), tries)

    def retry(self, alerts: AlertBatch, seconds: float) -> None:
        with self._cache.redis() as client:
            client.zadd(self._due, {alerts.first.fingerprint: self._cache.now() + seconds})

    def done(self, alerts: AlertBatch) -> None:
        fingerprint = alerts.first.fingerprint
        self.retry(alerts, _QUIET_SECONDS)
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.ltrim(self._cache.key("burst", fingerprint), alerts.size, -1)
            batch.delete(self._cache.key("burst-tries", fingerprint)).execute()
