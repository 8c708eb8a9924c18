"""Every decision about a job's state, as a pure function from that state to the next record.

Workers, supervisors, the command line and Flower all call these, and none has a copy. The caller
passes in what a rule cannot know: the time as `now`, and a random number from 0 to 1 as `luck`.
"""

# These imports are the list of what others may use.
# ruff: noqa: F401
# mypy: implicit-reexport

from lazaretto.model.rules.attempts import (
    backoff,
    charge,
    goes_nowhere,
    is_last_attempt,
    on_poison_at,
    patience_left,
    put_off,
    steps_run_alone,
    why_stage_cannot_finish,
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
    LONGEST_IDLE,
    Raised,
    deciding_member,
    exception_raised,
    free_worker,
    is_put_off,
    may_be_outage,
    may_run_beside_others,
    members_of,
    mid_run_event,
    needs_new_setup,
    outages,
    second_tries,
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
    must_await,
    needs_intent,
    no_longer_wanted,
    others_have_ended,
    over_budget,
    seconds_left,
    shard_dropped,
    shows_ending,
    time_is_up,
    turn_is_taken,
)
from lazaretto.model.rules.triage import objection, occasion, reply, stale_objection
