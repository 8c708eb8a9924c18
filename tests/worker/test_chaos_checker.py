"""Each check of `make chaos` passes a sound history, and fires when that is doctored."""

import hashlib
import itertools
import json
import re

import pytest
from chaos import checker
from chaos.history import History

WORKER = "1@host1"
PLACE = {"part": "unit", "stage": "square", "unit": 2, "key": "3"}


class Story:
    """Writes logs and a trace by hand, a second to each event. Its job squares 2 and 3."""

    def __init__(self, **options):
        self.events = []
        self.logs = {}
        self.listed = {}
        self.in_broker = []
        self.claim = None
        self.worker = WORKER
        self._clock = itertools.count(1)
        self.create("job", **options)
        self.trace("sending", job="job")
        self.trace("accepted", job="job")

    def trace(self, what, **facts):
        self.events.append({"what": what, "at": next(self._clock), "claim": self.claim, **facts})
        return self.events[-1]

    def wait(self, seconds):
        self._clock = itertools.count(next(self._clock) + seconds)

    def write(self, kind, **fields):
        log = self.logs.setdefault(self.job, [])
        body = {"seq": len(log) + 1, "kind": kind, "by": self.worker, "writer": len(self.events)}
        body |= {"prev": json.loads(log[-1])["sha256"] if log else "", **fields}
        digest = hashlib.sha256(text := json.dumps(body).encode()).hexdigest()
        log.append(b'{"sha256":"%s","body":%s}' % (digest.encode(), text))
        self.claim = digest[:16] if kind == "claimed" else self.claim
        self.trace("writing", record=digest[:16])
        self.trace("written", record=digest[:16], log=self.job, seq=len(log), created=True)

    def create(self, job_id, task="squares", redo=None, **options):
        self.job = job_id
        plan = {"tag": "t", "items": [2, 3], "options": options, "bad": {"item": 3}}
        call = {"args": [plan], "options": {} if redo else {"link": ["callback"]}}
        self.write("created", task=task, call=call, **({"redo": {"id": redo}} if redo else {}))

    def run(self, tenant="t"):
        self.write("claimed", owner={"worker": self.worker, "pid": 7})
        self.trace("run", job=self.job, tenant=tenant)
        self.trace("source_read")

    def start(self, item, idempotency_key="same"):
        facts = {"key": str(item), "call": f"call{item}", "idempotency_key": idempotency_key}
        self.trace("unit", stage="square", **facts)

    def save(self, item):
        value = {"value": item * item, "call": f"call{item}"}
        self.write("checkpoint", stage="square", units=[{"key": str(item), "value": value}])

    def square(self, *items):
        for item in items:
            self.start(item)
            self.save(item)

    def double(self, *items, price="Decimal('{}.10')"):
        for item in items:
            given = f"Square(value={item * item}, price={price.format(item)}, call='call{item}')"
            self.trace("unit", stage="double", key=str(item), given=given, idempotency_key="same")
        self.write("checkpoint", stage="double", units=[{"key": str(item)} for item in items])

    def end(self, result=44, callbacks=1):
        self.write("ended", outcome="succeeded", result={"value": result})
        for _ in range(callbacks):
            self.trace("callback_sent", job=self.job, result=result)
        self.write("delivered")

    def finish(self):
        self.run()
        self.square(2, 3)
        self.double(2, 3)
        self.end()

    def misbehave(self, how):
        self.start(3)
        self.trace("misbehaved", stage="square", key="3", how=how, worker=self.worker)

    def fail(self, cause, verdict="retry", **evidence):
        evidence |= {"detail": "", "worker": self.worker}
        self.write("failure", place=PLACE, cause=cause, verdict=verdict, evidence=evidence)
        if verdict == "park":
            self.listed[self.job] = "quarantined"

    def fault(self, does, **facts):
        self.trace("fault", kind=does, does=does, **facts)

    def lose_worker(self, times, how, *, first_is_free=True):
        """`how` is called in each run, and the last loss parks the job."""
        for number in range(1, times + 1):
            self.wait(60)
            self.worker = f"{number}@host1"
            self.run()
            how()
            if number == 1 and first_is_free:
                self.write("released", lost=True, suspect=True)
            else:
                self.fail("worker_lost", "park" if number == times else "retry")

    def act(self, verb, ticket, *, accepted=True, place=PLACE):
        """With no `place`, it leaves no record."""
        seen = {"token": "token", "stage": "square", "key": "3"}
        self.trace("acting", job=self.job, verb=verb, ticket=ticket, **seen)
        if place:
            self.write("action", action=verb, who="ann", why=ticket, place=place)
        self.trace("acted", ticket=ticket, accepted=accepted)

    def violations(self):
        self.trace("end", listed=self.listed, in_broker=self.in_broker)
        return checker.check(History(self.events, self.logs))

    def broken(self):
        return {each.promise for each in self.violations()}


