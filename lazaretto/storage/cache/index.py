"""Summaries of jobs in Redis, so that lists and supervisors need not read logs."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from pydantic import TypeAdapter

from lazaretto.model.summary import (
    NEWS,
    News,
    Progress,
    QuarantineEntry,
    Running,
    Summary,
    with_children,
)
from lazaretto.storage.cache.client import Cache, Key, in_batches
from lazaretto.storage.cache.counters import COUNTERS, series
from lazaretto.storage.cache.latest_records import LatestRecords
from lazaretto.storage.cache.transactions import transaction

RECENT_JOBS = 1000
_RECENT_SECONDS = 7 * 86400
_RUNNING = TypeAdapter(list[Running])

# The keys are the set of fingerprints, and the group of the one that is given.
_DROP_IF_EMPTY = """
if redis.call('EXISTS', KEYS[2]) == 0 then redis.call('SREM', KEYS[1], ARGV[1]) end
"""


class Index:
    """Written after a change of a log, and never trusted over the log."""

    _live = Key("live")
    _recent = Key("recent")
    _owners = Key("owners")
    _news = Key("news")
    _queue = Key("queue")
    _entries = Key("entries")
    _fingerprints = Key("fingerprints")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._latest = LatestRecords(cache)

    def put(self, summary: Summary) -> Summary | None:
        """Store a summary, unless a later one is there. Returns the one that was there."""
        key = self._cache.key("job", summary.id)

        def change(batch: Any) -> Summary | None:
            old = Summary.model_validate_json(found) if (found := batch.get(key)) else None
            if old and old.seq > summary.seq:
                return old
            batch.multi()
            batch.set(key, summary.model_dump_json())
            self._file(batch, summary)
            if not old or old.seq < summary.seq:
                self._latest.note(batch, summary)
            for name, amount in _increases(old, summary) if old else ():
                batch.hincrbyfloat(self._cache.key(COUNTERS), name, amount)
            waited = old.waits_for_person if old else None
            self._note_waiting(batch, waited, summary.waits_for_person)
            before = {entry.model_dump_json(): entry for entry in old.entries} if old else {}
            after = {entry.model_dump_json(): entry for entry in summary.entries}
            self._remove_entries(batch, [before[text] for text in before.keys() - after.keys()])
            self._add_entries(batch, {text: after[text] for text in after.keys() - before.keys()})
            return old

        with self._cache.redis() as client:
            return transaction(client, change, key)

    def _note_waiting(self, batch: Any, old: News | None, new: News | None) -> None:
        if old and old != new:
            batch.srem(self._news, old.model_dump_json())
        if new and old != new:
            batch.sadd(self._news, new.model_dump_json()).delete(self._cache.turn_key("news"))

    def _remove_entries(self, batch: Any, entries: list[QuarantineEntry]) -> None:
        for fingerprint, group in _by_fingerprint(entries).items():
            for names in in_batches(map(_name, group)):
                batch.hdel(self._entries, *names)
                batch.zrem(self._queue, *names).zrem(self._group(fingerprint), *names)
            batch.eval(_DROP_IF_EMPTY, 2, self._fingerprints, self._group(fingerprint), fingerprint)

    def _add_entries(self, batch: Any, entries: dict[str, QuarantineEntry]) -> None:
        """Each comes with its JSON."""
        for texts in in_batches(entries):
            batch.hset(self._entries, mapping={_name(entries[text]): text for text in texts})
            batch.sadd(self._news, *texts).delete(self._cache.turn_key("news"))
            for fingerprint, group in _by_fingerprint(map(entries.__getitem__, texts)).items():
                times = {_name(entry): entry.at.timestamp() for entry in group}
                batch.zadd(self._queue, times).zadd(self._group(fingerprint), times)
                batch.sadd(self._fingerprints, fingerprint)

    def forget(self, job_id: str) -> None:
        keys = [self._cache.key(name, job_id) for name in ("job", "progress", "running")]

        def change(batch: Any) -> None:
            found = batch.get(keys[0])
            batch.multi()
            if old := found and Summary.model_validate_json(found):
                self._remove_entries(batch, old.entries)
                self._note_waiting(batch, old.waits_for_person, None)
                for texts in in_batches(entry.model_dump_json() for entry in old.entries):
                    batch.srem(self._news, *texts)
            batch.zrem(self._live, job_id).zrem(self._recent, job_id).hdel(self._owners, job_id)
            batch.delete(*keys)

        with self._cache.redis() as client:
            transaction(client, change, keys[0])

    def open_ids(self) -> set[str]:
        """The jobs whose logs may yet grow, as far as we know: unfinished, or with an entry."""
        with self._cache.redis() as client:
            parked = (json.loads(name)[0] for name, _ in client.zscan_iter(self._queue, count=1000))
            return {*client.zrange(self._live, 0, -1), *parked}

    def recent_ids(self) -> list[str]:
        with self._cache.redis() as client:
            return list(client.zrange(self._recent, 0, -1))

    def news(self, limit: int) -> list[News]:
        """What was new to this index, and nobody has been told of."""
        with self._cache.redis() as client:
            return [*map(NEWS.validate_json, client.srandmember(self._news, limit))]

    def told(self, news: list[News]) -> None:
        with self._cache.redis() as client:
            for texts in in_batches(each.model_dump_json() for each in news):
                client.srem(self._news, *texts)

    def _file(self, batch: Any, summary: Summary) -> None:
        created = {summary.id: summary.created_at.timestamp() if summary.created_at else 0}
        if summary.lease:
            batch.hset(self._owners, summary.id, summary.lease)
        else:
            batch.hdel(self._owners, summary.id)
            batch.delete(*(self._cache.key(name, summary.id) for name in ("progress", "running")))
        if summary.phase != "finished":
            batch.zadd(self._live, created).zrem(self._recent, summary.id)
            return
        batch.zrem(self._live, summary.id).zadd(self._recent, created)
        batch.zremrangebyrank(self._recent, 0, -RECENT_JOBS - 1)
        if not summary.entries:
            batch.expire(self._cache.key("job", summary.id), _RECENT_SECONDS)

    def put_progress(self, job_id: str, progress: Progress, running: list[Running]) -> None:
        """Fresher than the summary, which is written only when the job changes hands."""
        with self._cache.redis() as client, client.pipeline(transaction=False) as batch:
            batch.set(self._cache.key("progress", job_id), progress.model_dump_json(), ex=86400)
            batch.set(self._cache.key("running", job_id), _RUNNING.dump_json(running), ex=86400)
            batch.execute()

    def running(self, job_ids: list[str]) -> list[Running]:
        found = self._cache.values(self._cache.key("running", job_id) for job_id in job_ids)
        return [each for text in found if text for each in _RUNNING.validate_json(text)]

    def get(self, job_id: str) -> Summary | None:
        return next(self.summaries([job_id]), None)

    def owners(self) -> dict[str, str]:
        """The lease that each running job runs under."""
        with self._cache.redis() as client:
            return dict(client.hgetall(self._owners))

    def disown(self, job_id: str) -> None:
        with self._cache.redis() as client:
            client.hdel(self._owners, job_id)

    def live(self) -> Iterator[Summary]:
        return self._shelf(self._live)

    def recent(self) -> Iterator[Summary]:
        return self._shelf(self._recent)

    def _shelf(self, key: str) -> Iterator[Summary]:
        with self._cache.redis() as client:
            ids = client.zrange(key, 0, -1)
        for batch in in_batches(ids):
            yield from self.summaries(batch)

    def summaries(self, ids: list[str]) -> Iterator[Summary]:
        """Of those of these jobs that the index knows."""
        found = self._cache.values(self._cache.key(k, i) for i in ids for k in ("job", "progress"))
        for stored, fresher in zip(found[::2], found[1::2], strict=True):
            if stored:
                summary = Summary.model_validate_json(stored)
                if fresher and summary.phase == "running":
                    progress = Progress.model_validate_json(fresher)
                    summary = summary.model_copy(update={"progress": progress})
                children = [*self.summaries(summary.children)] if summary.children else []
                yield with_children(summary, children) if children else summary

    def groups(self) -> list[tuple[QuarantineEntry, int, datetime]]:
        """For each fingerprint: its oldest entry, how many it has, and when the newest came."""
        with self._cache.redis() as client, client.pipeline() as batch:
            for key in map(self._group, client.smembers(self._fingerprints)):
                batch.zrange(key, 0, 0).zcard(key).zrange(key, -1, -1, withscores=True)
            replies = batch.execute()
        found = {
            oldest[0]: (count, datetime.fromtimestamp(newest[0][1], UTC))
            for oldest, count, newest in zip(
                replies[::3], replies[1::3], replies[2::3], strict=True
            )
            if count
        }
        return [(entry, *found[_name(entry)]) for entry in self._read(list(found))]

    def entries(
        self, fingerprints: list[str] | None, offset: int, limit: int | None
    ) -> list[QuarantineEntry]:
        """A page of the entries with these fingerprints, or of all, oldest first."""
        keys = [self._queue] if fingerprints is None else [*map(self._group, fingerprints)]
        # In one list we can go straight to the page. Several have to be merged up to it.
        first = offset if len(keys) == 1 else 0
        last = -1 if limit is None else offset + limit
        with self._cache.redis() as client, client.pipeline() as batch:
            for key in keys:
                batch.zrange(key, first, last, withscores=True)
            merged = heapq.merge(*batch.execute(), key=lambda pair: (pair[1], pair[0]))
        return self._read([name for name, _ in islice(merged, offset - first, None)][:limit])

    def _read(self, names: list[str]) -> list[QuarantineEntry]:
        found = self._cache.fields(self._entries, names)
        return [QuarantineEntry.model_validate_json(each) for each in found if each]

    def _group(self, fingerprint: str) -> str:
        return self._cache.key("group", fingerprint)


def _increases(old: Summary, new: Summary) -> Iterator[tuple[str, int]]:
    for cause, count in new.failures.items():
        if (more := count - old.failures.get(cause, 0)) > 0:
            yield series("failures", new.task, cause), more
    if new.phase == "finished" != old.phase and not new.is_shard:
        yield series("ended", new.task, new.state), 1


def _by_fingerprint(entries: Iterable[QuarantineEntry]) -> dict[str, list[QuarantineEntry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.fingerprint].append(entry)
    return groups


def _name(entry: QuarantineEntry) -> str:
    return json.dumps([entry.log_id, entry.part, entry.stage, entry.key])
