"""The promises of docs/guarantees.md, each as a function of a run's history.

Each yields a job's id and what is wrong with it. None uses Lazaretto's own reading of a log.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from math import inf

from chaos import oracles
from chaos.blame import why_unfair
from chaos.history import data_of, failures_in, in_place, place_id, places_of, settled_in
from chaos.jobs import PATIENT_REVIEW_SECONDS
from chaos.plain_tasks import a_watched_task_does_not_loop_or_vanish

MAX_ATTEMPTS = 3
SEGMENT = 256
# With the store in reach for so long, a worker has had its chance to store a job. It covers the
# time-outs of a request that was under way.
CHANCE_SECONDS = 20
WAITS_FOR_A_PERSON = ("quarantined", "paused")


def nothing_accepted_is_lost(history):
    known = history.jobs.keys() | history.set_back
    for event in history.traced("accepted"):
        if event["job"] not in known:
            yield event["job"], "it was accepted, and has no log"
    for event in history.traced("sending"):
        job_id = event["job"]
        if job_id not in known and not _may_be_unstored(history, event):
            yield job_id, "a worker received it, and it has no log"
    for job in history.jobs.values():
        if _was_refused(history, job):
            continue
        # One that has its result is a case for `no_loop_is_endless`.
        if not (job.is_finished or _waits_visibly(history, job) or job.of_kind("ended")):
            last = job.records[-1]
            yield job.id, f"it is stuck after record {last['seq']} ({last['kind']})"


def _was_refused(history, job):
    """`.delay()` or `redo` raised: the store went away just after it had taken the first record."""
    was_called = any(not each.get("by_name") for each in history.of_job(job.id, "sending"))
    was_called |= "redo" in job.created
    return len(job.records) == 1 and was_called and not history.of_job(job.id, "accepted")


def _may_be_unstored(history, sending):
    """Only if each worker that got it ended before it could store it.

    The broker must then still have the message, unless Redis has lost data.
    """
    receptions = history.of_job(sending["job"], "received")
    has_lost_data = any(each.loses_data and each.ended > sending["at"] for each in history.faults)
    if receptions and not (has_lost_data or sending["job"] in history.end["in_broker"]):
        return False
    ended = {each["worker"]: each["at"] for each in history.traced("exited")}
    return not any(
        _had_the_store(history, each["worker"], each["at"], ended.get(each["worker"], inf))
        for each in receptions
    )


def _had_the_store(history, worker, since, until):
    faults = history.faults_on(worker, since, until)
    for fault in sorted(faults, key=lambda each: each.began):
        if "store" in fault.servers or fault.does in ("freeze", "kill_monitor"):
            if fault.began - since > CHANCE_SECONDS:
                return True
            since = max(since, fault.ended)
    return until - since > CHANCE_SECONDS


def _waits_visibly(history, job):
    """It is listed as parked or paused, and its log agrees. Or it waits for such a child."""
    last = job.records[-1]
    if last["kind"] == "waiting" and last["wait"].get("children"):
        return any(not each.is_finished for each in job.children + job.shards)
    is_parked = last["kind"] == "parked" or last.get("verdict") == "park"
    listed = history.end["listed"].get(job.parent_id if job.is_shard else job.id)
    return (is_parked or last.get("action") == "pause") and listed in WAITS_FOR_A_PERSON


def a_resume_starts_at_the_next_unit(history):
    for job in history.jobs.values():
        for run in job.runs:
            done = {
                (unit["stage"], unit["key"])
                for record in job.records[: run.claim["seq"]]
                for unit in settled_in(record)
                if unit["outcome"] == "done"
            }
            for start in run.traced("unit"):
                if (start["stage"], start["key"]) in done:
                    yield job.id, f"{_unit(start)} ran again after its checkpoint"
            yield from ((job.id, each) for each in _hasty_starts(job, run))
        if job.options.get("idempotent") is False:
            yield from ((job.id, each) for each in _unasked_repeats(job))


def _hasty_starts(job, run):
    """Where units run one by one, each with a checkpoint of its own."""
    if {"concurrency", "checkpoint"} & job.options.keys():
        return
    starts = [each for each in run.traced("unit") if each["stage"] in ("square", "chunks")]
    for start, following in pairwise(starts):
        key = start["key"]
        told = (
            record
            for record in run.records
            if any(unit["key"] == key for unit in settled_in(record))
            or any(each["place"].get("key") == key for each in _failed_calls_in(record))
        )
        if not any(start["at"] < record["stored"] <= following["at"] for record in told):
            yield f"{_unit(following)} started before the outcome of unit {key} was stored"


def _failed_calls_in(record):
    return in_place(record, "failure") + in_place(record, "waiting")


def _unasked_repeats(job):
    starts = Counter(each["key"] for each in job.traced("unit", "square"))
    put_off = Counter(each["key"] for each in job.traced("misbehaved") if each["how"] == "put_off")
    asked = Counter(key for each in job.actions("retry") for _, _, key in places_of(each))
    for key, count in starts.items():
        if count > 1 + asked[key] + put_off[key]:
            yield f"unit {key} is not idempotent, and ran {count} times on {asked[key]} retries"


def a_resumed_job_equals_an_uninterrupted_one(history):
    for job in history.jobs.values():
        if job.outcome == "failed" and not _has_cancelled_child(job):
            yield job.id, f"it failed: {job.of_kind('ended')[-1].get('why')}"
        elif job.outcome == "cancelled" and not (job.actions("cancel") or job.parent_id):
            yield job.id, "it is cancelled, and nobody asked for that"
        elif job.outcome == "succeeded" and not job.is_shard and job.task != "too_large":
            allowed = _results_allowed(history, job)
            if job.result not in allowed:
                yield job.id, f"its result is {job.result}, and should be {allowed[0]}"


def _has_cancelled_child(job):
    return any(child.outcome == "cancelled" for child in job.children)


def _results_allowed(history, job):
    match job.task:
        case "squares" | "nightly":
            return [oracles.squares(job.plan, *_decided_for(job))]
        case "family":
            children = {child.plan["tag"]: child for child in job.children}
            plans = job.plan["children"]
            return [[oracles.squares(p, *_decided_for(children[p["tag"]])) for p in plans]]
        case "saving":
            return [oracles.saving(job.plan)]
        case "long_unit":
            return ["done"]
    answers = {each["place"]["stage"]: each["why"] for each in job.actions("answer")}
    patient = answers.get("patient", "nobody" if _timed_out_in_time(job) else "an answer")
    return [
        [patient, answers.get("hasty", "nobody"), parcel]
        for parcel in _parcels_allowed(history, job) or ["a value that was sent"]
    ]


def _timed_out_in_time(job):
    woken = [each for each in job.of_kind("woken") if each.get("review") == "patient"]
    asked = next(each for each in job.of_kind("waiting") if each["wait"].get("review") == "patient")
    return bool(woken) and woken[0]["stored"] - asked["tried"] >= PATIENT_REVIEW_SECONDS


def _parcels_allowed(history, job):
    """The one that was accepted, or else any whose sender never heard."""
    sent = [each["ticket"] for each in history.of_job(job.id, "acting") if each["verb"] == "send"]
    accepted = [each for each in sent if history.verdicts.get(each)]
    return accepted or [each for each in sent if each not in history.verdicts]


def _decided_for(job):
    """The keys that were skipped, by policy or by an operator; and those that were supplied."""
    skipped, supplied = set(), set()
    if job.original:
        skipped, supplied = (keys - job.chosen_keys for keys in _decided_for(job.original))
    for record in (record for log in (job, *job.shards) for record in log.records):
        failures = failures_in(record)
        skipped |= {each["place"]["key"] for each in failures if each["verdict"] == "skip"}
        skipped -= {each["place"]["key"] for each in in_place(record, "second_try")}
        keys = {key for _, stage, key in places_of(record) if stage == "square"}
        match record.get("action"):
            case "skip":
                skipped |= keys
            case "supply":
                skipped -= keys
                supplied |= keys
            case "retry":
                skipped -= keys
    return skipped, supplied


def no_loop_is_endless(history):
    for job in history.jobs.values():
        if job.of_kind("ended") and not (job.is_finished or _waits_visibly(history, job)):
            yield job.id, "its delivery has neither ended nor been parked"
        yield from ((job.id, each) for each in _attempts_past_the_cap(job))
        yield from ((job.id, each) for each in _uncharged_failures(history, job))


def _attempts_past_the_cap(job):
    attempts = Counter()
    for record in job.records:
        for failure in failures_in(record):
            # The charge for a lost worker may be taken back. `blame_is_fair` counts those.
            if failure["verdict"] == "retry" and failure["cause"] != "worker_lost":
                attempts[place := place_id(failure["place"])] += 1
                if attempts[place] == MAX_ATTEMPTS:
                    yield f"{place} is tried again after {MAX_ATTEMPTS} failures"
        cleared = [place_id(each["place"]) for each in record.get("events", [])]
        if record["kind"] == "action":
            cleared += places_of(record)
        if record.get("sealed") or any(settled_in(record)) or record["kind"] == "spawned":
            cleared += [place for place in attempts if place[0] != "unit"]
        for place in cleared:
            del attempts[place]


def _uncharged_failures(history, job):
    """A failure beside other work is free once, and a fault may keep one from being recorded."""
    uncharged = 0
    for run in job.runs:
        failed = [each for each in run.traced("misbehaved") if each["how"] in ("raise", "segfault")]
        charged = sum(len(failures_in(record)) for record in run.records)
        was_cut_short = history.faults_on(
            run.worker, *run.span, "kill", "deploy", "kill_process", "empty_folder"
        )
        was_lost = run.last and run.last.get("lost")
        uncharged += max(0, len(failed) - charged - bool(was_cut_short or was_lost))
    if uncharged > 2 * (1 + len(job.of_kind("action"))):
        yield f"its bad unit failed {uncharged} times with no charge"


def blame_is_fair(history):
    for job in history.jobs.values():
        charges = defaultdict(list)
        for record in job.records:
            for failure in failures_in(record):
                place = place_id(failure["place"])
                charges[place].append((record, failure))
                if failure["verdict"] != "retry":
                    counted = charges.pop(place)[-MAX_ATTEMPTS:]
                    if why := why_unfair(history, job, counted):
                        yield job.id, f"{place} was poisoned in record {record['seq']}: {why}"
        yield from ((job.id, each) for each in _too_many_deaths(history, job))


def _too_many_deaths(history, job):
    deaths = 0
    for run in job.runs:
        for death in (each for each in run.traced("misbehaved") if each["how"] == "kill_worker"):
            # It may pass for a deploy or an outage, or come when the run has lost the job.
            is_stale = run.last and run.last["tried"] < death["at"]
            was_stopping = history.faults_on(run.worker, 0, death["at"], "deploy")
            was_held_up = not run.was_lost and history.faults_on(run.worker, *run.span, "cut")
            deaths += not (is_stale or was_stopping or was_held_up)
            if deaths > MAX_ATTEMPTS + 1:
                yield f"{_unit(death)} has taken {deaths} workers down, and was not parked"
                return
        if run.last and run.last.get("verdict", "retry") != "retry":
            deaths = 0


def one_writer(history):
    claims = set()
    for job in history.jobs.values():
        owned = set()
        for run, following in pairwise([*job.runs, None]):
            claims.add(run.claim["name"])
            if following and not run.last:
                yield job.id, f"record {following.claim['seq']} claims it while it is running"
            owned |= {
                each["seq"] for each in run.records if each["written_in"] == run.claim["name"]
            }
        for record in job.records:
            is_an_owners = record["kind"] in ("checkpoint", "inner", "intent", "delivered")
            if is_an_owners and record["seq"] not in owned:
                yield job.id, f"record {record['seq']} ({record['kind']}) is not its owner's"
    for run in history.traced("run"):
        if run["claim"] not in claims:
            yield run["job"], "it ran with no claim in its log"


def it_finishes_once(history):
    for job in history.jobs.values():
        delivered = job.of_kind("delivered")
        if delivered and any(run.claim["seq"] > delivered[0]["seq"] for run in job.runs):
            yield job.id, "it was claimed again after it had finished"
        if len(job.of_kind("ended")) > 1 and not job.actions("cancel"):
            yield job.id, "it ended twice"
        if delivered and job.created["call"].get("options", {}).get("link"):
            yield from ((job.id, each) for each in _wrong_callbacks(history, job))


def _wrong_callbacks(history, job):
    """A run that is cut short in its delivery may have sent them already."""
    sent = history.of_job(job.id, "callback_sent")
    errbacks = history.of_job(job.id, "errback")
    if job.id in history.set_back:  # Those before its ending were for one that was lost.
        ending = (job.actions("cancel") or job.of_kind("ended"))[0]
        sent = [each for each in sent if each["at"] > ending["tried"]]
    if job.outcome != "succeeded":
        if sent or not errbacks:
            yield f"it is {job.outcome}, with {len(sent)} callbacks and {len(errbacks)} errbacks"
        return
    called_back = history.of_job(job.id, "called_back")
    if job.id in history.set_back:  # These do not say which ending they were sent for.
        errbacks = called_back = []
    if errbacks or not sent:
        yield f"it succeeded, with {len(sent)} callbacks and {len(errbacks)} errbacks"
    if len(sent) > len({each["claim"] for each in sent}):
        yield "one run sent its callback twice"
    for each in (*sent, *called_back):
        if each["result"] != job.result or each["at"] < job.of_kind("ended")[0]["tried"]:
            yield f"its callback got {each['result']}, which was not its stored result"


def history_is_only_added_to(history):
    for job in history.jobs.values():
        before = {"seq": 0, "hash": ""}
        for record in job.records:
            follows = (
                record["seq"] == before["seq"] + 1 and record.get("prev", "") == before["hash"]
            )
            if not (record["is_sound"] and follows):
                yield job.id, f"its chain is broken at record {record['seq']}"
            before = record
    deleted = {each["log"]: each["at"] for each in reversed(history.traced("deleting"))}
    for job_id in deleted.keys() & history.jobs.keys():
        if not history.jobs[job_id].is_finished:
            yield job_id, "retention deleted it before it had finished"
    names = {record["name"] for job in history.jobs.values() for record in job.records}
    refused = {*_logs_of_refused_redos(history)}
    for write in (each for each in history.traced("written") if each["log"] not in refused):
        job = history.jobs.get(write["log"])
        # A writer that is behind the times may stray into a slot that is free again.
        is_packed = job and write["seq"] <= len(job.records) // SEGMENT * SEGMENT
        is_stray = is_packed or write["at"] > deleted.get(write["log"], inf)
        if write["created"] and write["record"] not in names and not is_stray:
            yield write["log"], f"record {write['seq']} was stored, and is not in its log"
    for asked in history.traced("acting"):
        is_direct = asked["verb"] in ("retry", "skip", "supply", "answer", "dismiss", "resume")
        if is_direct and history.verdicts.get(asked["ticket"]) and not _mentions(history, asked):
            yield asked["job"], f"a {asked['verb']} was accepted, and is not in its log"


def _logs_of_refused_redos(history):
    """A redo that finds its original being deleted erases the log that it has just begun."""
    asked_at = {each["ticket"]: each["at"] for each in history.traced("acting")}
    for refusal in history.traced("acted"):
        if "cannot be redone, because it is being deleted" in refusal.get("detail", ""):
            began, ended = asked_at[refusal["ticket"]], refusal["at"]
            meanwhile = (each for each in history.traced("written") if began < each["at"] < ended)
            new_logs = [each["log"] for each in meanwhile if each["seq"] == 1]
            yield from [log for log in new_logs if log not in history.jobs][:1]


def _mentions(history, asked):
    """The records of an action, or of the refusal of a request."""
    job = history.jobs.get(asked["job"])
    records = (record for log in ([job, *job.shards] if job else []) for record in log.records)
    return [each for each in records if each.get("why") == asked["ticket"] and each.get("who")]


def nothing_is_silently_altered(history):
    returned = {each["call"]: each["key"] for each in history.traced("unit") if "call" in each}
    for job in history.jobs.values():
        yield from ((job.id, each) for each in _altered_values(job, returned))
        keys = {(e["stage"], e["key"], e["idempotency_key"]) for e in job.traced("unit")}
        if len(keys) > len({(stage, key) for stage, key, _ in keys}):
            yield job.id, "a unit's idempotency key changed between its attempts"
        if history.of_job(job.id, "sending"):
            for run in job.traced("run"):
                if run["tenant"] != job.plan["tag"]:
                    yield job.id, f"a run got the header {run['tenant']!r}"
    yield from _misapplied_actions(history)


def _altered_values(job, returned):
    """`returned` has the key of the unit that each call was for."""
    squares = job.outputs("square")
    if job.outcome == "succeeded" and "double" in {
        each["stage"] for each in job.of_kind("checkpoint")
    }:
        done = [key for key, unit in squares.items() if unit["outcome"] == "done"]
        doubled = [u["key"] for r in job.records for u in settled_in(r) if u["stage"] == "double"]
        if sorted(doubled) != sorted(done):
            yield f"its second stage had the rows {doubled}, and its first gave {done}"
    for start in job.traced("unit", "double"):
        key = start["key"]
        call = (squares.get(key, {}).get("value") or {}).get("call")
        as_text = oracles.square_as_text if returned.get(call) == key else oracles.supplied_as_text
        if start["given"] != as_text(key, call):
            yield f"{_unit(start)} was given {start['given']}, and not {as_text(key, call)}"


def _misapplied_actions(history):
    used = set()
    for asked in history.traced("acting"):
        taken = [each for each in _mentions(history, asked) if each["kind"] == "action"]
        if taken and history.verdicts.get(asked["ticket"]) is False:
            yield asked["job"], f"a {asked['verb']} was refused, and is in its log"
        for action in taken if "token" in asked else ():
            if [place[1:] for place in places_of(action)] != [(asked["stage"], asked["key"])]:
                yield asked["job"], f"record {action['seq']} acts on what the operator did not see"
            if (asked["job"], asked["token"]) in used:
                yield asked["job"], f"record {action['seq']} acts on a token that was used up"
            used.add((asked["job"], asked["token"]))


def a_unit_fails_alone(history):
    for job in history.jobs.values():
        for run in job.runs:
            # A redo first runs the job's function over its original's log.
            if len(run.traced("source_read")) > 1 and not job.original:
                yield job.id, f"the run of record {run.claim['seq']} read its source twice"
            starts = Counter((each["stage"], each["key"]) for each in run.traced("unit"))
            starts.subtract((each["stage"], each["key"]) for each in run.traced("misbehaved"))
            for stage, key in (unit for unit, count in starts.items() if count > 1):
                yield job.id, f'unit {key} of "{stage}" did not fail, and ran twice in one run'
        yield from ((job.id, each) for each in _needless_unwindings(job))


def _needless_unwindings(job):
    """Only a unit's last attempt calls for a fresh start, and so its first failure never does."""
    failed = set()
    for record in job.records:
        for failure in failures_in(record):
            place = place_id(failure["place"])
            is_planned = failure["evidence"].get("error") == "ValueError"
            ended_the_run = record["kind"] == "failure" and failure["verdict"] == "retry"
            if is_planned and ended_the_run and place not in failed:
                yield f"the first exception of {place} restarted the job, in record {record['seq']}"
            failed.add(place)


