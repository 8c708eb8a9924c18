"""The audit trail is whole, and a forged record shows."""

import hashlib

import pytest
from agent_jobs import finished, pipeline
from inline import GOVERNED, Bench

from lazaretto import (
    Fail,
    Governance,
    LazarettoError,
    current_unit,
)
from lazaretto.model import records
from lazaretto.storage.log.reader import LogReader


def test_every_checkpoint_carries_the_governance_and_the_audit_finds_a_forged_one(lz):
    bench = pipeline(lz, [], [1, 2])
    bench.result()
    saved = [record for record in bench.jobs.log("job") if record["kind"] == "checkpoint"]
    assert [record["audit"]["governance"] for record in saved] == [vars(GOVERNED)] * 6
    fork = bench.jobs.fork("job", "b", reason="what if")
    finished(bench, fork)
    audit = bench.jobs.audit("job")
    made = [each for each in audit.trace if each.kind == "decision"]
    assert [(each.job_id, each.stage) for each in made] == [("job", s) for s in "aabb"] + [
        (fork, "b")
    ] * 2
    assert made[0].detail["inputs_sha256"] == hashlib.sha256(b'{"n":1}').hexdigest()
    assert audit.intact

    store, slot = bench.store, LogReader(None, "job").slot(3)
    forged = records.wrap(records.body_of(store.get(slot)).replace(b"kept", b"lost"))
    store.delete(slot)
    store.create(slot, forged)
    assert bench.jobs.audit("job").chains[0].problems == [
        "Record 4 does not follow from record 3: the hashes differ."
    ]


@pytest.mark.parametrize(
    "say",
    [
        lambda unit: unit.decided("", inputs=1),
        lambda unit: unit.accessed(" ", "read", []),
        lambda unit: unit.accessed("db", "peek", []),
        lambda unit: unit.accessed("db", "read", None),
    ],
)
def test_an_incomplete_audit_record_is_refused_before_it_is_written(lz, say):
    bench = Bench(lz, lambda job: job.step("s", lambda: say(current_unit())), governance=GOVERNED)
    assert ("is incomplete" in bench.parked().detail, "checkpoint" in bench.kinds()) == (
        True,
        False,
    )
    with pytest.raises(LazarettoError, match="policy_version"):
        Governance("agent", "1", "", "rules")


def test_the_decision_that_ends_a_job_is_in_its_audit(lz):
    def deny():
        current_unit().decided("denied", inputs=None)
        raise Fail("denied")

    bench = Bench(lz, lambda job: job.step("check", deny), governance=GOVERNED)
    bench.run()
    [made] = [each for each in bench.jobs.audit("job").trace if each.kind == "decision"]
    assert (made.stage, made.governance) == ("check", vars(GOVERNED))
