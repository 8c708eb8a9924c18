"""An editor knows a job's arguments and a stage's outputs."""

import re

from cluster import ROOT
from mypy import api

PROGRAM = """
from pathlib import Path
from typing import assert_type
from celery import Celery
from lazaretto import Job, Lazaretto, Outputs, sources

lz = Lazaretto(Celery())

def size(path: Path) -> int: return 1
def embed(path: Path, model: str) -> float: return 1

@lz.job(max_attempts=2, queue="big")
def index(job: Job, folder: str) -> int:
    assert_type(job.map("a", size, sources.files(folder)), Outputs[int])
    assert_type(job.map("b", embed, sources.files(folder), setup=lambda: "m"), Outputs[float])
    job.map("c", size, ["text"])  # wrong
    job.step("d", size, "text")  # wrong
    job.step("e", size, Path(), max_atempts=1)  # wrong
    return assert_type(job.step("f", size, Path(), unit_timeout=3), int)

async def fetch(url: str) -> bytes: return b""
def turn(notes: list[str]) -> list[str]: return notes

@lz.job
def agent(job: Job) -> None:
    assert_type(job.map("a", fetch, ["url"], concurrency=4), Outputs[bytes])
    assert_type(job.step("b", fetch, "url"), bytes)
    assert_type(job.loop("c", turn, ["x"], until=lambda notes: len(notes) > 2), list[str])
    assert_type(job.delegate("d", index, "docs", steps=2), int)
    assert_type(job.delegate_map("e", index, ["docs"]), list[int])

index.delay("docs")
index.delay(3)  # wrong
index.delay(foldr="docs")  # wrong
"""


def test_mypy_flags_exactly_the_wrong_calls(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "program.py").write_text(PROGRAM)
    report = api.run([str(tmp_path / "program.py")])[0]
    flagged = {int(line) for line in re.findall(r"program.py:(\d+): error", report)}
    assert flagged == {n for n, line in enumerate(PROGRAM.split("\n"), 1) if "wrong" in line}, (
        report
    )
