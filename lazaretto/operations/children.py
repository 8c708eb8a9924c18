"""The shards and child jobs of one job."""

from contextlib import suppress
from typing import NamedTuple

from lazaretto.dispatch.channel import Channel
from lazaretto.errors import CorruptLog, Unavailable
from lazaretto.model.events import Spawned
from lazaretto.model.state import JobState
from lazaretto.model.summary import Summary, summarize, with_children
from lazaretto.storage.cache.job_sets import JobSet
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log

# Of more children than these, Redis is asked first, though it may be a moment behind their logs.
_MOST_READ = 40


class Child(NamedTuple):
    """A shard or child job, numbered from 1 in its stage. It has no summary until stored."""

    stage: str
    number: int
    id: str
    summary: Summary | None


def children_of(log: Log, name: str) -> list[str]:
    """The state forgets a finished stage's children, but the record that started them does not."""
    stage = log.state.stages[name]
    if stage.spawned and not stage.children:
        with suppress(CorruptLog):
            if isinstance(event := log.reader.read(stage.spawned).event, Spawned):
                return event.children
    return stage.children


class Children:
    """Looks children up for one report, each of them once."""

    def __init__(self, catalog: Catalog, channel: Channel) -> None:
        self._catalog = catalog
        self._channel = channel
        self._logs: dict[str, Log] = {}
        self._summaries: dict[str, Summary] = {}
        # Those whose logs are not read if Redis lacks them.
        self._on_their_way: set[str] = set()

    def logs(self, job_ids: list[str]) -> list[Log]:
        unread = [job_id for job_id in job_ids if job_id not in self._logs]
        self._logs |= {log.state.id: log for log in self._catalog.views(unread)}
        return [self._logs[job_id] for job_id in job_ids if job_id in self._logs]

    def summaries(self, job_ids: list[str]) -> list[Summary]:
        known = self._summaries
        unknown = [each for each in job_ids if not (each in known or each in self._on_their_way)]
        if len(unknown) > _MOST_READ and (index := self._channel.whole_index()):
            known |= {job.id: job for job in index.summaries(unknown)}
        for log in self.logs([job_id for job_id in unknown if job_id not in known]):
            known[log.state.id] = self.summary(log.state)
        return [known[job_id] for job_id in job_ids if job_id in known]

    def summary(self, state: JobState) -> Summary:
        """With what its worker has reported, and what its own children add."""
        own = with_news(summarize(state), state, self._channel)
        if len(own.children) > _MOST_READ and (index := self._channel.whole_index()):
            self._summaries |= {job.id: job for job in index.summaries(own.children)}
            if self._is_starting_children(state):
                self._on_their_way |= {*state.open_children}
        children = self.summaries(own.children)
        return with_children(own, children) if children else own

    def _is_starting_children(self, state: JobState) -> bool:
        """If so, thousands may be unknown to Redis for a while, and have nothing to tell yet."""
        if state.phase == "running" and not state.ending:
            return True
        with suppress(Unavailable):
            if cache := self._channel.cache():
                front = JobSet(cache, "children", state.id).front()
                return bool(front.pending) or (state.phase == "waiting" and not front.label)
        return False


def with_news(job: Summary, state: JobState, channel: Channel) -> Summary:
    """With what no log has: a stage that has saved nothing yet, its size, a unit's `progress()`."""
    if job.state != "running":
        return job
    saved = job.progress
    told = news.progress if (news := channel.summary(job.id)) and news.since == job.since else None
    if told and told.stage == saved.stage:
        total = told.total if saved.total is None else saved.total
        saved = told if told.unit_total and told.done >= saved.done else saved
        saved = saved.model_copy(update={"total": total})
    elif told and told.stage and told.stage not in state.stages:
        saved = told.model_copy(update={"units_done": saved.units_done})
    return job.model_copy(update={"progress": saved})