@pytest.fixture
def story():
    return Story()


def test_a_sound_history_breaks_nothing(story):
    story.run()
    story.square(2)
    story.start(3)
    story.fault("kill_process", worker=WORKER, pid=7)
    story.fail("signal", signal="SIGKILL")
    story.run()
    story.square(3)
    story.double(2, 3)
    story.end()
    assert story.broken() == set()


def test_every_promise_in_the_docs_has_a_check(pytestconfig):
    lines = (pytestconfig.rootpath / "docs/guarantees.md").read_text().splitlines()
    promises = [line for line in lines if re.match(r"## \d+\. ", line)]
    # bank_chaos.py checks the thirteenth, against a database.
    assert promises.pop(12).startswith("## 13. A unit's database changes")
    # A chaos run changes no code and no input, so programs.py checks the twelfth.
    assert promises.pop(11).startswith("## 12. Stored work")
    assert len(promises) == len(checker.PROMISES) == 12


@pytest.mark.parametrize(
    ("happened", "detail"),
    [
        (["began", "done"], None),
        (["crash"] * 3 + ["held", "sent_again", "began", "done"], None),
        (["began"], "neither in quarantine nor in the broker"),
        (["crash"] * 4 + ["held", "sent_again", "began", "done"], "crashed 4 times"),
        (["began", "held", "sent_again", "began", "done"], "only 1 of its runs"),
        (["crash"] * 3 + ["held", "sent_again", "sent_again", "done"], "sent 2 times"),
    ],
)
def test_a_watched_task_may_not_vanish_loop_be_held_unfairly_or_be_sent_twice(
    story, happened, detail
):
    story.finish()
    for what in ("sent", *happened):
        name = {"crash": "began", "held": "listed"}.get(what, what)
        entry = {"token": "t", "attempts": 3, "dead_letter": False}
        story.trace(f"task_{name}", job="task", worker=WORKER, crashes=what == "crash", **entry)
    found = [each.detail for each in story.violations()]
    assert [detail in each for each in found] == [True] * bool(detail)


def test_an_accepted_job_with_no_log_is_lost(story):
    story.finish()
    story.trace("accepted", job="other")
    [violation] = story.violations()
    assert str(violation) == "nothing_accepted_is_lost: other: it was accepted, and has no log"


@pytest.mark.parametrize("was_accepted", [True, False])
def test_a_job_may_stay_at_its_first_record_only_if_its_sender_got_an_error(story, was_accepted):
    story.finish()
    story.create("other")
    story.trace("sending", job="other", by_name=False)
    if was_accepted:
        story.trace("accepted", job="other")
    assert story.broken() == ({"nothing_accepted_is_lost"} if was_accepted else set())


