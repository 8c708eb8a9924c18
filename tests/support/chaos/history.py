"""What a run has left: its trace, and each job's log, read as plain JSON."""

import hashlib
import json
from collections import defaultdict
from functools import cached_property
from math import inf

from chaos.plain_tasks import is_task_log
from chaos.trace import TraceReader
from chaos.writes import name_of

# Any other record ends the run that was under way.
WITHIN_A_RUN = ("checkpoint", "inner", "intent", "spawned", "ended", "refused")
DONE_BY_A_RUN = ("run", "source_read", "unit", "inner_step", "chunk")


class History:
    """Each record is its body, with these added.

    `hash`, `is_sound`: the hash that it was stored with, and whether that fits.
    `name`: what the trace calls it.
    `tried`, `stored`: it reached the store between these times of the trace's clock.
    `written_in`: the name of the claim that its writer's process had made last.

    What the store has lost for good by going back in time counts as never written. So what a run
    did on the strength of it is left out, and an action of that time has no known verdict.

    Attributes:
        lost: the job of each record that was lost in that way, by the record's name.
        set_back: the ids of those jobs.
    """

    def __init__(self, events, logs):
        """`logs` has each job's stored records, by its id."""
        self._events = defaultdict(list)
        self._by_claim = defaultdict(list)
        self._by_job = defaultdict(list)
        events = [each for each in events if not is_task_log(each.get("log", ""))]
        self.lost = lost = _lost_for_good(events, logs)
        self.set_back = {*lost.values()}
        for event in _without_the_undone(events, lost):
            self._events[event["what"]].append(event)
            self._by_claim[event.get("claim"), event["what"]].append(event)
            self._by_job[event.get("job"), event["what"]].append(event)
        [self.end] = self.traced("end")
        self.faults = [Fault(each) for each in self.traced("fault")]
        # Whether each action was accepted, by its ticket. An outage leaves that unknown.
        self.verdicts = {each["ticket"]: each["accepted"] for each in self.traced("acted")}
        ended = {each["ticket"]: each["at"] for each in self.traced("acted") if each["accepted"]}
        for asked in (each for each in self.traced("acting") if each["ticket"] in ended):
            if self.went_back(asked["at"], ended[asked["ticket"]]):
                del self.verdicts[asked["ticket"]]
        self._writing = {each["record"]: each for each in reversed(self.traced("writing"))}
        self._written = {each["record"]: each for each in reversed(self.traced("written"))}
        self.jobs = {job_id: Job(self, job_id, self._parse(log)) for job_id, log in logs.items()}

    @classmethod
    def read(cls, folder):
        logs = {path.name: path.read_bytes().splitlines() for path in (folder / "logs").iterdir()}
        logs = {name: log for name, log in logs.items() if not is_task_log(name)}
        return cls(TraceReader(folder / "trace").news(), logs)

    def _parse(self, lines):
        records = []
        for line in lines:
            if not (sealed := json.loads(line)):
                continue
            body = line[line.index(b'"body":') + len(b'"body":') : -1]
            writing = self._writing.get(name_of(sealed), {})
            added = {
                "hash": sealed["sha256"],
                "is_sound": hashlib.sha256(body).hexdigest() == sealed["sha256"],
                "name": name_of(sealed),
                "tried": writing.get("at", 0),
                "stored": self._written.get(name_of(sealed), {}).get("at", inf),
                "written_in": writing.get("claim"),
            }
            records.append(sealed["body"] | added)
        for record, following in zip(records[-2::-1], records[::-1], strict=False):
            record["stored"] = min(record["stored"], following["tried"] or inf)
        return records

    def traced(self, what):
        return self._events[what]

    def in_run(self, claim_name, what):
        return self._by_claim[claim_name, what]

    def of_job(self, job_id, what):
        return self._by_job[job_id, what]

    def went_back(self, since, until):
        """Whether the store has lost what was written at some time in the span."""
        return any(
            f.does == "go_back" and f.began <= until and f.ended >= since for f in self.faults
        )

    def faults_on(self, worker, since, until, *does):
        """Those that were in force for `worker` at some time in the span."""
        return [
            fault
            for fault in self.faults
            if fault.began <= until
            and fault.ended >= since
            and (not does or fault.does in does)
            and fault.meets(worker)
        ]


def _lost_for_good(events, logs):
    """Leave out those that have been written again."""
    kept = {
        name_of(sealed) for log in logs.values() for line in log if (sealed := json.loads(line))
    }
    faults = (each for each in events if each["what"] == "fault")
    return {name: job for each in faults for job, name in each.get("lost", []) if name not in kept}


def _without_the_undone(events, lost):
    """Leave out the lost writes, and all that their runs did after their last surviving record."""
    stored = {each["record"] for each in events if each["what"] == "written"}
    last_kept, undone = {}, {}
    for each in (each for each in events if each["what"] == "writing" and each["claim"]):
        if each["record"] in lost:
            undone.setdefault(each["claim"], last_kept.get(each["claim"], 0))
        elif each["record"] in stored:
            last_kept[each["claim"]] = each["at"]
    for each in events:
        is_of_a_run = each["what"] in DONE_BY_A_RUN
        is_undone = is_of_a_run and each["at"] > undone.get(each.get("claim"), inf)
        if not (is_undone or each.get("record") in lost):
            yield each


