"""One row in Redis for each job, so that lists, searches and supervisors need not read logs."""

import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from lazaretto.model.search import MOST_JOBS, Details, Listed, Search, searched_text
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
from lazaretto.storage.cache.counters import series
from lazaretto.storage.cache.messages import SentMessage
from lazaretto.storage.cache.rebuild import to_note
from lazaretto.storage.cache.row_script import CHANGE_ROW, KEYS, LISTS
from lazaretto.storage.cache.schedule import Guard

RECENT_JOBS = 1000
_MOST_SCANNED = 1000
# More summaries at once would live long enough to set off full garbage collections.
_MOST_PARSED = 200
_RUNNING = TypeAdapter(list[Running])
_EPOCH = datetime.fromtimestamp(0, UTC)
# The states that a waiting job can take from its children.
_STATES_OF_A_PARENT = ("waiting", "running", "paused", "quarantined")

# Reads on in a list of jobs, from behind the last one seen, since others may have come or gone.
# Its answer is one JSON text, which Python reads far faster than thousands of replies.
_SCAN = """
local last, start, count = ARGV[1], ARGV[2], ARGV[3]
local rank = last ~= '' and redis.call('ZREVRANK', KEYS[1], last)
if rank then start = rank + 1 end
local ids = redis.call('ZREVRANGE', KEYS[1], start, start + count - 1)
if #ids == 0 then return false end
local found = {}
for n, text in ipairs(redis.call('HMGET', KEYS[2], unpack(ids))) do
  for word = 4, #ARGV do text = text and string.find(text, ARGV[word], 1, true) and text end
  if text or #ARGV == 3 then found[#found + 1] = {ids[n], #ARGV > 3 and text or ''} end
end
return cjson.encode({ids[#ids], #ids, found})
"""


class Beside(NamedTuple):
    """What else is done by the script that writes a job's row, to save round trips.

    Attributes:
        guard: is lifted.
        message: has just been sent, and a supervisor is to look for it after so many seconds.
        counts: are added to the metrics.
    """

    guard: Guard | None = None
    message: tuple[SentMessage, float] | None = None
    counts: Mapping[str, float] | None = None

    def described(self) -> dict[str, Any]:
        found: dict[str, Any] = {"guard": self.guard and self.guard.due.text, "counts": self.counts}
        if self.message:
            sent, seconds = self.message
            due_at = repr(sent.at + seconds)
            found["message"] = {
                "text": sent.model_dump_json(),
                "due_at": due_at,
                "seconds": seconds,
            }
        return found


NOTHING_BESIDE = Beside()


