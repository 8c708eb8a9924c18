"""Every decision about a job's state, as a pure function from that state to the next record.

Workers, supervisors, the command line and Flower all call these, and none has a copy. The caller
passes in what a rule cannot know: the time as `now`, and a random number from 0 to 1 as `luck`.
"""

from lazaretto.model.rules.attempts import (
    backoff,
    charge,
    fate_of,
    goes_nowhere,
    is_last_attempt,
    patience_left,
    put_off,
    steps_run_alone,
    unsealable,
)
from lazaretto.model.rules.deaths import (
    Death,
    Isolation,
    cut_short,
    forgotten,
    held_up,
    isolation,
    leave_to_be_alone,
    process_died,
    shutdowns_are_free,
    worker_lost,
)
from lazaretto.model.rules.exceptions import (
    Raised,
    deciding_member,
    exception_raised,
    is_put_off,
    members_of,
)
from lazaretto.model.rules.retention import (
    is_being_deleted,
    is_fence,
    should_have_markers,
    why_kept,
)
from lazaretto.model.rules.running import (
    NOT_INLINE,
    claimable,
    inline_child_copes,
    needs_intent,
    no_longer_wanted,
    over_budget,
    shard_dropped,
    turn_is_taken,
)
from lazaretto.model.rules.setbacks import (
    LONGEST_IDLE,
    free_worker,
    in_place,
    may_be_outage,
    may_run_beside_others,
    outages,
    second_tries,
)
from lazaretto.model.rules.setups import needs_new_setup
from lazaretto.model.rules.triage import objection, occasion, reply, stale_objection
from lazaretto.model.rules.waiting import (
    must_await,
    others_have_ended,
    seconds_left,
    shows_ending,
    time_is_up,
)

__all__ = [
    "LONGEST_IDLE",
    "NOT_INLINE",
    "Death",
    "Isolation",
    "Raised",
    "backoff",
    "charge",
    "claimable",
    "cut_short",
    "deciding_member",
    "exception_raised",
    "fate_of",
    "forgotten",
    "free_worker",
    "goes_nowhere",
    "held_up",
    "in_place",
    "inline_child_copes",
    "is_being_deleted",
    "is_fence",
    "is_last_attempt",
    "is_put_off",
    "isolation",
    "leave_to_be_alone",
    "may_be_outage",
    "may_run_beside_others",
    "members_of",
    "must_await",
    "needs_intent",
    "needs_new_setup",
    "no_longer_wanted",
    "objection",
    "occasion",
    "others_have_ended",
    "outages",
    "over_budget",
    "patience_left",
    "process_died",
    "put_off",
    "reply",
    "second_tries",
    "seconds_left",
    "shard_dropped",
    "should_have_markers",
    "shows_ending",
    "shutdowns_are_free",
    "stale_objection",
    "steps_run_alone",
    "time_is_up",
    "turn_is_taken",
    "unsealable",
    "why_kept",
    "worker_lost",
]
