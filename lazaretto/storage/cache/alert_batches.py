"""News that waits for the webhook, gathered by what it is about."""

from typing import NamedTuple

from lazaretto.model.summary import NEWS, News
from lazaretto.storage.cache.client import Cache, Key

_GATHER_SECONDS = 5
# After a message, more of the same are gathered for this long.
_QUIET_SECONDS = 300
_SENDING_SECONDS = 60
# A burst of failed plain tasks is over after a pause of this length.
_PAUSE_SECONDS = 30


class AlertBatch(NamedTuple):
    """What one webhook message tells of."""

    topic: str
    news: list[News]
    tries: int


class AlertBatches:
    """The batches that are gathering or due. Supervisors add to them and take them."""

    _due = Key("bursts")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def add(self, topic: str, news: News) -> None:
        due = self._cache.now() + _GATHER_SECONDS
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.rpush(self._cache.key("burst", topic), news.model_dump_json())
            batch.zadd(self._due, {topic: due}, nx=True)
            batch.delete(self._cache.lock_key("bursts")).execute()

    def cover_burst(self, topic: str) -> None:
        """Let the message that has just been sent stand for all that follow it without a pause."""
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.set(self._cache.key("burst-covered", topic), 1, ex=_PAUSE_SECONDS)
            batch.delete(self._cache.key("burst", topic)).execute()

    def goes_on(self, topic: str) -> bool:
        """Return whether news that comes now is part of a burst which a message stands for."""
        with self._cache.redis() as client:
            return bool(client.expire(self._cache.key("burst-covered", topic), _PAUSE_SECONDS))

    def take(self) -> AlertBatch | None:
        with self._cache.redis() as client:
            while topics := self._cache.take(self._due, 1, _SENDING_SECONDS):
                key = self._cache.key("burst", topic := topics[0])
                if news := client.lrange(key, 0, -1):
                    tries = client.incr(self._cache.key("burst-tries", topic))
                    return AlertBatch(topic, [*map(NEWS.validate_json, news)], tries)
                client.zrem(self._due, topic)
                if client.exists(key):  # added just now
                    client.zadd(self._due, {topic: 0})
        return None

    def retry(self, alerts: AlertBatch, seconds: float) -> None:
        with self._cache.redis() as client:
            client.zadd(self._due, {alerts.topic: self._cache.now() + seconds})

    def done(self, alerts: AlertBatch, *, was_sent: bool) -> None:
        self.retry(alerts, _QUIET_SECONDS if was_sent else _GATHER_SECONDS)
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.ltrim(self._cache.key("burst", alerts.topic), len(alerts.news), -1)
            batch.delete(self._cache.key("burst-tries", alerts.topic)).execute()
