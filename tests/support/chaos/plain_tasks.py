"""The watched plain tasks of a run: what they do, who releases them, and their promise."""

import os
import signal
import time
import uuid
from collections import Counter
from math import inf

from faults import segfault

from chaos.jobs import mended_flag
from chaos.plans import pick
from chaos.trace import trace
from lazaretto.dispatch import plain_tasks

KINDS = {
    "plain.early": {},
    "plain.late": {"acks_late": True, "reject_on_worker_lost": True},
}
# How a task goes wrong until an operator has mended it, and a weight.
WAYS = {None: 60, "slow": 5, "raise": 20, "segfault": 14, "kill_worker": 0.3}
MOST_RUNS = 3
VISIBILITY_SECONDS = 10


def is_task_log(log_id):
    return "--task-" in log_id


def run(self, how):
    facts = {"job": self.request.id, "worker": os.environ["CHAOS_WORKER"], "run": uuid.uuid4().hex}
    is_bad = how not in (None, "slow") and not mended_flag(self.request.id).exists()
    trace("task_began", crashes=is_bad and how != "raise", **facts)
    if is_bad and how == "raise":
        raise ValueError("planned")
    if is_bad and how == "segfault":
        segfault()
    if is_bad:
        trace("misbehaved", how=how, claim=None, **facts)
        os.killpg(0, signal.SIGKILL)
    time.sleep(4 if how == "slow" else 0.05)
    trace("task_done", **facts)


def register(app):
    for name, options in KINDS.items():
        app.task(name=name, bind=True, **options)(run)
    publish = plain_tasks.publish_again

    def traced_publish(connection, message, *args):
        publish(connection, message, *args)
        trace("task_sent_again", job=message.headers["id"])

    plain_tasks.publish_again = traced_publish


class TaskOperator:
    """Sends plain tasks, and mends and retries each that it finds in quarantine."""

    def __init__(self, app, random):
        self._app = app
        self._random = random
        self._held_since = {}

    def send(self):
        task_id = str(uuid.uuid4())
        name = self._random.choice([*KINDS])
        self._app.send_task(name, (pick(self._random, WAYS),), task_id=task_id)
        trace("task_sent", job=task_id, name=name)

    def release(self, entry):
        facts = {"job": entry.job_id, "token": entry.token}
        trace("task_listed", attempts=entry.attempts, dead_letter=entry.dead_letter, **facts)
        mended_flag(entry.job_id).touch()
        self._app.lazaretto.quarantine.retry(entry.job_id, token=entry.token)

    def bring_back(self):
        """Have a short visibility timeout for plain tasks alone."""
        with self._app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            channel = connection.default_channel
            # Kombu's own times are on the hosts' wrong clocks. They only tell the deliveries of a
            # message apart, which share its tag and each have the whole timeout.
            now = time.monotonic()
            times = dict(channel.client.zrange("unacked_index", 0, -1, withscores=True))
            held = channel.client.hgetall("unacked").items()
            deliveries = [(tag, times.get(tag)) for tag, message in held if b'"plain.' in message]
            self._held_since = {each: self._held_since.get(each, now) for each in deliveries}
            for (tag, _), since in self._held_since.items():
                if now - since > VISIBILITY_SECONDS:
                    channel.qos.restore_by_tag(tag)


def a_watched_task_does_not_loop_or_vanish(history):
    for sent in history.traced("task_sent"):
        task_id = sent["job"]
        for problem in (_vanished, _looped, _held_unfairly, _sent_twice):
            if detail := problem(history, sent, lambda what, i=task_id: history.of_job(i, what)):
                yield task_id, detail


def _vanished(history, sent, traced):
    is_kept = sent["job"] in history.end["listed"] or sent["job"] in history.end["in_broker"]
    # Celery itself may lose a message that it has acknowledged and not yet started.
    if traced("task_done") or is_kept or not (began := traced("task_began")):
        return None
    last = began[-1]
    # Its message or its entry was only in Redis, in the store's newest records, or in a folder.
    losses = history.faults_on(
        last["worker"], last["at"], last["at"] + 30, "go_back", "empty_folder"
    )
    if losses or any(each.loses_data and each.ended > last["at"] for each in history.faults):
        return None
    # So may a worker that has neither server when it ends.
    ended = next((e["at"] for e in history.traced("exited") if e["worker"] == last["worker"]), None)
    cuts = history.faults_on(last["worker"], ended - 30, ended, "cut") if ended else []
    if {"redis", "store"} <= {server for each in cuts for server in each.servers}:
        return None
    return "it ran and never finished, and is neither in quarantine nor in the broker"


def _looped(history, sent, traced):
    crashes = [each for each in traced("task_began") if each["crashes"]]

    def may_be_uncounted(crash):
        faults = history.faults_on(crash["worker"], crash["at"] - 5, crash["at"] + 15)
        return any(each.does not in ("skew", "kill_process") for each in faults)

    counted = [each for each in crashes if not may_be_uncounted(each)]
    has_lost_counts = crashes and history.went_back(crashes[0]["at"], crashes[-1]["at"])
    if len(counted) > MOST_RUNS and not has_lost_counts:
        return f"it crashed {len(crashes)} times"
    return None


def _held_unfairly(history, sent, traced):
    """The first of three losses may be that of a worker where it had not started."""
    cut_short = len(traced("task_began")) - len(traced("task_done"))
    is_held = any(
        e["attempts"] >= MOST_RUNS and not e["dead_letter"] for e in traced("task_listed")
    )
    # A frozen worker seems lost, and finishes its runs afterwards.
    cut_short += sum(
        bool(history.faults_on(each["worker"], each["at"] - 15, each["at"], "freeze", "cut"))
        for each in traced("task_done")
    )
    if is_held and cut_short < MOST_RUNS - 1:
        return f"it was held, though only {cut_short} of its runs were cut short"
    return None


def _sent_twice(history, sent, traced):
    entries = Counter(each["token"] for each in traced("task_listed"))
    if len(traced("task_sent_again")) > len(entries) and not history.went_back(sent["at"], inf):
        return f"it had {len(entries)} entries, and was sent {len(traced('task_sent_again'))} times"
    return None