def finished_work_is_not_paid_for_twice(history):
    shared = _shared_outputs(history)
    for job in history.jobs.values():
        for run in job.runs:
            yield from ((job.id, each) for each in _repeats_within_units(job, run))
            for start in (each for each in run.traced("unit") if each["stage"] == "square"):
                since = shared.get((job.options.get("reuse"), start["key"]), inf)
                if since < run.claim["tried"] and not _was_set_back(job, run, start["key"]):
                    yield job.id, f"{_unit(start)} ran, though its output was there to reuse"
        if job.original:
            chosen = job.chosen_keys
            for start in job.traced("unit"):
                if start["stage"] != "add" and start["key"] not in chosen:
                    yield job.id, f"{_unit(start)} ran in a redo that chose only {sorted(chosen)}"


def _was_set_back(job, run, key):
    """An operator who retries a unit has it run."""
    earlier = job.records[: run.claim["seq"]]
    return any(each[2] == key for r in earlier if r["kind"] == "action" for each in places_of(r))


def _shared_outputs(history):
    """When each item was first in the store, by its `reuse=` name and its key."""
    since = {}
    for job in (job for job in history.jobs.values() if "reuse" in job.options):
        calls = {each["call"] for each in job.traced("unit", "square")}
        for record in job.records:
            for unit in (each for each in settled_in(record) if each["stage"] == "square"):
                if (unit["value"] or {}).get("call") in calls:
                    name = job.options["reuse"], unit["key"]
                    since[name] = min(since.get(name, inf), record["stored"])
    return since


