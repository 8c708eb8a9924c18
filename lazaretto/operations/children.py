"""The shards and child jobs of one job."""

from contextlib import suppress
from typing import NamedTuple

from lazaretto.dispatch.channel import Channel
from lazaretto.errors import CorruptLog
from lazaretto.model.events import Spawned
from lazaretto.model.state import JobState
from lazaretto.model.summary import Summary, summarize, with_children
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log

# Of more children than these, Redis is asked first, though it may be a moment behind their logs.
_MOST_READ = 40


class Child(NamedTuple):
    """`number` counts from 1 in its stage. One that is not stored yet has no summary."""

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

    def logs(self, job_ids: list[str]) -> list[Log]:
        unread = [job_id for job_id in job_ids if job_id not in self._logs]
        self._logs |= {log.state.id: log for log in self._catalog.views(unread)}
        return [self._logs[job_id] for job_id in job_ids if job_id in self._logs]

    def summaries(self, job_ids: list[str]) -> list[Summary]:
        known = self._summaries
        unknown = [job_id for job_id in job_ids if job_id not in known]
        if len(unknown) > _MOST_READ and (index := self._channel.whole_index()):
            known |= {job.id: job for job in index.summaries(unknown)}
        for log in self.logs([job_id for job_id in unknown if job_id not in known]):
            known[log.state.id] = self.summary(log.state)
        return [known[job_id] for job_id in job_ids if job_id in known]

    def summary(self, state: JobState) -> Summary:
        """With what its worker has reported, and what its own children add."""
        own = with_news(summarize(state), state, self._channel)
        children = self.summaries(own.children)
        return with_children(own, children) if children else own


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
