"""An operator's action on any number of jobs or entries: what it would do, and then doing it.

Python, the command line, the routes and the pages all make a `Plan`, and decide nothing themselves.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from lazaretto.errors import NewerFormat, Refused, UnknownJob, UsageError
from lazaretto.evidence.masking import Masker
from lazaretto.formatting.text import counted
from lazaretto.model import rules
from lazaretto.model.events import Verb
from lazaretto.model.search import Search
from lazaretto.model.state import JobState
from lazaretto.model.summary import QuarantineEntry, by_creation
from lazaretto.quarantine.actions import Operator, Options
from lazaretto.quarantine.plain_tasks import cannot_undo_for_many
from lazaretto.quarantine.releasing import Releaser
from lazaretto.quarantine.reports import Released, verbs
from lazaretto.quarantine.selection import EntryList, Selection
from lazaretto.quarantine.steering import STATES_THAT_ALLOW, Steerer

ENTRY_ACTIONS = ("retry", "skip", "patch", "supply", "accept", "restart", "dismiss", "cancel")
# Jobs go back to work this many seconds apart, unless the operator gives a `spread`.
_GAP = 0.2
# Actions that send no job back to work.
_AT_ONCE = ("pause", "cancel", "dismiss")
# Actions that are one record for all of a log's entries, so that its job runs once for them.
_SHARE_A_RECORD = ("retry", "skip", "dismiss")
_CONSEQUENCES = {
    "cancel": "That cannot be undone.",
    "restart": "Units that had finished run again, and repeat their effects.",
}
_MOST_TOLD = 10


class Target(NamedTuple):
    """One job that an action is for, and the entry by which it was chosen, if there is one."""

    job_id: str
    entry: QuarantineEntry | None = None

    @classmethod
    def of(cls, entry: QuarantineEntry) -> "Target":
        return cls(entry.job_id, entry)


class Plan:
    """Says what an action covers, warns of and leaves out, and carries it out.

    Making one changes nothing. Carrying it out reads each log again, so an entry that has been
    released meanwhile is refused, and one that has been parked meanwhile is not touched.

    Attributes:
        covered: the targets that it acts on.
        left: the entries that were chosen, and that it leaves out as too risky for a group.
        is_for_one_job: whether one job was named by its id. A refusal is then raised.
    """

    def __init__(
        self,
        operator: Operator,
        verb: Verb,
        targets: Sequence[Target],
        options: Options,
        *,
        is_for_one_job: bool = False,
        by_filter: bool = False,
        gone: Sequence[str] = (),
    ) -> None:
        """With `by_filter`, nobody has named the targets. `gone` has a job's id for each entry
        that was named, and is no longer there."""
        self.verb = verb
        self.is_for_one_job = is_for_one_job
        self._operator = operator
        # A page has one field for the queue, whichever button is pressed.
        self._options = options = replace(options, queue=None) if verb in _AT_ONCE else options
        self._targets = targets
        self._gone = gone
        self._holds_back = verb == "retry" and (by_filter or len(targets) > 1)
        self.covered = [each for each in targets if not self._is_left(each)]
        self.left = [each.entry for each in targets if each.entry and self._is_left(each)]
        self._releaser = Releaser(operator, verb, options)

    def _is_left(self, target: Target) -> bool:
        return bool(self._holds_back and target.entry and target.entry.cause == "outcome_unknown")

    # ---- What it would do.

    @cached_property
    def warnings(self) -> list[str]:
        """Likely mistakes. For one job, this raises `Refused` if the action would be."""
        found = [self._queue_warning]
        # For many jobs no log is read, unless a patch has to be compared with each input.
        if self.is_for_one_job or self.verb == "patch":
            found += (each.warning for each in self._act_on_all(dry_run=True))
        if not self.is_for_one_job:
            found.append(cannot_undo_for_many([e for _, e in self.covered if e], self.verb))
        return [*filter(None, dict.fromkeys(found))]

    @cached_property
    def _queue_warning(self) -> str:
        if not (queue := self._options.queue):
            return ""
        if not (fleet := self._operator.channel.fleet()):
            return f"Without the app's Redis, it is not known if a worker takes from {queue}."
        if fleet.may_serve(queue):
            return ""
        return f"No worker takes from the queue {queue}. A job waits there until one does."

    @property
    def must_confirm(self) -> bool:
        """Whether a person should be asked the `question` first."""
        is_weighty = self.warnings or self.verb in _CONSEQUENCES or not self.is_for_one_job
        return bool(self.covered and is_weighty)

    @property
    def question(self) -> str:
        """All that the plan would do, warns of and leaves out, in sentences."""
        said = [f"This will {self.verb} {self._what}." if self.covered else "Nothing matches."]
        said += [_CONSEQUENCES.get(self.verb, "")] if self.covered else []
        said += self.warnings[:_MOST_TOLD]
        if len(self.warnings) > _MOST_TOLD:
            said.append(f"There are {len(self.warnings) - _MOST_TOLD} more such warnings.")
        if self.left:
            said.append(
                f"It leaves out {counted(len(self.left), 'entry', 'entries')} with the cause "
                "outcome_unknown, since such a unit may have had its effect. Retry each by itself."
            )
        return " ".join(filter(None, said))

    @property
    def _what(self) -> str:
        first, count = self.covered[0], len(self.covered)
        is_for_jobs = self.verb in (*STATES_THAT_ALLOW, "restart")
        if not self.is_for_one_job:
            return counted(count, *(("job", "jobs") if is_for_jobs else ("entry", "entries")))
        if count > 1:
            return f"{count} entries"
        if self.verb == "restart" and first.entry:
            return f'stage "{first.entry.stage}" of job {first.job_id}'
        if first.entry and first.entry.task_log:
            return f"task {first.job_id}"
        if is_for_jobs or not first.entry:
            return f"job {first.job_id}"
        return f"{Masker().text(str(first.entry.place))} of job {first.job_id}"

    # ---- Doing it.

    def carry_out(self, *, dry_run: bool = False) -> list[Released]:
        """Act on each target, and return the results in the same order.

        A refusal does not stop the rest. For one job there is one result, with the rest in its
        `others`, and `Refused` is raised if nothing could be done.
        """
        results = [*map(self._with_queue_warning, self._act_on_all(dry_run=dry_run))]
        if not self.is_for_one_job:
            return results
        left = [not_retried(entry) for entry in self.left]
        acted = (each for each in results if each.refused not in left)
        first, *others = sorted(acted, key=lambda each: each.refused is not None)
        return [first.model_copy(update={"others": others, "left": left})]

    def _with_queue_warning(self, result: Released) -> Released:
        if not self._queue_warning or result.refused:
            return result
        warning = f"{self._queue_warning} {result.warning}".strip()
        return result.model_copy(update={"warning": warning})

    def _act_on_all(self, *, dry_run: bool) -> list[Released]:
        results = {
            number: self._result(target, dry_run, {"refused": not_retried(target.entry)})
            for number, target in enumerate(self._targets)
            if target.entry and self._is_left(target)
        }
        steerer = Steerer(self._operator, self.verb, self._options, waits=self.is_for_one_job)
        groups = self._groups()
        spread = 0 if self.is_for_one_job or self.verb in _AT_ONCE else self._options.spread
        gap = _GAP if spread is None else spread / max(1, len(groups) - 1)
        began = time.monotonic()
        for place, group in enumerate(groups):
            delay = max(0, round(place * gap - (time.monotonic() - began), 2))
            targets = [self._targets[number] for number in group]
            try:
                if self.verb in STATES_THAT_ALLOW:
                    outcomes = [steerer.steer(*targets[0], delay, dry_run)]
                else:
                    entries = [each.entry for each in targets if each.entry]
                    outcomes = self._releaser.release(entries, delay, dry_run)
            except (Refused, UnknownJob, NewerFormat) as error:
                if self.is_for_one_job and len(groups) == 1:
                    raise
                outcomes = [{"refused": str(error)}] * len(group)
            for number, outcome in zip(group, outcomes, strict=True):
                results[number] = self._result(self._targets[number], dry_run, outcome)
        found = [results[number] for number in sorted(results)]
        if self.is_for_one_job and all(each.refused for each in found):
            raise Refused(" ".join(dict.fromkeys(str(each.refused) for each in found[:_MOST_TOLD])))
        for job_id in self._gone:
            refusal = {"refused": f"Job {job_id} was released meanwhile."}
            found.append(self._result(Target(job_id), dry_run, refusal))
        return found

    def _groups(self) -> list[list[int]]:
        """Return the numbers of the targets to act on. Those in one list share a record."""
        shares = self.verb in _SHARE_A_RECORD and not self._options.original
        groups = defaultdict[object, list[int]](list)
        for number, target in enumerate(self._targets):
            if not self._is_left(target):
                groups[target.entry.log_id if shares and target.entry else number].append(number)
        return [*groups.values()]

    def _result(self, target: Target, dry_run: bool, outcome: dict[str, Any]) -> Released:
        facts = {"job_id": target.job_id, "action": self.verb, "dry_run": dry_run}
        return Released.model_validate(dict(target.entry or {}) | facts | outcome)


def not_retried(entry: QuarantineEntry) -> str:
    """Say why a retry of several entries has left this one out."""
    return (
        f"Not retried: {Masker().text(str(entry.place))} of job {entry.job_id}, which may have had "
        "its effect. If it has not, retry that entry by itself."
    )


def checked_verb(verb: Verb, allowed: Iterable[str]) -> Verb:
    """Return `verb`, or raise `UsageError` if it is none of those that are allowed."""
    if verb not in allowed:
        raise UsageError(f"The action must be one of {', '.join(allowed)}, not {verb!r}.")
    return verb


def _one_for_each_job(entries: Iterable[QuarantineEntry]) -> list[QuarantineEntry]:
    """Keep one entry of each job. Plain tasks that share an id each count as a job."""
    return [*{entry.task_log or entry.job_id: entry for entry in entries}.values()]


def plan_for_job(operator: Operator, verb: Verb, job_id: str, options: Options) -> Plan:
    """Plan a pause, resume or cancel of one job, whose id may be cut short."""
    target = Target(operator.catalog.view(job_id).state.id)
    return Plan(operator, verb, [target], options, is_for_one_job=True)


def plan_for_jobs(operator: Operator, verb: Verb, chosen: Selection, options: Options) -> Plan:
    """Plan a pause, resume or cancel of all the jobs that match, and whose state allows it."""
    allowed = STATES_THAT_ALLOW[checked_verb(verb, STATES_THAT_ALLOW)]
    if chosen.fingerprint:
        entries = EntryList(operator.channel, chosen).page(0, None)
        return Plan(operator, verb, [*map(Target.of, _one_for_each_job(entries))], options)
    reader = operator.channel.reader()
    wanted = None if chosen.ids is None else {*chosen.ids}
    if wanted is None and (search := Search(chosen.search or "", chosen.task_part or "")):
        code_of = operator.definitions.get
        found = reader.find(search, code_of, 0, None, hurry=False, keep=lambda row: row.job.id)
        wanted = {*found.jobs}
    targets = [
        Target(job.id)
        for job in sorted(reader.unfinished(), key=by_creation)
        if job.state in allowed and chosen.state in (None, job.state) and job.is_listed
        if chosen.task in (None, job.task) and (wanted is None or job.id in wanted)
    ]
    return Plan(operator, verb, targets, options)


def plan_for_entries_of_job(
    operator: Operator, verb: Verb, chosen: Selection, options: Options
) -> Plan:
    """Plan an action on entries of the job `chosen.job_id`, which may be the start of an id."""
    job = operator.catalog.view(chosen.job_id or "", chosen.token).state
    summary = operator.catalog.summary(job)
    found = summary.entries
    is_on_its_way = summary.state in ("queued", "waiting") and not chosen.tokens
    if checked_verb(verb, ENTRY_ACTIONS) != "retry":
        found = [chosen.one(job, found)]
    elif chosen.unit is not None or chosen.token:
        entry = chosen.one(job, found)
        # What has stopped one shard outside a unit may have stopped them all.
        is_shared = entry.shard and entry.part != "unit"
        found = [e for e in found if e.place.id == entry.place.id] if is_shared else [entry]
    elif options.queue and is_on_its_way and all(e.status == "skipped" for e in found):
        # An earlier retry has sent it to the wrong queue.
        return Plan(operator, "resume", [Target(job.id)], options, is_for_one_job=True)
    elif len(found := chosen.matching(job, found)) > 1:
        found = _may_be_retried(operator, job, found)
    return Plan(operator, verb, [*map(Target.of, found)], options, is_for_one_job=True)


def _may_be_retried(
    operator: Operator, job: JobState, found: list[QuarantineEntry]
) -> list[QuarantineEntry]:
    """Leave out the skipped units of stages that have finished."""
    skipping = {entry.log_id for entry in found if entry.status == "skipped"}
    jobs = {log.state.id: log.state for log in operator.catalog.views(skipping)}

    def is_allowed(entry: QuarantineEntry) -> bool:
        retry = operator.new_action("retry", "", place=entry.place)
        return entry.log_id not in jobs or not rules.objection(jobs[entry.log_id], retry)

    if allowed := [*filter(is_allowed, found)]:
        return allowed
    raise Refused(f"Job {job.id} has gone on without its entries, so they can only be dismissed.")


def _suits(verb: Verb, entry: QuarantineEntry) -> bool:
    if entry.task_log:
        return verb in (*verbs(entry), "patch")
    return (entry.status == "skipped") == (verb == "dismiss")


def plan_for_entries(operator: Operator, verb: Verb, chosen: Selection, options: Options) -> Plan:
    """Plan an action on all the entries that match, and that it suits."""
    found = EntryList(operator.channel, chosen).page(0, None)
    # An entry may reach the list after a newer one, or come from a worker with a slow clock.
    if chosen.tokens is None and chosen.count is not None and len(found) > chosen.count:
        raise Refused("More have been parked since this page was loaded. Load it again.")
    gone = dict(chosen.tokens or {})
    if chosen.tokens is None:
        found = [each for each in found if _suits(verb, each)]
    elif unlisted := gone.keys() - {entry.token for entry in found}:
        # A job's log, from which its page is made, may be ahead of the list.
        logs = operator.catalog.views({gone[token] for token in unlisted})
        ahead = (e for log in logs for e in operator.catalog.summary(log.state).entries)
        found += {e.token: e for e in ahead if e.token in unlisted and chosen.matches(e)}.values()
    for entry in found:
        gone.pop(entry.token, None)
    if checked_verb(verb, ENTRY_ACTIONS) in ("cancel", "restart"):
        found = _one_for_each_job(found)
    by_filter = chosen.tokens is None and not chosen.token
    targets = [*map(Target.of, found)]
    return Plan(operator, verb, targets, options, by_filter=by_filter, gone=[*gone.values()])