def _repeats_within_units(job, run):
    stored = [(record, each) for record in job.of_kind("inner") for each in record["events"]]
    for effect in (*run.traced("inner_step"), *run.traced("chunk")):
        for record, event in stored:
            is_known = record["seq"] < run.claim["seq"] or (
                record["written_in"] == run.claim["name"] and record["stored"] < effect["at"]
            )
            if is_known and event["place"]["key"] == effect["key"] and _covers(event, effect):
                yield f"{_unit(effect)} repeated work that record {record['seq']} holds"
                break


def _covers(event, effect):
    if "step" in effect:
        return event["kind"] == "step" and event["place"]["step"] == effect["step"]
    if event["kind"] != "saved":
        return False
    next_chunk, _ = data_of(event["data"]["value"])
    return effect["chunk"] < next_chunk


# What other pages of the docs say.


def workers_wait_out_outages(history):
    killed = {
        each["worker"] for each in history.traced("misbehaved") if each["how"] == "kill_worker"
    }
    for event in history.traced("exited"):
        if not (event["asked"] or event["worker"] in killed):
            yield event["worker"], f"the worker exited unasked, with the code {event['code']}"


def lists_agree_with_logs(history):
    for job_id, state in history.end["listed"].items():
        if job_id not in history.jobs or history.jobs[job_id].is_finished:
            yield job_id, f"it is still listed as {state}"