class Fault:
    def __init__(self, event):
        self.kind = event["kind"]
        self.does = event["does"]
        self.began = event.get("began", event["at"])
        self.ended = event["at"]
        self.servers = event.get("servers", [])
        self.loses_data = event.get("loses_data", False)
        self.pid = event.get("pid")
        self._worker = event.get("worker")
        self._host = event.get("host")

    def meets(self, worker):
        return self._worker in (None, worker) and self._host in (None, worker.partition("@")[2])


class Run:
    """A claim, the records that came while it held, and the one that ended it, if any has."""

    def __init__(self, history, claim):
        self.claim = claim
        self.worker = claim["owner"]["worker"]
        self.records = []
        self.last = None
        self._history = history

    def traced(self, what):
        return self._history.in_run(self.claim["name"], what)

    @property
    def was_lost(self):
        """Whether its worker was taken for dead."""
        last = self.last or {}
        is_first_loss = last.get("lost") and last.get("suspect")
        return bool(is_first_loss) or last.get("cause") in ("worker_lost", "outcome_unknown")

    @property
    def span(self):
        return self.claim["tried"], self.last["stored"] if self.last else inf


class Job:
    """One log. A shard has one of its own, and its parent's plan."""

    def __init__(self, history, job_id, records):
        self.id = job_id
        self.records = records
        self.created = records[0]
        self.task = self.created["task"]
        self.parent_id = self.created.get("parent", {}).get("id")
        self.is_shard = "shard" in self.created.get("parent", {})
        self._history = history

    @cached_property
    def plan(self):
        return self.created["call"]["args"][0]

    @property
    def options(self):
        return self.plan.get("options", {})

    @property
    def original(self):
        """The job that it is a redo of, or that the job of which it is a shard is a redo of."""
        whole = self._history.jobs.get(self.parent_id, self) if self.is_shard else self
        return self._history.jobs.get(whole.created.get("redo", {}).get("id"))

    @property
    def chosen_keys(self):
        """Of a redo, as its operator gave them."""
        asked = self._history.of_job(self.original.id, "acting")
        return {key for each in asked if each["verb"] == "redo" for key in each["keys"]}

    def _spawned(self, *, sharded):
        found = (each for each in self.of_kind("spawned") if each.get("sharded", False) == sharded)
        jobs = self._history.jobs
        return [jobs[child] for each in found for child in each["children"] if child in jobs]

    @property
    def shards(self):
        return self._spawned(sharded=True)

    @property
    def children(self):
        return self._spawned(sharded=False)

    def of_kind(self, kind):
        return [record for record in self.records if record["kind"] == kind]

    def actions(self, *verbs):
        return [each for each in self.of_kind("action") if each["action"] in verbs]

    @property
    def is_finished(self):
        return bool(self.of_kind("delivered"))

    @property
    def outcome(self):
        if self.actions("cancel"):
            return "cancelled"
        return next((each["outcome"] for each in reversed(self.of_kind("ended"))), None)

    @property
    def result(self):
        return data_of(self.of_kind("ended")[-1].get("result", {}).get("value"))

    @cached_property
    def runs(self):
        runs = []
        for record in self.records:
            if record["kind"] == "claimed":
                runs.append(Run(self._history, record))
            elif runs and not runs[-1].last:
                runs[-1].records.append(record)
                if record["kind"] not in WITHIN_A_RUN:
                    runs[-1].last = record
        return runs

    def run_of(self, record):
        return next((run for run in self.runs if any(each is record for each in run.records)), None)

    def traced(self, what, stage=None):
        found = (each for run in self.runs for each in run.traced(what))
        return [each for each in found if stage in (None, each.get("stage"))]

    def outputs(self, stage):
        """The last outcome of each unit, by its key."""
        found = (unit for record in self.records for unit in settled_in(record))
        return {unit["key"]: unit for unit in found if unit["stage"] == stage}


def parts_of(record):
    return [*record.get("steps", []), record] if record["kind"] == "checkpoint" else []


def settled_in(record):
    """Each unit that the record gives an outcome, as its stage, key, outcome and value."""
    for part in parts_of(record):
        common = {"stage": part["stage"], "outcome": "done", "value": None}
        for unit in (*part.get("early", []), *part.get("units", [])):
            yield common | unit | {"value": data_of(unit.get("value"))}
        if span := part.get("span"):
            columns = span["value"]
            numbers = columns.get("units") or range(span["first"], span["last"] + 1)
            keys = columns.get("keys") or map(str, numbers)
            for key, value in zip(keys, columns["outputs"], strict=True):
                yield common | {"key": key, "value": data_of(value)}


def data_of(stored):
    """A stored value without what is kept about its types."""
    return stored["value"] if isinstance(stored, dict) and "$lazaretto" in stored else stored


def in_place(record, kind):
    found = (each for part in parts_of(record) for each in part.get("in_place", []))
    return [each for each in found if each["kind"] == kind]


def failures_in(record):
    if record["kind"] == "failure":
        return [record, *record.get("beside", [])]
    return in_place(record, "failure")


def places_of(action):
    return [place_id(each) for each in (action.get("place"), *action.get("more", [])) if each]


def place_id(place):
    return place["part"], place.get("stage"), place.get("key")