class Index:
    """The rows of one store's jobs. A row is written after its log changes, and never outranks it.

    A row has the job's summary, its entries in quarantine, and the details that lists show.
    Beyond `MOST_JOBS`, the jobs that finished first lose theirs, unless they have an entry or an
    unfinished parent. A plain task's log has a row only until it is finished.

    A reader of the list may bring a row up to date before a worker has done all else that the
    job's last record implies. So `get`, `put` and `open_ids`, by which workers find out what is
    left to do, answer as if no reader had.
    """

    _summaries = Key(KEYS["summaries"])
    _entries = Key(KEYS["entries"])
    _details = Key(KEYS["details"])
    _texts = Key(KEYS["texts"])
    _owners = Key(KEYS["owners"])
    _announced = Key(KEYS["announced"])
    _partial = Key(KEYS["partial"])
    _queue = Key(KEYS["queue"])
    _grouped = Key(KEYS["grouped"])
    _fingerprints = Key(KEYS["fingerprints"])
    _news = Key(KEYS["news"])

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def put(
        self,
        job: Summary,
        details: Details | Callable[[], Details] | None = None,
        *,
        by_reader: bool = False,
        beside: Beside = NOTHING_BESIDE,
    ) -> Summary | None:
        """Store a job's row, unless a later one is there.

        Args:
            details: replace those that the row has. A function is called only if it has none.

        Returns:
            The summary that was there, without its entries.
        """
        if job.task_id and job.phase == "finished":
            self.forget(job.id, by_reader=by_reader)
            return None
        row = _described(job) | {"by_reader": by_reader, "needs_details": callable(details)}
        row |= beside.described()
        if isinstance(details, Details):
            row["details"] = details.model_dump_json(exclude_defaults=True)
            row["text"] = searched_text(job.id, job.task, details)
        summary = job.model_copy(update={"entries": []}).model_dump_json(exclude_defaults=True)
        was = self._change(row, summary, "".join(map(_line, job.entries)))
        if callable(details) and was == 0:
            return self.put(job, details(), by_reader=by_reader, beside=beside)
        if beside.guard:
            beside.guard.is_lifted = True
        return Summary.model_validate_json(was) if was else None

    def forget(self, job_id: str, *, by_reader: bool = False) -> None:
        """Delete a job's row."""
        self._change({"id": job_id, "by_reader": by_reader})

    def _change(self, row: dict[str, Any], *texts: str) -> Any:
        own = [self._cache.key(name, row["id"]) for name in ("progress", "running")]
        # In Lua, JSON's null is true.
        given = json.dumps({name: value for name, value in row.items() if value is not None})
        return self._cache.run(CHANGE_ROW, [*self._shared_keys, *own], [given, *texts])

    @cached_property
    def _shared_keys(self) -> list[str]:
        return [*map(self._cache.key, KEYS.values()), *map(self._list, LISTS)]

    def _list(self, name: str) -> str:
        return self._cache.key("rows", "by-time", name)

    def put_progress(self, job_id: str, progress: Progress, running: list[Running]) -> None:
        """Store how far a running job has come. Its row is written only when it changes hands."""
        with self._cache.redis() as client, client.pipeline(transaction=False) as batch:
            batch.set(self._cache.key("progress", job_id), progress.model_dump_json(), ex=86400)
            batch.set(self._cache.key("running", job_id), _RUNNING.dump_json(running), ex=86400)
            batch.execute()

    def running(self, job_ids: list[str]) -> list[Running]:
        found = self._cache.values(self._cache.key("running", job_id) for job_id in job_ids)
        return [each for text in found if text for each in _RUNNING.validate_json(text)]

    def get(self, job_id: str) -> Summary | None:
        """Return a job's summary as workers last wrote it, with what its children add."""
        stored, lines, announced = self._read([job_id], self._entries, self._announced)[0]
        if not (text := announced or stored):
            return None
        return self._as_of_now([_summary(text, lines)])[0]

    def summaries(self, ids: Iterable[str]) -> Iterator[Summary]:
        """Yield the summaries of those of these jobs that have a row, with what children add."""
        for some in in_batches(ids):
            found = self._read(some, self._entries)
            yield from self._as_of_now([_summary(text, lines) for text, lines in found if text])

    def _read(self, ids: list[str], *parts: str) -> list[Any]:
        """Return for each job its stored summary, and what these other hashes have of it."""
        with self._cache.redis() as client, client.pipeline() as batch:
            for key in (self._summaries, *parts):
                batch.hmget(key, ids)
            return [*zip(*batch.execute(), strict=True)]

    def _as_of_now(self, jobs: list[Summary]) -> list[Summary]:
        """Add the progress that workers have reported, and what children add."""
        running = [job.id for job in jobs if job.phase == "running"]
        told = self._cache.values(self._cache.key("progress", job_id) for job_id in running)
        progress = dict(zip(running, told, strict=True))
        found = []
        for job in jobs:
            if text := progress.get(job.id):
                job = job.model_copy(update={"progress": Progress.model_validate_json(text)})
            children = [*self.summaries(job.children)] if job.children else []
            found.append(with_children(job, children) if children else job)
        return found

    def live(self) -> Iterator[Summary]:
        """Yield the jobs and shards that are not finished, oldest first."""
        return self.summaries(self.unfinished_ids())

    def recent(self) -> Iterator[Summary]:
        """Yield the last `RECENT_JOBS` jobs and shards to finish."""
        return self.summaries(self.recent_ids())

    def unfinished_ids(self) -> list[str]:
        with self._cache.redis() as client:
            return list(client.zrange(self._list("unfinished"), 0, -1))

    def recent_ids(self) -> list[str]:
        with self._cache.redis() as client:
            return list(client.zrange(self._list("finished"), -RECENT_JOBS, -1))

    def open_ids(self) -> set[str]:
        """Return the jobs whose logs may yet grow: those that are unfinished, or have an entry."""
        with self._cache.redis() as client:
            others = [*client.hkeys(self._entries), *client.hkeys(self._announced)]
        return {*self.unfinished_ids(), *others}

    def ids(self, among: list[str] | None = None) -> set[str]:
        """Return the jobs and shards that have a row."""
        if among is not None:
            texts = self._cache.fields(self._summaries, among)
            return {job_id for job_id, text in zip(among, texts, strict=True) if text}
        with self._cache.redis() as client:
            return set(client.hkeys(self._summaries))

    def owners(self) -> dict[str, str]:
        """Return the lease that each running job runs under."""
        with self._cache.redis() as client:
            return dict(client.hgetall(self._owners))

    def owner_of(self, job_id: str) -> str | None:
        return self._cache.fields(self._owners, [job_id])[0]

    def disown(self, job_id: str) -> None:
        with self._cache.redis() as client:
            client.hdel(self._owners, job_id)

    def find(self, search: Search, offset: int, limit: int | None) -> Iterator[Listed]:
        """Yield a page of the jobs that a search means, newest first. Shards are left out."""
        stop = None if limit is None else offset + limit
        # Only its row tells which of these states a parent is in.
        if search.state in _STATES_OF_A_PARENT:
            rows = self._rows(self._scan(search, 0, stop), stop)
            return islice((row for row in rows if row.job.state == search.state), offset, stop)
        passed = 0 if search.words else offset
        ids = islice(self._scan(search, passed, limit), offset - passed, None)
        return islice(self._rows(ids, limit), limit)

    def _scan(self, search: Search, start: int, wanted: int | None) -> Iterator[str]:
        keys = [self._list(search.state or "listed"), self._texts]
        # Redis only narrows the jobs down. One empty word has it send every job's text.
        words = search.literal_words or [""] * bool(search.words)
        count = min(wanted or _MOST_SCANNED, _MOST_SCANNED)
        last = ""
        while reply := self._cache.run(_SCAN, keys, [last, start, count, *words]):
            last, scanned, found = json.loads(reply)
            yield from (job_id for job_id, text in found if not words or search.matches(text))
            if scanned < count:
                return
            start += scanned
            count = _MOST_SCANNED

    def _rows(self, ids: Iterator[str], wanted: int | None) -> Iterator[Listed]:
        count = min(wanted or _MOST_PARSED, _MOST_PARSED)
        while some := [*islice(ids, count)]:
            rows = [
                Listed(_summary(text), Details.model_validate_json(details or "{}"))
                for text, details in self._read(some, self._details)
                if text
            ]
            # The details of a finished job have what its children add.
            jobs = self._as_of_now([job for job, _ in rows if job.phase != "finished"])
            latest = {job.id: job for job in jobs}
            yield from (Listed(latest.get(job.id, job), details) for job, details in rows)
            count = min(2 * count, _MOST_PARSED)

    def count(self) -> int:
        """Return how many jobs have a row. Shards do not count."""
        with self._cache.redis() as client:
            return int(client.zcard(self._list("listed")))

    def is_partial(self) -> bool:
        """Say whether the store has more jobs than may have a row."""
        with self._cache.redis() as client:
            return bool(client.exists(self._partial))

    def set_partial(self, is_partial: bool) -> None:
        with self._cache.redis() as client:
            if is_partial:
                client.set(self._partial, 1)
            else:
                client.delete(self._partial)

    def news(self, limit: int) -> list[News]:
        """Return some of the new entries and waiting jobs that nobody has been told of."""
        with self._cache.redis() as client:
            return [*map(NEWS.validate_json, client.srandmember(self._news, limit))]

    def told(self, news: list[News]) -> None:
        with self._cache.redis() as client:
            for texts in in_batches(each.model_dump_json() for each in news):
                client.srem(self._news, *texts)

    def groups(self) -> list[tuple[QuarantineEntry, int, datetime]]:
        """Return each fingerprint's oldest entry, its number of entries, and the newest's time."""
        with self._cache.redis() as client, client.pipeline() as batch:
            for first, last in map(_bounds, client.smembers(self._fingerprints)):
                batch.zrangebylex(self._grouped, first, last, 0, 1)
                batch.zlexcount(self._grouped, first, last)
                batch.zrevrangebylex(self._grouped, last, first, 0, 1)
            replies = batch.execute()
        return [
            (_entry(oldest[0]), count, _time(newest[0]))
            for oldest, count, newest in zip(*[iter(replies)] * 3, strict=True)
            if count
        ]

    def entries(
        self, fingerprints: list[str] | None, offset: int, limit: int | None
    ) -> list[QuarantineEntry]:
        """Return a page of the entries with these fingerprints, or of all, oldest first."""
        if limit == 0:
            return []
        with self._cache.redis() as client, client.pipeline() as batch:
            if fingerprints is None:
                last = -1 if limit is None else offset + limit - 1
                return [*map(_entry, client.zrange(self._queue, offset, last))]
            # In one group we can go straight to the page. Several have to be merged up to it.
            passed = offset if len(fingerprints) == 1 else 0
            count = -1 if limit is None else offset - passed + limit
            for fingerprint in fingerprints:
                batch.zrangebylex(self._grouped, *_bounds(fingerprint), passed, count)
            merged = heapq.merge(*batch.execute(), key=lambda line: line.partition(":")[2])
        return [*map(_entry, [*merged][offset - passed :][:limit])]