def exclusive_jobs_take_turns(history):
    turns = []
    for job in (job for job in history.jobs.values() if job.task == "nightly" and not job.is_shard):
        endings = job.of_kind("ended") + job.actions("cancel")
        if work := job.of_kind("checkpoint") + job.of_kind("spawned"):
            began = min(each["stored"] for each in work)
            turns.append((began, min((each["tried"] for each in endings), default=inf), job.id))
    for (earlier_began, ended, earlier), (began, _, job_id) in pairwise(sorted(turns)):
        if began < ended and not history.went_back(earlier_began, began):
            yield job_id, f"it worked before job {earlier} had ended"


def operators_meet_only_our_errors(history):
    for detail in {each["detail"] for each in history.traced("operator_error")}:
        if "_app.send_task(" not in detail:  # which runs none of Lazaretto's code
            yield "operators", detail


def _unit(event):
    return f'unit {event["key"]} of "{event["stage"]}"'


PROMISES = [
    nothing_accepted_is_lost,
    a_resume_starts_at_the_next_unit,
    a_resumed_job_equals_an_uninterrupted_one,
    no_loop_is_endless,
    blame_is_fair,
    one_writer,
    it_finishes_once,
    history_is_only_added_to,
    nothing_is_silently_altered,
    a_unit_fails_alone,
    finished_work_is_not_paid_for_twice,
    a_watched_task_does_not_loop_or_vanish,
]
CHECKS = [
    *PROMISES,
    workers_wait_out_outages,
    lists_agree_with_logs,
    exclusive_jobs_take_turns,
    operators_meet_only_our_errors,
]


@dataclass(frozen=True)
class Violation:
    promise: str
    subject: str
    detail: str

    def __str__(self):
        return f"{self.promise}: {self.subject}: {self.detail}"


def check(history):
    """Return every violation in a history."""
    return [
        Violation(each.__name__, subject, detail)
        for each in CHECKS
        for subject, detail in dict.fromkeys(each(history))
    ]
