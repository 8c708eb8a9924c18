"""The work in a stage of one job: who does it, what is running, and how fast it goes."""

from contextlib import suppress
from datetime import datetime

from lazaretto.dispatch.channel import Channel
from lazaretto.errors import CorruptLog
from lazaretto.evidence.masking import Masker
from lazaretto.model.summary import ENDINGS, Running, Summary
from lazaretto.operations import pace
from lazaretto.operations.children import Children
from lazaretto.storage.log.writer import Log


class Activity:
    """The speed and the running units of a `JobView`'s stages. Methods take a stage's name."""

    def __init__(
        self,
        log: Log,
        children: Children,
        channel: Channel,
        masker: Masker,
        now: datetime,
        *,
        is_now: bool,
    ) -> None:
        """Without `is_now`, the log is that of an earlier moment, of which Redis knows nothing."""
        self._log = log
        self._state = log.state
        self._children = children
        self._channel = channel
        self._masker = masker
        self._now = now
        self._is_now = is_now

    def at_work(self, name: str | None) -> list[Summary]:
        """The children of a stage that is not finished."""
        stage = self._state.stages.get(name or "")
        is_open = self._is_now and stage and not stage.sealed
        return self._children.summaries(stage.children) if stage and is_open else []

    def working_logs(self, name: str | None) -> list[Log]:
        """Those in which a stage's units are saved as they run: its shards', or the job's own."""
        stage = self._state.stages.get(name or "")
        return self._children.logs(stage.children) if stage and stage.sharded else [self._log]

    def rate(self, name: str | None) -> float | None:
        if not (self._is_now and name):
            return None
        with suppress(CorruptLog):
            if len(points := self._curve_of_children(name)) > 1:
                return points[-1].units / max(0.001, (self._now - points[0].at).total_seconds())
            rates = (pace.units_per_second(log, name, self._now) for log in self.working_logs(name))
            return sum(filter(None, rates)) or None
        return None

    def _curve_of_children(self, name: str) -> list[pace.Point]:
        """For a stage that waits for a child job for each of its units."""
        stage = self._state.stages.get(name)
        if not stage or stage.sharded or not (children := self.at_work(name)):
            return []
        ends = sorted(job.updated_at for job in children if job.state in ENDINGS and job.updated_at)
        began = self._log.reader.read(stage.spawned).at
        return [pace.Point(at, count) for count, at in enumerate([began, *ends])]

    def running(self, name: str | None) -> list[Running]:
        logs = self.working_logs(name) if self._is_now else []
        found = self._channel.running([log.state.id for log in logs if log.state.name == "running"])
        return [each.model_copy(update={"what": self._masker.text(each.what)}) for each in found]

    def throughput(self, name: str, bars: int) -> list[pace.Point]:
        """Units a second, from the stage's beginning."""
        stage = self._state.stages.get(name)
        with suppress(CorruptLog):
            curves = [self._curve_of_children(name)]
            if not curves[0]:
                curves = [pace.curve(log, name) for log in self.working_logs(name)]
            return pace.throughput(curves, None if stage and stage.sealed else self._now, bars)
        return []

    def slowest(self, name: str, count: int) -> list[tuple[str, float]]:
        """Units in words, with the seconds that each took."""
        with suppress(CorruptLog):
            return [
                (self._masker.text(slow.words), slow.seconds / slow.units)
                for slow in pace.slowest(self.working_logs(name), name, count)
            ]
        return []
