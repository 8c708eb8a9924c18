"""Generated programs that are stopped half way, changed, and then released or redone.

The oracle is a plain loop over the new input with the new code. `make changes` tries many seeds,
and `python -m programs FIRST LAST` any range of them.
"""

import argparse
import copy
import csv
import logging
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from celery import Celery
from inline import AUTO, Bench
from pydantic import BaseModel

from lazaretto import Lazaretto, Poison, current_unit, sources
from lazaretto.errors import Refused

WAYS = [
    {},
    {},
    AUTO,
    {"concurrency": 3},
    {"batch_size": 3},
    {"batch_size": 2, "concurrency": 2},
    {"shards": 2},
    {"shards": 3, "concurrency": 2},
]
OWN_SOURCES = ["list", "generator", "csv", "table"]
KEYS = {None: None, "id": lambda row: dict(row)["id"], "next": lambda row: int(dict(row)["id"]) + 1}
CHANGES = [
    *("nothing", "way", "key", "key", "rename a field", "add a field", "constant", "bound data"),
    *("correct", "correct", "delete", "delete", "insert", "append", "edit", "swap"),
]
PROMPT = "p"
# What the units share with the test. It is a library's object, and so no part of their code.
world = argparse.Namespace()


class Priced(BaseModel):
    id: str
    name: str
    cents: int


class Renamed(BaseModel):
    id: str
    name: str
    amount: int = 0


class Widened(Priced):
    note: str = ""


class Hidden:
    outputs = None


@dataclass
class Stage:
    name: str
    source: str
    rows: list
    upstream: int = 0
    way: dict = field(default_factory=dict)
    key: str | None = None
    children: bool = False
    inner: str | None = None
    once: bool = False
    reuse: bool = False
    # How its units come by a total of the stage before: not at all, bound, or through a class.
    total: str | None = None
    model: type | None = None
    migrates: bool = False
    prompt: str = "p"
    language: str = "de"


class Table(sources.Source):
    """Has its own keys, and goes on after the last of them."""

    def __init__(self, rows):
        self.rows = rows

    def read(self, cursor):
        for row in sorted(self.rows, key=lambda row: int(row["id"])):
            if int(row["id"]) > (cursor or 0):
                yield sources.Entry(row["id"], dict(row), int(row["id"]))


def generate(luck):
    stages = []
    for number in range(luck.randint(1, 4)):
        ids = sorted(luck.sample(range(2, 24, 2) if luck.random() < 0.5 else range(2, 13), 9))
        rows = [{"id": str(n), "name": f"r{n}"} for n in ids[: luck.randint(3, 9)]]
        source = luck.choice(
            OWN_SOURCES + ["outputs"] * 6 + ["listed"] * 2 if number else OWN_SOURCES
        )
        stage = Stage(f"s{number}", source, rows, luck.randrange(number or 1))
        stages.append(stage)
        if luck.random() < 0.15 and source != "csv":
            stage.children = True
            stage.once = luck.random() < 0.3
            continue
        stage.way = luck.choice(WAYS)
        stage.key = luck.choice([None, None, "id"])
        stage.reuse = luck.random() < 0.25
        stage.model = luck.choice([None, Priced])
        stage.total = luck.choice([None, None, None, "bound", "class"]) if number else None
        if "batch_size" not in stage.way:
            stage.inner = luck.choice([None, None, "step", "effect", "save"])
            stage.once = luck.random() < 0.2
    return stages


def named(item, prompt, language, total):
    return f"{item['name']}|{prompt}{language}{total}"


def total_of(outputs):
    return sum(len(dict(each)["name"]) + ord(dict(each)["name"][0]) for each in outputs)


def as_output(model, item, name):
    cents = int(item["id"])
    if model is Renamed:
        return Renamed(id=item["id"], name=name, amount=cents)
    return (model or dict)(id=item["id"], name=name, cents=cents)


def paid_call(stage, item, language, total, key):
    name = named(item, PROMPT if stage == world.edited[0] else "p", language, total)
    world.calls.append((stage, item["id"], item["name"], total, key))
    return name


