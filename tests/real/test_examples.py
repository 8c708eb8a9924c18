"""The examples and the README's job, run as their readers would."""

import re
import shutil
import sqlite3
from pathlib import Path

import sqlalchemy as sa
from PIL import Image
from servers import wait_for

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def test_the_readmes_job(here):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    (here.path / "tasks.py").write_text(code)
    (here.path / "docs").mkdir()
    (here.path / "docs/a.md").write_text("one two three")
    assert here.json("run", "tasks.py:index", "docs")["result"] == 3


def test_thumbnails(here):
    photos = here.path / "photos"
    photos.mkdir()
    for name in ("a.png", "cut.png", "z.jpg"):
        Image.effect_noise((600, 400), 50).save(photos / name)
    (photos / "cut.png").write_bytes((photos / "cut.png").read_bytes()[:5000])
    Image.new("1", (15_000, 15_000)).save(photos / "bomb.png")

    job = here.json("run", f"{EXAMPLES}/thumbnails.py:thumbnails", "photos", "thumbs")
    assert job["result"] == {"made": 2, "skipped": ["bomb.png", "cut.png"]}
    assert Image.open(here.path / "thumbs/z.jpg.jpg").size == (256, 171)
    bomb, cut = here.json("quarantine", "list")
    assert ("decompression bomb" in bomb["detail"], "truncated" in cut["detail"]) == (True, True)


def test_csv_import(here):
    shutil.copy(EXAMPLES / "orders.csv", here.path)
    command = ("run", f"{EXAMPLES}/csv_import.py:import_orders", "orders.csv", "orders.db")
    job = here.json(*command, expect=3)
    assert "Line 4 of orders.csv has '03/04/2024'" in job["quarantine"][0]["detail"]
    mended = '{"id": 3, "product": "Coffee", "day": "2024-04-03", "total": "3.20"}'
    assert here.json("quarantine", "patch", job["id"], "--input", mended)["checked"]
    assert here.json(*command)["result"] == 4
    days = sqlite3.connect(here.path / "orders.db").execute("SELECT day FROM orders ORDER BY id")
    assert [day for (day,) in days] == ["2024-03-01", "2024-03-14", "2024-04-03", "2024-04-20"]


def test_backfill_writes_once_though_a_committed_unit_runs_again(here, postgres):
    engine = sa.create_engine(postgres.url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    command = ("run", f"{EXAMPLES}/backfill.py:add_bonus", 10)
    with engine.connect() as db:
        db.execute(sa.text("CREATE TABLE accounts AS SELECT generate_series(1, 20) id, 0 balance"))
        with engine.connect() as holder:
            holder.execute(sa.text("BEGIN; SELECT * FROM accounts WHERE id = 12 FOR UPDATE"))
            process = here.start(*command, DATABASE_URL=postgres.url)
            wait_for(lambda: db.scalar(sa.text("SELECT sum(balance) FROM accounts")) == 110)
            wait_for(lambda: here.json("jobs")[0]["units_done"] == 12)
            process.kill()
            wait_for(lambda: not here.processes())
        # As if the kill had come between unit 11's commit and its checkpoint.
        records = sorted(here.path.glob(".lazaretto/store/logs/*/records/*"))
        for record in records:
            was_checkpoint = b'"kind":"checkpoint"' in record.read_bytes()
            record.unlink()
            if was_checkpoint:
                break
        assert here.json("jobs")[0]["units_done"] == 11
        assert here.json(*command, DATABASE_URL=postgres.url)["result"] == 20
        assert db.scalars(sa.text("SELECT DISTINCT balance FROM accounts")).all() == [10]
