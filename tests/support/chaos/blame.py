"""Whether the trace explains the charges by which a place was poisoned."""

from chaos.app import LEASE_SECONDS
from chaos.history import failures_in

FREE_HAND_OVERS = 25
# A server stays out of reach for a while after a cut, until TCP and the clients have tried again.
RECOVERY_SECONDS = LEASE_SECONDS


def why_unfair(history, job, charges):
    """`charges` are records, each with its failure. The last is the one that poisoned."""
    last_record, last = charges[-1]
    if last["cause"] == "outcome_unknown" or _is_hopeless(job, last):
        charges = charges[-1:]
    for record, failure in charges:
        if not _is_explained(history, job, record, failure):
            detail = failure["evidence"]["detail"]
            return f"no fault explains record {record['seq']} ({failure['cause']}: {detail})"
    if last["cause"] != "worker_lost":
        return None
    runs = [run for run in job.runs if run.claim["seq"] < last_record["seq"] and run.was_lost]
    if len(runs) <= sum(failure["cause"] == "worker_lost" for _, failure in charges):
        return "the first loss of its worker was not free"
    if not (_killed_its_worker(runs[-1]) or _was_silenced(history, runs[-1])):
        return "its worker was taken down by a job next door"
    return None


def _is_hopeless(job, failure):
    is_once = job.options.get("idempotent") is False and failure["place"].get("stage") == "square"
    return is_once or failure["evidence"].get("error") == "Poison"


def _is_explained(history, job, record, failure):
    run = job.run_of(record)
    planned = {each["how"] for each in run.traced("misbehaved")} if run else set()
    if not run:  # The store may have lost the claim of that run.
        misdeeds = history.traced("misbehaved")
        planned = {each["how"] for each in misdeeds if history.lost.get(each["claim"]) == job.id}
    is_bad_unit = failure["place"].get("key") == str(job.plan.get("bad", {}).get("item"))
    match failure["cause"]:
        case _ if job.task == "too_large" and failure["place"]["part"] == "delivery":
            return True
        case "exception" if is_bad_unit and planned & {"raise", "poison"}:
            return failure["evidence"].get("error") in ("ValueError", "Poison")
        case "signal" if is_bad_unit and "segfault" in planned:
            return True
        case "exit" if is_bad_unit and "segfault" in planned:
            # The exit code passes through the worker's temporary folder, which may be emptied.
            return "exit_code" not in failure["evidence"]
        case "signal" | "exit" | "exception":
            return _was_killed_alone(history, job, record, failure) or _is_past_free_hand_overs(
                job, record
            )
        case "worker_lost":
            return bool(run) and _lost_its_worker(history, run)
        case "outcome_unknown" if run and job.options.get("idempotent") is False:
            # Whatever cuts such a unit short parks it, even a deploy.
            faults = history.faults_on(run.worker, *run.span)
            return (
                bool(faults or planned)
                or _lost_its_worker(history, run)
                or _was_asked_to_stop(history, run)
            )
    return False


def _was_killed_alone(history, job, record, failure):
    """A process may be killed before it has claimed the job."""
    if failure["evidence"].get("signal") != "SIGKILL":
        return False
    run = job.run_of(record)
    since = (run.claim if run else job.records[record["seq"] - 2])["tried"]
    kills = history.faults_on(failure["evidence"]["worker"], since, record["tried"], "kill_process")
    return any(not run or kill.pid == run.claim["owner"]["pid"] for kill in kills)


def _is_past_free_hand_overs(job, record):
    hand_overs = 0
    for earlier in job.records[: record["seq"]]:
        hand_overs += earlier["kind"] == "released"
        if earlier["kind"] == "checkpoint" and not failures_in(earlier):
            hand_overs = 0
    return hand_overs >= FREE_HAND_OVERS


def _was_asked_to_stop(history, run):
    return bool(history.faults_on(run.worker, 0, run.span[1], "deploy"))


def _killed_its_worker(run):
    return any(each["how"] == "kill_worker" for each in run.traced("misbehaved"))


def _lost_its_worker(history, run):
    killers = (each for each in history.traced("misbehaved") if each["how"] == "kill_worker")
    was_killed = any(each["worker"] == run.worker and each["at"] < run.span[1] for each in killers)
    return was_killed or _was_silenced(history, run)


def _was_silenced(history, run):
    """It was killed or frozen, lost its monitor, or could reach neither server.

    Nobody can tell any of these from a death.
    """
    since, until = run.span
    since -= LEASE_SECONDS
    if history.faults_on(run.worker, since, until, "kill", "freeze", "kill_monitor"):
        return True
    cuts = history.faults_on(run.worker, since - RECOVERY_SECONDS, until, "cut")
    return any(
        max(one.began, other.began) <= min(one.ended, other.ended) + RECOVERY_SECONDS
        for one in cuts
        for other in cuts
        if "redis" in one.servers and "store" in other.servers
    )
