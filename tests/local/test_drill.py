"""A drill kills a worker, and judges the resume by what really ran."""

import pytest
from servers import BUCKET
from shop import expected

from lazaretto.local.drill_report import observe
from lazaretto.local.drill_worker import Seen


def trace(script):
    """`3` is a call of unit 3, `!3` the kill in it, `b3` one in another log, and a word a scene."""
    seen = []
    for at, word in enumerate(script.split()):
        number = word.lstrip("!b")
        if not number.isdigit():
            seen.append(Seen(what="move", part=word, at=at))
            continue
        facts = {"log": "b" if word[0] == "b" else "a", "numbers": [number], "units": [number]}
        seen.append(Seen(what="move", part="unit", at=at))
        seen.append(Seen(what="kill" if word[0] == "!" else "start", at=at, **facts))
        seen += [Seen(what="end", at=at + 0.9, **facts)] * (word[0] != "!")
    return seen


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("1 2 !3 3 4 idle", None),
        ("1 2 !3 b9 3 4 idle", None),
        ("code idle", "No unit ran"),
        ("1 2 !3 1 2 3 idle", "2 units ran again"),
        ("1 2 !3 4 idle", "not where the job was"),
        ("1 2 !3 code 3 idle", "outside any stage"),
        ("1 2 !3 source 3 idle", "in the source"),
    ],
)
def test_a_drill_judges_by_what_ran(script, problem):
    problems = observe(trace(script), {"1", "2"})["problems"]
    assert [problem in each for each in problems] == [True] * bool(problem)


@pytest.mark.long
def test_a_drill_passes_a_sound_job_and_leaves_other_workers_and_the_store_alone(cluster, minio):
    bystander = cluster.start_worker().ready()
    report = cluster.json("drill", "squares", 20, "--compare", own_process=True)
    assert [report[n] for n in ("passed", "killed_at", "resumed_at", "redone")] == [True, 13, 13, 0]
    assert (report["result"], report["equals_clean_run"]) == (expected(20), True)
    assert cluster.units() == [*range(1, 21)] * 2
    assert bystander.alive and "shop.squares[" not in bystander.output
    left = minio.client.list_objects_v2(Bucket=BUCKET, Prefix=cluster.prefix)["Contents"]
    assert [each["Key"].split("/")[1] for each in left] == ["drilled"]
    assert cluster.redis.client.keys("*drill*") == []


@pytest.mark.long
def test_a_drill_fails_a_job_that_works_outside_its_stages(cluster):
    report = cluster.json("drill", "unprotected", 1, expect=1, own_process=True)
    assert (report["passed"], report["killed_at"]) == (False, 4)
    assert "outside any stage" in report["problems"][0]
