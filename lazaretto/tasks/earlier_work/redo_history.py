"""What a redo has to know of its original that only a reading of the whole log can tell."""

from collections import Counter, defaultdict

from lazaretto.model import events as ev
from lazaretto.model.fitting import BY_POSITION, BY_SOURCE
from lazaretto.model.redo_plan import RedoPlan
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.original import ancestry, children_of

# In `RedoPlan.unsure`, it stands for the children that another redo has started.
ANY_CHILD = ""


def children_to_redo(log: Log) -> dict[str, list[Log]]:
    """Return the job's children that have units to redo, by the stages that they worked for."""
    logs = [*ancestry(log)]
    catalog = Catalog(log.reader.store)
    found = {}
    for name in log.state.stages:
        ids = [child.id for child in children_of(logs, name)]
        if ids and (children := [*filter(has_units_to_redo, catalog.views(ids))]):
            found[name] = children
    return found


def has_units_to_redo(log: Log) -> bool:
    """Whether a child, or any child of that, has skipped a unit or gone on without one."""
    state = log.state
    has_skipped = any(stage.skipped or stage.incomplete for stage in state.stages.values())
    return has_skipped or bool(state.last_raised or children_to_redo(log))


class History:
    """What a redo needs from the logs of an ended job, its shards and its children.

    Attributes:
        earlier_plan: its own, if it is a redo.
        once, unsure, patches, poisoned, keyed: see `RedoPlan`.
        failed_in: the stages in which a unit has failed.
        unit_usd: what failures and inner steps have cost, and checkpoints that hold one unit.
        saved_alone: for each stage, how many units have a checkpoint and a cost of their own.
        redos: the jobs that have redone it already.
    """

    def __init__(self, log: Log) -> None:
        redo = log.state.redo
        before = redo and RedoPlan.model_validate(log.reader.values.read(redo.plan, 1))
        self.earlier_plan = before or None
        self.once = {*before.once} if before else set[str]()
        self.unsure: dict[str, set[str]] = defaultdict(set)
        self.patches: dict[str, dict[str, int]] = defaultdict(dict)
        self.poisoned: dict[str, dict[str, str]] = defaultdict(dict)
        self.keyed: dict[str, str] = {}
        self.failed_in: set[str] = set()
        self.unit_usd: dict[tuple[str, str], float] = defaultdict(float)
        self.saved_alone = Counter[str]()
        self._catalog = Catalog(log.reader.store)
        for stage, keys in before.unsure.items() if before else ():
            self.unsure[stage] |= {*keys}
        self._read(log)
        self.redos = []
        for other in self._catalog.views(log.reader.redos()):
            self.redos.append(other.state.id)
            self._read_other_redo(other)

    def _read(self, log: Log) -> None:
        for record in log.reader.scan(log.state, 1, log.state.seq):
            for part in record.event.parts if isinstance(record.event, ev.Checkpoint) else ():
                self._note_cost(part)
            for event in ev.within(record.event):
                self._note(event, record.seq)
            if isinstance(spawned := record.event, ev.Spawned):
                for child in self._catalog.views(spawned.children):
                    if spawned.sharded:
                        self._read(child)
                    elif self._intents(child, deep=True):
                        self.once.add(spawned.stage)

    def _note_cost(self, part: ev.Checkpoint) -> None:
        done = [unit.key for unit in part.units if unit.outcome == "done"]
        # What a copy says was spent or saved is that of its whole stage.
        usd = 0 if part.copied else part.usd + part.reused.usd
        if len(done) == 1 and usd and not (part.early or part.span):
            self.unit_usd[part.stage, done[0]] += usd
            self.saved_alone[part.stage] += 1

    def _note(self, event: object, seq: int) -> None:
        place = getattr(event, "place", None)
        if not (isinstance(place, ev.Place) and place.part == "unit" and place.stage):
            return
        key = place.key or ""
        if place.keyed:
            self.keyed[place.stage] = "" if place.keyed in (BY_POSITION, BY_SOURCE) else place.keyed
        if isinstance(event, ev.Spending):
            self.unit_usd[place.stage, key] += event.usd
        match event:
            case ev.Intent(once=True):
                self.once.add(place.stage)
            case ev.Failure():
                self.failed_in.add(place.stage)
                if event.verdict != "retry" and place.mark and place.keyed == BY_POSITION:
                    self.poisoned[place.stage].setdefault(key, place.mark)
                if event.cause == "outcome_unknown":
                    self.unsure[place.stage].add(key)
            case ev.Action(action="patch"):
                self.patches[place.stage][key] = seq
        # A redo begins its unit anew, and would come to that step again.
        if isinstance(event, ev.Intent) and event.once and place.step:
            self.unsure[place.stage].add(key)

    def _read_other_redo(self, log: Log) -> None:
        for name, stage in log.state.stages.items():
            if stage.spawned and not stage.sharded:
                self.unsure[name].add(ANY_CHILD)
        for intent in self._intents(log, deep=False):
            self.once.add(intent.place.stage or "")
            self.unsure[intent.place.stage or ""].add(intent.place.key or "")

    def _intents(self, log: Log, *, deep: bool) -> list[ev.Intent]:
        """Of all that must run once in a job and its shards, or `deep` in any of its children."""
        found: list[ev.Intent] = []
        for record in log.reader.scan(log.state, 1, log.state.seq):
            found += (e for e in ev.within(record.event) if isinstance(e, ev.Intent) and e.once)
            if isinstance(spawned := record.event, ev.Spawned) and (deep or spawned.sharded):
                for child in self._catalog.views(spawned.children):
                    found += self._intents(child, deep=deep)
        return found