def unit(stage, inner, model, total, language, item, key=None):
    item = dict(item)
    total = total_of(Hidden.outputs) if total == "class" else total
    running = current_unit()
    call = partial(paid_call, stage, item, language, total)
    if inner == "save" and running.saved is None:
        running.save(call(running.idempotency_key))
    if inner == "save":
        name = running.saved
    elif inner:
        keyed = lambda: call(current_unit().idempotency_key)  # noqa: E731
        name = running.step("call", keyed, idempotent=inner == "step")
    if item["name"].startswith("BAD") or (stage, item["id"]) in world.bugs:
        raise Poison("it cannot be done")
    return as_output(model, item, name if inner else call(key or running.idempotency_key))


def batch(one, items):
    units = current_unit().batch
    return [one(item, each.idempotency_key) for item, each in zip(items, units, strict=True)]


def child(job, arguments):
    stage, language, policy, item = arguments
    fn = partial(unit, stage, None, None, "", language)
    return [*job.map("part", fn, [item], on_poison=policy)]


def items_of(stage, done):
    if stage.source == "csv":
        return sources.csv(world.folder / f"{stage.name}.csv")
    if stage.source in ("outputs", "listed"):
        return done[stage.upstream] if stage.source == "outputs" else [*done[stage.upstream]]
    rows = copy.deepcopy(stage.rows)
    return {"list": list, "generator": iter, "table": Table}[stage.source](rows)


def migrate(model, old):
    return as_output(model, old, old["name"])


def program(job):
    done = []
    for stage in world.stages:
        items = items_of(stage, done)
        if stage.children:
            calls = ([stage.name, stage.language, world.policy[0], dict(each)] for each in items)
            results = job.delegate_map(stage.name, world.child, calls, idempotent=not stage.once)
            done.append([each for result in results for each in result])
            continue
        Hidden.outputs = done[-1] if stage.total == "class" else None
        total = total_of(done[-1]) if stage.total == "bound" else stage.total or ""
        fn = partial(unit, stage.name, stage.inner, stage.model, total, stage.language)
        options = {"on_poison": world.policy[0], "idempotent": not stage.once, **stage.way}
        options |= {"key": KEYS[stage.key], "reuse": stage.name if stage.reuse else None}
        options |= {"returns": stage.model} if stage.model else {}
        options |= {"migrate": partial(migrate, stage.model)} if stage.migrates else {}
        fn = partial(batch, fn) if "batch_size" in stage.way else fn
        done.append(job.map(stage.name, fn, items, **options))
    return [[dict(each) for each in outputs] for outputs in done]


