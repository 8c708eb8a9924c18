"""Starting, awaiting and cancelling the children of a job, at a constant cost for each.

No call reads more than a few children's logs. The rest waits in the parent's lane of the schedule.
"""

import uuid
from collections.abc import Callable

from lazaretto.model.state import JobState
from lazaretto.storage.cache.child_sets import ChildSets
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.rebuild import server_id
from lazaretto.storage.cache.schedule import Due, Schedule
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.naming import short_hash

# The tag in the schedule of a parent that has unread children.
READ_CHILDREN = "children"
_AT_ONCE = 16
# Begins the stamp of a parent that has ended. That of one that waits begins with its stage's hash.
_ENDED = "ended"


def awaited_stage(state: JobState) -> str | None:
    """The stage for whose delegated children the job waits. Shards are few, and are all read."""
    name = state.wait.children if state.wait and state.phase == "waiting" else None
    return name if name is not None and not state.stages[name].sharded else None


class Families:
    """Part of a `Dispatcher`. `announce` announces jobs by id, and returns those with no log."""

    def __init__(
        self,
        catalog: Catalog,
        cache: Cache,
        schedule: Schedule,
        announce: Callable[[list[str]], list[str]],
    ) -> None:
        self._catalog = catalog
        self._cache = cache
        self._schedule = schedule
        self._announce = announce

    def await_children(self, parent: JobState, stage: str) -> None:
        sets = ChildSets(self._cache, parent.id)
        stamp, _, unread = sets.standing()
        if stamp != (wanted := self._stamp(parent)):
            sets.fill(wanted, parent.stages[stage].children)
        elif not unread:
            self._look_for_missed_endings(sets)
        self._begin_reading(parent.id)
        if self.have_all_ended(parent):
            self._look_at(parent.id)

    def have_all_ended(self, parent: JobState) -> bool:
        """The run that this wakes reads the children's logs, and so trusts Redis with nothing."""
        stamp, unended, _ = ChildSets(self._cache, parent.id).standing()
        return not unended and stamp == self._stamp(parent)

    def note_ending(self, child: JobState) -> None:
        """Has the parent looked at, unless it is known to wait for others or to have ended."""
        assert child.parent
        sets = ChildSets(self._cache, child.parent.id)
        sets.note_ending(child.id)
        stamp, unended, _ = sets.standing()
        has_others = unended and stamp.startswith(short_hash(child.parent.stage))
        if not (has_others or stamp.startswith(_ENDED)):
            # A tag of its own, or it could be taken for a sibling's that is being seen to.
            self._schedule.add(Due(f"child-{short_hash(child.id)}", child.parent.id), 0)

    def cancel_children(self, parent: JobState) -> None:
        """Those that a job which has ended has no more use for."""
        if not any(stage.spawned for stage in parent.stages.values()):
            return
        sets = ChildSets(self._cache, parent.id)
        if len(children := parent.open_children) <= _AT_ONCE:
            sets.retire()
            self._cancel(parent.id, children, lane="")
        elif self.is_cancelling(parent):
            if sets.standing()[0] != (wanted := self._stamp(parent)):
                sets.fill(wanted, children)
            self._begin_reading(parent.id)
        else:
            sets.retire()

    def is_cancelling(self, parent: JobState) -> bool:
        """If so its `live` marker must stay, by which a rebuild finds the work that is left."""
        if not parent.ending or len(parent.open_children) <= _AT_ONCE:
            return False
        stamp, _, unread = ChildSets(self._cache, parent.id).standing()
        return bool(unread) or stamp != self._stamp(parent)

    def read_children(self, parent_id: str) -> None:
        """The next few that are unread."""
        sets = ChildSets(self._cache, parent_id)
        if not (children := sets.first_unread(_AT_ONCE)):
            return
        stamp = sets.standing()[0]
        if stamp.startswith(_ENDED):
            self._cancel(parent_id, children, lane=parent_id)
        else:
            for missing in self._announce(children):  # The parent's next run creates it.
                sets.note_ending(missing)
        with self._schedule.guard(parent_id):
            sets.note_read(stamp, children)
            _, unended, unread = sets.standing()
            if not unread and (stamp.startswith(_ENDED) or not unended):
                self._look_at(parent_id)

    def has_unread(self, parent_id: str) -> bool:
        return ChildSets(self._cache, parent_id).standing()[2] > 0

    def _begin_reading(self, parent_id: str) -> None:
        self.read_children(parent_id)
        if self.has_unread(parent_id):
            self._schedule.add(Due(READ_CHILDREN, parent_id, parent_id), 0)

    def _look_for_missed_endings(self, sets: ChildSets) -> None:
        """Have the logs read again if the children have ended, and Redis has not noted that."""
        for child in sets.some_unended(_AT_ONCE):
            if not self._catalog.has_ended(child):
                return
        sets.read_unended_again()

    def _cancel(self, parent_id: str, children: list[str], lane: str) -> None:
        for child in self._catalog.cancel_children(parent_id, children):
            self._schedule.add(Due("request", child, lane), 0)

    def _look_at(self, parent_id: str) -> None:
        self._schedule.add(Due(f"awaited-{uuid.uuid4().hex[:12]}", parent_id), 0)

    def _stamp(self, parent: JobState) -> str:
        """Each run that waits has the sets filled anew, and so has a Redis that was restarted."""
        if parent.ending:
            return f"{_ENDED} {server_id(self._cache)}"
        run = parent.owner.run if parent.owner else ""
        return f"{short_hash(awaited_stage(parent) or '')} {run} {server_id(self._cache)}"