@pytest.mark.parametrize(
    ("lives_for", "redis_loses_it", "is_lost"),
    [(None, True, True), (60, True, True), (1, False, True), (1, True, False)],
)
def test_a_job_sent_by_name_may_go_only_with_both_its_worker_and_redis(
    story, lives_for, redis_loses_it, is_lost
):
    story.finish()
    story.trace("sending", job="other")
    story.trace("received", job="other", worker=WORKER)
    if lives_for:
        story.wait(lives_for)
        story.trace("exited", worker=WORKER, asked=True)
    story.fault("cut", servers=["redis"], loses_data=redis_loses_it)
    assert story.broken() == ({"nothing_accepted_is_lost"} if is_lost else set())


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_parked_job_must_be_visible(story, is_listed):
    story.run()
    story.misbehave("poison")
    story.fail("exception", "park", error="Poison")
    story.listed = story.listed if is_listed else {}
    assert story.broken() == (set() if is_listed else {"nothing_accepted_is_lost"})


def test_a_unit_that_runs_after_its_checkpoint(story):
    story.run()
    story.square(2)
    story.write("released")
    story.finish()
    assert story.broken() == {"a_resume_starts_at_the_next_unit"}


def test_a_unit_that_starts_before_the_last_is_stored(story):
    story.run()
    story.start(2)
    story.start(3)
    story.save(2)
    story.save(3)
    story.end()
    assert story.broken() == {"a_resume_starts_at_the_next_unit"}


@pytest.mark.parametrize("idempotent", [True, False])
def test_a_unit_that_is_not_idempotent_and_runs_twice(idempotent):
    story = Story(idempotent=idempotent)
    story.run()
    story.start(2)
    story.write("released")
    story.finish()
    assert story.broken() == (set() if idempotent else {"a_resume_starts_at_the_next_unit"})


def test_a_result_in_the_wrong_order(story):
    story.run()
    story.square(2, 3)
    story.end(result=1 * 18 + 2 * 8)
    assert story.broken() == {"a_resumed_job_equals_an_uninterrupted_one"}


@pytest.mark.parametrize("was_skipped", [True, False])
def test_a_unit_may_be_missing_only_if_it_was_skipped(story, was_skipped):
    if was_skipped:
        story.act("skip", "ticket")
    story.run()
    story.square(2)
    story.end(result=8)
    assert bool(story.broken()) != was_skipped


def test_a_review_that_takes_its_default_early(story):
    story.finish()
    story.create("review", "asking")
    story.run()
    story.write("waiting", wait={"review": "patient"})
    story.write("woken", review="patient")
    story.trace("acting", job="review", verb="send", ticket="parcel")
    story.run()
    story.end(result=["nobody", "nobody", "parcel"])
    assert story.broken() == {"a_resumed_job_equals_an_uninterrupted_one"}


def test_a_delivery_that_never_ends(story):
    story.run()
    story.write("ended", outcome="succeeded", result={"value": 44})
    assert story.broken() == {"no_loop_is_endless"}


@pytest.mark.parametrize("is_charged", [True, False])
def test_a_unit_that_is_tried_past_its_cap(story, is_charged):
    for _ in range(3):
        story.run()
        story.misbehave("segfault")
        story.fail("signal") if is_charged else story.write("released")
    story.finish()
    assert story.broken() == {"no_loop_is_endless"}


@pytest.mark.parametrize(
    ("does", "servers", "is_fair"),
    [
        ("kill", [], True),
        ("freeze", [], True),
        ("cut", ["redis", "store"], True),
        ("cut", ["redis"], False),
        ("cut", ["store"], False),
        ("deploy", [], False),
    ],
)
def test_only_a_worker_that_falls_silent_may_park_a_healthy_job(story, does, servers, is_fair):
    story.lose_worker(4, lambda: story.fault(does, host="host1", servers=servers))
    assert story.broken() == (set() if is_fair else {"blame_is_fair"})


def test_a_first_loss_that_is_charged(story):
    story.lose_worker(3, lambda: story.fault("kill"), first_is_free=False)
    assert story.broken() == {"blame_is_fair"}


def test_a_job_that_is_parked_for_the_poison_next_door(story):
    def neighbour_kills():
        story.trace("misbehaved", claim="another", how="kill_worker", worker=story.worker)

    story.lose_worker(4, neighbour_kills)
    assert story.broken() == {"blame_is_fair"}