def _described(job: Summary) -> dict[str, Any]:
    """Return what the script needs to know of a job, beside its summary and its entries."""
    created = job.created_at or _EPOCH
    is_finished = job.phase == "finished"
    times = {"finished": job.updated_at or created} if is_finished else {"unfinished": created}
    if job.is_listed:
        states = _STATES_OF_A_PARENT if job.children and job.state == "waiting" else [job.state]
        times |= dict.fromkeys(["listed", *states], created)
    return {
        "id": job.id,
        "seq": job.seq,
        "lease": job.lease,
        "is_task": bool(job.task_id),
        "waiting": job.waits_for_person and job.waits_for_person.model_dump_json(),
        "scores": [name in times and repr(times[name].timestamp()) for name in LISTS],
        "failures": {
            cause: {"series": series("failures", job.task, cause), "count": count}
            for cause, count in job.failures.items()
        },
        "ended": is_finished and job.is_listed and series("ended", job.task, job.state),
        "record": to_note(job),
        "most": MOST_JOBS,
    }


def _summary(text: str, lines: str | None = None) -> Summary:
    job = Summary.model_validate_json(text)
    if not lines:
        return job
    return job.model_copy(update={"entries": [*map(_entry, lines.split("\n")[:-1])]})


def _line(entry: QuarantineEntry) -> str:
    """Return an entry as a line of text, which sorts by its fingerprint and then by its time."""
    microseconds = (entry.at - _EPOCH) // timedelta(microseconds=1)
    return f"{entry.fingerprint}:{microseconds:017}:{entry.model_dump_json()}\n"


def _entry(line: str) -> QuarantineEntry:
    return QuarantineEntry.model_validate_json(line[line.index("{") :])


def _time(line: str) -> datetime:
    return _EPOCH + timedelta(microseconds=int(line.split(":", 2)[1]))


def _bounds(fingerprint: str) -> tuple[str, str]:
    """Return the range of text in which the lines with this fingerprint lie."""
    return f"[{fingerprint}:", f"({fingerprint};"
