"""A million rows with 1% changed under `reuse=`, against reading them with `checkpoint="auto"`."""

import csv
import sys
import uuid
from functools import partial

from measuring import scaled
from rig import interleaved, report, rigs, spread
from servers import wait_for

ROWS = scaled(1_000_000)


def write_csv(path, rows, night):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "name", "version"])
        writer.writerows([n, f"customer {n}", night * (n % 100 == 0)] for n in range(rows))


def nights(make, kind, rows, rounds):
    """Each night's samples, and those of a plain reading. Every job has a process of its own."""
    rig = make("proxy").with_workers(1, "--max-tasks-per-child", "1")
    name = uuid.uuid4().hex
    night = 0

    def run(**options):
        if kind == "csv":
            write_csv(rig.folder / "rows.csv", rows, night)
        job = rig.send("nightly_rows", kind, rows, night, checkpoint="auto", **options)
        found = job.get(3600)
        wait_for(lambda: not rig.dispatcher.index.news(1))
        paths = [path for _, path in rig.proxy.requests if job.id in path or "reuse" in path]
        rig.proxy.requests.clear()
        return found | {"requests": len(paths)}

    def next_night():
        nonlocal night
        night += 1
        found = run(reuse=name)
        assert found["calls"] == rows // 100
        return found

    first = run(reuse=name)
    return first, interleaved(rounds, plain=run, reused=next_night)


def column(samples, name):
    return [each[name] for each in samples]


def measure(make, kind):
    first, found = nights(make, kind, ROWS, 3)
    plain, reused = (partial(column, found[name]) for name in ("plain", "reused"))
    report(f"{kind}: 1% changed / a plain reading, s", reused("seconds"), plain("seconds"), "3")
    print(f"| {kind}: the first night, s | {first['seconds']:.4g} |")
    each = [100 * count / ROWS for count in reused("requests")]
    print(f"| {kind}: store requests for 100 rows | {spread(each)} | under 1 |")
    small = column(nights(make, kind, ROWS // 10, 3)[1]["reused"], "peak")
    report(f"{kind}: peak memory, all rows / a tenth, KiB", reused("peak"), small, "bounded")


if __name__ == "__main__":
    with rigs() as make:
        for kind in sys.argv[1:] or ("csv", "dicts", "numbers"):
            measure(make, kind)
