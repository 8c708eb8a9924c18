"""The people of a run. They send jobs and act on them, through public calls, and trace it all."""

import threading
import time
import traceback
import uuid
from collections import deque
from contextlib import suppress

from celery.backends.redis import RedisBackend
from kombu.exceptions import OperationalError
from redis import RedisError

from chaos import plans
from chaos.jobs import mended_flag
from chaos.plain_tasks import TaskOperator
from chaos.trace import trace
from lazaretto import LazarettoError
from lazaretto.errors import Refused

OUTAGES = (LazarettoError, OperationalError, RedisError)
ENDED = ("succeeded", "failed", "cancelled")
# A patient review stays open for about so long, for faults to meet it.
THINKING_SECONDS = 6


class Operators:
    """They know only what the lists show, so a job that waits unseen is never released.

    Attributes:
        meddle: whether they also pause, cancel and redo jobs that need nothing.
    """

    def __init__(self, app, random):
        # Nobody here waits for a result, so nobody need subscribe to one.
        RedisBackend.on_task_call = lambda *args: None
        self.meddle = False
        self._app = app
        self._lz = app.lazaretto
        self._random = random
        self._tasks = TaskOperator(app, random)
        self._plans = {}
        self._redone = set()
        self._first_seen = {}
        # What was done before, to be tried again with a token that is stale by then.
        self._stale = deque(maxlen=20)
        self._stopping = threading.Event()
        self._threads = []

    def keep_sending(self, count_live, at_once):
        upcoming = plans.random_plans(self._random)

        def top_up():
            if self.meddle:
                for _ in range(min(3, at_once - count_live())):
                    self.send(next(upcoming), by_name=self._random.random() < 0.3)

        self._repeat(top_up, 0.5)
        self._repeat(lambda: self.meddle and self._tasks.send(), 0.7)
        self._repeat(self._tasks.bring_back, 2)

    def keep_attending(self):
        self._repeat(self._attend, 0.5)

    def stop(self):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, work, seconds):
        def loop():
            while not self._stopping.wait(seconds):
                try:
                    with suppress(*OUTAGES):
                        work()
                except Exception:
                    trace("operator_error", detail=traceback.format_exc())

        self._threads.append(threading.Thread(target=loop, daemon=True))
        self._threads[-1].start()

    def send(self, plan, *, by_name=False):
        job_id = str(uuid.uuid4())
        options = {"task_id": job_id, "headers": {"tenant": plan["tag"]}}
        if plan["task"] != "too_large":
            options["link"] = self._app.signature("callback", args=(job_id,))
            options["link_error"] = self._app.signature("errback")
        self._plans[job_id] = plan
        trace("sending", job=job_id, plan=plan, by_name=by_name)
        if by_name:
            self._app.send_task(plan["task"], (plan,), **options)
        else:
            self._app.tasks[plan["task"]].apply_async((plan,), **options)
            trace("accepted", job=job_id)
        return job_id

    def _act(self, verb, job_id, call, **seen):
        """`call` is given a ticket as its reason, by which the action is found in the log."""
        ticket = uuid.uuid4().hex[:12]
        trace("acting", ticket=ticket, verb=verb, job=job_id, **seen)
        try:
            result = call(ticket)
        except Refused as refusal:
            trace("acted", ticket=ticket, accepted=False, detail=str(refusal))
            return None
        except OUTAGES:  # It may or may not have been recorded.
            return None
        trace("acted", ticket=ticket, accepted=True)
        return result

    def _attend(self):
        jobs = self._lz.jobs.recent()
        for entry in self._lz.quarantine.list():
            with suppress(*OUTAGES):
                self._triage(entry)
        for review in self._lz.reviews.list():
            self._consider(review)
        for job in jobs:
            if job.state == "paused":
                self._steer("resume", job.id)
            elif job.task == "asking" and job.state not in ENDED:
                self._send_parcel(job.id)
        if self.meddle:
            self._meddle_with(jobs)

    def _has_waited(self, subject, seconds):
        return time.monotonic() - self._first_seen.setdefault(subject, time.monotonic()) > seconds

    def _triage(self, entry):
        if entry.task_log:
            self._tasks.release(entry)
        elif entry.status == "skipped":
            # Until then it may be redone.
            if self._has_waited(entry.token, 8 if self.meddle else 0):
                self._release("dismiss", entry)
        elif entry.task == "too_large" and entry.part == "delivery":
            self._steer("cancel", entry.job_id)
        elif entry.stage == "square" and entry.part == "unit":
            verb = self._random.choice(["retry", "retry", "skip", "supply"])
            if verb == "retry" and self._random.random() < 0.8:
                self._mend(entry.job_id)
            self._release(verb, entry)
        else:
            self._release("retry", entry)

    def _mend(self, job_id):
        plan = self._plans.get(job_id) or self._lz.jobs.show(job_id).args[0]
        mended_flag(plan["tag"]).touch()

    def _release(self, verb, entry):
        def call(ticket):
            output = {"value": -int(entry.key), "price": "0.10", "call": ticket} if supply else None
            return getattr(self._lz.quarantine, verb)(
                entry.job_id, *[output] * supply, token=entry.token, reason=ticket
            )

        supply = verb == "supply"
        seen = {"token": entry.token, "stage": entry.stage, "key": entry.key}
        self._act_and_remember(verb, entry.log_id, call, seen)

    def _consider(self, review):
        is_patient = review.stage == "patient"
        if not self._has_waited(review.token, THINKING_SECONDS if is_patient else 0.4):
            return

        def call(ticket):
            reviews = self._lz.reviews
            return reviews.answer(review.job_id, ticket, token=review.token, reason=ticket)

        seen = {"token": f"{review.job_id} {review.token}", "stage": review.stage, "key": "1"}
        self._act_and_remember("answer", review.job_id, call, seen)

    def _act_and_remember(self, verb, job_id, call, seen):
        self._act(verb, job_id, call, **seen)
        self._stale.append(lambda: self._act(verb, job_id, call, **seen))

    def _send_parcel(self, job_id):
        """To some jobs before they wait for it, and to others after."""
        is_due = self._has_waited(job_id, 12) or self._random.random() < 0.05
        jobs = self._lz.jobs
        # An outage may have left it open whether the value is stored, and the store may have lost
        # it since. A refusal says that it is there.
        with suppress(Refused):
            if is_due:
                jobs.send(job_id, "parcel", "another", dry_run=True)
                self._act("send", job_id, lambda ticket: jobs.send(job_id, "parcel", ticket))

    def _steer(self, verb, job_id):
        self._act(verb, job_id, lambda ticket: getattr(self._lz.jobs, verb)(job_id, reason=ticket))

    def _meddle_with(self, jobs):
        random = self._random
        ours = [job for job in jobs if job.id in self._plans]
        if (live := [job for job in ours if job.state not in ENDED]) and random.random() < 0.15:
            self._steer(random.choice(["pause", "pause", "cancel"]), random.choice(live).id)
        if self._stale and random.random() < 0.3:
            random.choice(self._stale)()
        succeeded = [job.id for job in ours if job.state == "succeeded" and job.task == "squares"]
        if (fresh := [each for each in succeeded[:8] if self._may_redo(each)]) and (
            random.random() < 0.2
        ):
            self._redo(max(fresh, key=lambda each: "bad" in self._plans[each]))

    def _may_redo(self, job_id):
        # A redo withdraws outputs from a `reuse=` name, at a moment that no trace shows.
        return job_id not in self._redone and "reuse" not in self._plans[job_id]["options"]

    def _redo(self, job_id):
        plan = self._plans[job_id]
        keys = {str(self._random.choice(plan["items"]))}
        if "bad" in plan:
            keys.add(str(plan["bad"]["item"]))
            self._mend(job_id)
        self._redone.add(job_id)

        def call(ticket):
            return self._lz.jobs.redo(job_id, "square", keys=sorted(keys), reason=ticket)

        if redo_id := self._act("redo", job_id, call, keys=sorted(keys)):
            trace("accepted", job=redo_id)