@pytest.mark.parametrize("deaths", [4, 5])
def test_a_unit_that_takes_too_many_workers_down(story, deaths):
    story.lose_worker(deaths, lambda: story.misbehave("kill_worker"))
    assert story.broken() == (set() if deaths == 4 else {"blame_is_fair"})


@pytest.mark.parametrize("killed", [7, 8])
def test_a_kill_is_charged_only_to_the_job_in_that_process(story, killed):
    for verdict in ("retry", "retry", "park"):
        story.run()
        story.fault("kill_process", worker=WORKER, pid=killed)
        story.fail("signal", verdict, signal="SIGKILL")
    assert story.broken() == (set() if killed == 7 else {"blame_is_fair"})


def test_a_checkpoint_by_a_worker_that_was_thought_dead(story):
    story.run()
    stale = story.claim
    story.write("released", lost=True)
    story.run()
    story.claim, current = stale, story.claim
    story.save(2)
    story.claim = current
    story.square(3)
    story.end()
    assert story.broken() == {"one_writer"}


def test_a_duplicate_message_that_starts_a_run(story):
    story.run()
    story.finish()
    assert story.broken() == {"one_writer"}


def test_a_run_with_no_claim(story):
    story.finish()
    story.trace("run", job="job", claim="never stored")
    assert story.broken() == {"one_writer"}


@pytest.mark.parametrize("callbacks", [0, 2])
def test_a_callback_that_is_not_sent_once(story, callbacks):
    story.run()
    story.square(2, 3)
    story.end(callbacks=callbacks)
    assert story.broken() == {"it_finishes_once"}


def test_a_job_that_is_claimed_after_its_end(story):
    story.finish()
    story.run()
    story.write("released")
    assert story.broken() == {"it_finishes_once"}


@pytest.mark.parametrize("has_returned", [True, False])
def test_a_redo_that_never_starts_is_lost_if_its_call_has_returned(story, has_returned):
    story.finish()
    story.create("redo", redo="job")
    if has_returned:
        story.trace("accepted", job="redo")
    assert story.broken() == ({"nothing_accepted_is_lost"} if has_returned else set())


def test_a_record_that_was_changed(story):
    story.finish()
    story.logs["job"][1] = story.logs["job"][1].replace(b'"pid": 7', b'"pid": 8')
    assert story.broken() == {"history_is_only_added_to"}


def test_a_record_that_was_taken_back(story):
    story.write("woken")
    story.logs["job"].pop()
    story.finish()
    assert story.broken() == {"history_is_only_added_to"}


@pytest.mark.parametrize(
    ("because", "during", "after", "is_sound"),
    [
        ("it is being deleted", ["redo"], [], True),
        ("it is being deleted", ["redo", "other"], [], False),
        ("it is being deleted", [], ["other"], False),
        ("it is damaged", ["redo"], [], False),
    ],
)
def test_only_a_redo_that_met_a_deletion_may_erase_a_log(story, because, during, after, is_sound):
    def create_and_erase(job_ids):
        for job_id in job_ids:
            story.create(job_id)
            del story.logs[job_id]

    story.finish()
    story.trace("acting", job="job", verb="redo", ticket="ticket", keys=["3"])
    create_and_erase(during)
    detail = f"Job job cannot be redone, because {because}."
    story.trace("acted", ticket="ticket", accepted=False, detail=detail)
    create_and_erase(after)
    assert story.broken() == (set() if is_sound else {"history_is_only_added_to"})


def test_an_action_that_left_no_record(story):
    story.act("retry", "ticket", place=None)
    story.finish()
    assert story.broken() == {"history_is_only_added_to"}


@pytest.mark.parametrize(
    ("tenant", "rows", "price"),
    [(None, (2, 3), "Decimal('{}.10')"), ("t", (2,), "Decimal('{}.10')"), ("t", (2, 3), "{}.1")],
)
def test_a_header_a_row_or_a_value_that_was_altered(story, tenant, rows, price):
    story.run(tenant)
    story.square(2, 3)
    story.double(*rows, price=price)
    story.end()
    assert story.broken() == {"nothing_is_silently_altered"}