class Trial:
    """One seed: its program, the change, and what the operator has asked for on the way."""

    def __init__(self, seed, folder):
        self.luck = luck = random.Random(seed)
        self.stages = generate(luck)
        self.change = luck.choice(CHANGES)
        has_rows = self.change in CHANGES[8:]
        choices = [each for each in self.stages if each.source in OWN_SOURCES or not has_rows]
        self.victim = luck.choice(choices)
        if self.victim.children and has_rows:  # Its items are stored with its children.
            self.change = "nothing"
        self.policy = luck.choice(["park", "park", "defer", "skip"])
        self.cancels = self.policy != "skip" and luck.random() < 0.25
        self.row = luck.choice(self._origin(self.victim).rows)
        self.is_bad_row = self.change in ("correct", "delete")
        self.restarted = set()
        self.asked = Counter()
        self.accepted_code = False
        self.story = [self.change, self.victim.name, self.row["id"], self.policy]
        lz = Lazaretto(Celery("programs", set_as_current=False))
        world.child = lz.job(name="child")(child)
        world.stages, world.folder, world.policy = self.stages, Path(folder), [self.policy]
        world.calls, world.edited = [], [None]
        world.bugs = set() if self.is_bad_row else {(self.victim.name, self.row["id"])}
        self.bench = Bench(lz, program, restless=luck.random() < 0.3)

    def _origin(self, stage):
        return stage if stage.source in OWN_SOURCES else self._origin(self.stages[stage.upstream])

    def _write_files(self):
        for stage in (each for each in self.stages if each.source == "csv"):
            with (world.folder / f"{stage.name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([["id", "name"], *(r.values() for r in stage.rows)])

    def run(self):
        """Returns how it has ended, having checked that."""
        globals()["PROMPT"] = "p"
        if self.is_bad_row:
            self.row["name"] = "BAD"
        self._write_files()
        self.bench.run()
        assert self.bench.queue.list(), "the program was not stopped"
        if self.cancels:
            self.bench.jobs.cancel("job")
        has_ended = self.bench.run().state in ("succeeded", "cancelled")
        self.old = copy.deepcopy(self.stages)
        self.before = len(world.calls)
        self._make_change()
        world.bugs = set()
        self._write_files()
        job = self.bench.jobs.redo("job") if has_ended else "job"
        self.story.append("released" if job == "job" else "redone")
        self._check(self._release(job))
        return self.story[4], "restarted" if self.restarted else "went on"

    def _make_change(self):
        luck, stage, rows = self.luck, self.victim, self.victim.rows
        others = [row for row in rows if row is not self.row]
        match self.change:
            case "way":
                has_one_at_a_time = stage.inner or stage.once
                stage.way = luck.choice(
                    [w for w in WAYS if not (has_one_at_a_time and "batch_size" in w)]
                )
            case "key":
                stage.key = luck.choice([key for key in KEYS if key != stage.key])
            case "rename a field" | "add a field" if stage.model:
                stage.model = Widened if self.change == "add a field" else Renamed
            case "constant":
                world.edited, stage.prompt = [stage.name], "q"
                globals()["PROMPT"] = "q"
            case "bound data" if not stage.children:
                stage.language = "fr"
            case "correct":
                self.row["name"] = "bob"
            case "delete":
                rows.remove(self.row)
            case "insert" | "append":
                at = len(rows) if self.change == "append" else luck.randrange(len(rows))
                rows.insert(at, {"id": "50", "name": "new"})
            case "edit":
                luck.choice(others)["name"] = "edited"
            case "swap":
                first, second = luck.sample(range(len(rows)), 2)
                rows[first], rows[second] = rows[second], rows[first]

    def _release(self, job):
        """Act on each entry as its message says, until the job has ended."""
        tried = Counter()
        for _ in range(120):
            report = self.bench.run(job)
            entries = [each for each in self.bench.queue.list() if each.status != "skipped"]
            if not entries:
                assert report.state == "succeeded", report
                return report.result
            entry = entries[0]
            place = entry.log_id, entry.place.id, entry.cause
            verb = self._choose(entry, tried[place])
            tried[place] += 1
            self.story.append(f"{verb} {entry.place}: {entry.detail}")
            [released] = self.bench.queue.release(verb, [entry])
            if released.refused:
                assert verb == "accept", released.refused
            elif verb == "restart":
                self.restarted.add(entry.stage)
        raise AssertionError("the job never ends")

    def _choose(self, entry, times):
        if entry.cause == "exception" and "it cannot be done" in entry.detail:
            assert times == 0, "a unit was given its old item or code"
            return "retry"
        # Any other parking must be one that the change explains.
        is_unchanged = self.change == "nothing" or (
            self.change == "way" and entry.part != "function"
        )
        assert not is_unchanged or self.story[4] == "redone", entry.detail
        if "cannot be found" in entry.detail or "has no item with this key" in entry.detail:
            assert self.change in CHANGES[8:] or self.change == "key", entry.detail
            return "skip" if self.change == "delete" else "restart"
        if entry.cause == "rejected":
            assert (self.change, "migrate=" in entry.detail) == ("rename a field", True)
            assert times == 0
            self.victim.migrates = True
            return "retry"
        assert entry.cause in ("source_changed", "outcome_unknown"), entry.detail
        if entry.part == "function":
            assert self.change not in ("nothing", "key", "bound data", *CHANGES[8:]) or any(
                each.total == "class" for each in self.stages
            ), entry.detail
            is_harmless = self.change in ("constant", "way", "add a field", "rename a field")
            accepts = is_harmless and self.story[4] == "released" and self.luck.random() < 0.5
            self.accepted_code |= accepts
            return "accept" if accepts else "restart"
        if entry.part == "unit":
            self.asked[entry.stage] += len(world.calls) if "all later" in entry.detail else 1
            return "retry" if times < 2 else "restart"
        if "key= has changed since its units began" in entry.detail:
            assert self.change == "key", entry.detail
        if "Its children are not idempotent" in entry.detail:
            self.asked[entry.stage] += len(world.calls)
            return "retry"
        # To accept is to leave finished rows as they are, which suits only these changes.
        may_accept = self.change in ("correct", "delete", "append") and times == 0
        return "accept" if may_accept else "restart"

    def _check(self, result):
        before = {call[:3] for call in world.calls[: self.before]}
        for number, (stage, outputs) in enumerate(zip(self.stages, result, strict=True)):
            old = self.old[number]
            items = stage.rows if stage.source in OWN_SOURCES else result[stage.upstream]
            if stage.source == "table":
                items = sorted(items, key=lambda row: int(row["id"]))
            ids, wanted = ([each["id"] for each in rows] for rows in (outputs, items))
            if stage is self.victim and stage.name not in self.restarted:
                # A row that comes or moves behind the cursor is documented as not seen.
                if self.change == "insert" or "50" not in ids:
                    ids, wanted = ([n for n in each if n != "50"] for each in (ids, wanted))
                # Shards that have read different rows have numbered them differently.
                if self.change == "swap" or (
                    "shards" in stage.way and self.change in ("delete", "insert")
                ):
                    ids, wanted = sorted(ids), sorted(wanted)
            assert ids == wanted, f"{stage.name} has the rows {ids}, and not {wanted}"
            total = total_of(result[number - 1]) if stage.total else ""
            by_id = {item["id"]: item for item in items}
            for output in outputs:
                item = by_id[output["id"]]
                right = {named(item, stage.prompt, stage.language, total)}
                # What was finished before the change, on a row that is not the bad one, may stay.
                earlier = [item, *(row for row in old.rows if row["id"] == item["id"])]
                for row in earlier if self.change == "edit" else [item]:
                    if (stage.name, row["id"], row["name"]) in before:
                        right.add(named(row, old.prompt, old.language, total))
                assert output["name"] in right, f"{stage.name} has {output}, and not one of {right}"
                assert output.get("cents", output.get("amount")) == int(item["id"])
            self._check_effects(stage)

    def _check_effects(self, stage):
        calls = [call[1:] for call in world.calls if call[0] == stage.name]
        rows_by_key = {}
        for row_id, _, _, key in calls:
            assert rows_by_key.setdefault(key, row_id) == row_id, f"two rows have had the key {key}"
        if stage.name in self.restarted:
            return
        if (stage.once and not stage.inner) or stage.inner == "effect":
            repeats = len(calls) - len({row_id for row_id, *_ in calls})
            assert repeats <= self.asked[stage.name], f"{stage.name} has repeated an effect"
        elif self.change not in ("rename a field", "add a field", "swap", "key", "bound data"):
            # A row that has moved in a list has the idempotency key of its new position.
            has_moved = stage is self.victim and self.change in ("delete", "insert")
            if has_moved and self.asked[stage.name]:
                return
            keys = Counter(w[:3] for w in {*calls} if not (has_moved and w[0] == self.row["id"]))
            assert max(keys.values(), default=1) == 1, f"{stage.name} has used a second key"


def trial(seed):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of options that do nothing where they were put
        each = Trial(seed, folder)
        try:
            return each.run()
        except (AssertionError, Refused) as error:
            stages = [{k: v for k, v in vars(s).items() if v and k != "rows"} for s in each.stages]
            error.add_note("\n".join(map(str, [f"Seed {seed}", *stages, *each.story])))
            raise


if __name__ == "__main__":
    logging.disable()
    endings = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            endings[trial(seed)] += 1
        except Exception as error:
            endings["wrong"] += 1
            print("".join(traceback.format_exception_only(error)), flush=True)
    print(dict(endings))
    sys.exit(bool(endings["wrong"]))