@pytest.mark.parametrize(
    "actions",
    [[{}, {}], [{"accepted": False}], [{"place": PLACE | {"key": "2"}}]],
    ids=["a stale token", "refused", "another unit"],
)
def test_an_action_on_what_the_operator_did_not_see(story, actions):
    for number, how in enumerate(actions):
        story.act("retry", f"ticket{number}", **how)
    story.finish()
    assert story.broken() == {"nothing_is_silently_altered"}


def restart_after_an_exception(story):
    story.run()
    story.misbehave("raise")
    story.fail("exception", error="ValueError")


def test_an_exception_that_restarts_the_job(story):
    restart_after_an_exception(story)
    story.finish()
    assert story.broken() == {"a_unit_fails_alone"}


def test_a_source_that_is_read_again(story):
    story.finish()
    story.trace("source_read")
    assert story.broken() == {"a_unit_fails_alone"}


@pytest.mark.parametrize(
    ("what", "facts", "is_repeated"),
    [
        ("chunk", {"chunk": 1}, True),
        ("chunk", {"chunk": 2}, False),
        ("inner_step", {"step": "fetch"}, True),
        ("inner_step", {"step": "publish"}, False),
    ],
)
def test_work_inside_a_unit_that_is_done_again(story, what, facts, is_repeated):
    story.run()
    step = {"kind": "step", "place": PLACE | {"step": "fetch"}}
    story.write(
        "inner", events=[step, {"kind": "saved", "place": PLACE, "data": {"value": [2, 0]}}]
    )
    story.write("released")
    story.finish()
    story.trace(what, stage="square", key="3", **facts)
    assert story.broken() == ({"finished_work_is_not_paid_for_twice"} if is_repeated else set())


def test_a_unit_that_could_have_been_reused():
    story = Story(reuse="name")
    story.finish()
    story.create("next night", reuse="name")
    story.finish()
    assert story.broken() == {"finished_work_is_not_paid_for_twice"}


def test_a_redo_that_runs_more_than_was_chosen(story):
    story.finish()
    story.trace("acting", job="job", verb="redo", ticket="ticket", keys=["3"])
    story.create("redo", redo="job")
    story.finish()
    assert story.broken() == {"finished_work_is_not_paid_for_twice"}


def test_a_worker_that_exits_and_a_finished_job_that_stays_listed(story):
    story.finish()
    story.trace("exited", worker=WORKER, asked=False, code=1)
    story.listed["job"] = "running"
    assert story.broken() == {"workers_wait_out_outages", "lists_agree_with_logs"}


def test_exclusive_jobs_that_overlap():
    story = Story(task="nightly")
    story.run()
    story.square(2)
    first_claim = story.claim
    story.create("other", "nightly")
    story.finish()
    story.job, story.claim = "job", first_claim
    story.square(3)
    story.end()
    assert story.broken() == {"exclusive_jobs_take_turns"}


@pytest.mark.parametrize("is_named_as_lost", [True, False])
def test_only_records_that_the_store_has_lost_may_be_done_again(is_named_as_lost):
    story = Story(idempotent=False)
    story.run()
    story.square(2, 3)
    lost = [["job", json.loads(story.logs["job"].pop())["sha256"][:16]]]
    story.fault("go_back", lost=lost if is_named_as_lost else [])
    story.claim = None
    story.write("released")
    story.run()
    story.square(3)
    story.end()
    broken = {"a_resume_starts_at_the_next_unit", "history_is_only_added_to"}
    assert story.broken() == (set() if is_named_as_lost else broken)


def test_a_job_that_has_lost_records_must_still_have_the_right_result(story):
    story.run()
    story.square(2)
    story.fault("go_back", lost=[["job", json.loads(story.logs["job"].pop())["sha256"][:16]]])
    story.write("released")
    story.run()
    story.square(3)
    story.end(result=18)
    assert story.broken() == {"a_resumed_job_equals_an_uninterrupted_one"}
