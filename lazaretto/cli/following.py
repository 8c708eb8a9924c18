"""Following a job in its log, with a progress bar."""

import sys
import time
from collections.abc import Callable
from typing import NoReturn

from lazaretto.cli.context import QUARANTINED_EXIT
from lazaretto.cli.output import print_json, tell
from lazaretto.cli.views import counts, show_job
from lazaretto.dispatch.channel import Channel
from lazaretto.formatting.text import plain
from lazaretto.model.summary import Summary
from lazaretto.operations.reports.job import JobView
from lazaretto.operations.reports.models import JobReport
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log

_LINE_EVERY = 5.0


def at_rest(job: Summary) -> bool:
    return job.phase == "finished" or job.stuck or job.is_after_pilot or job.state == "cancelled"


def follow(
    log: Log,
    until: Callable[[Summary], bool] = at_rest,
    tend: Callable[[], object] = lambda: None,
    *,
    channel: Channel | None = None,
) -> None:
    """Show a job's progress on standard error: as a bar at a terminal, and else as lines.

    With a `channel`, it includes what a running unit says of itself.
    """
    from rich import progress as bar
    from rich.console import Console

    channel = channel or Channel(Catalog(log.reader.store))
    display = bar.Progress(
        bar.TextColumn("{task.description}", markup=False),
        bar.BarColumn(),
        bar.MofNCompleteColumn(),
        bar.TextColumn("{task.fields[rate]}"),
        bar.TimeRemainingColumn(),
        bar.TextColumn("left"),
        console=Console(stderr=True, emoji=False),
        disable=not sys.stderr.isatty(),
        transient=True,
    )
    row = display.add_task("", rate="")
    stage = ""
    said = ""
    said_at = 0.0
    with display:
        while True:
            state = log.state
            job = channel.reader().summary(state)
            now = job.progress
            # A new row, or work done before we came would count towards the rate.
            if (now.stage or "") != stage:
                display.remove_task(row)
                row = display.add_task("", total=now.total, completed=now.done, rate="")
                stage = now.stage or ""
            task = display.tasks[0]
            rate = f"{task.speed:.3g} units/s" if task.speed else ""
            reason = state.pause if state.pause and state.pause.why else state.wait
            why = f" ({reason.why[:80]})" if reason else ""
            unit = f" {now.with_fraction - now.done:.0%}" if now.unit_total else ""
            label = plain(f"{job.state}{why} {stage}".strip())
            display.update(
                row,
                description=label + unit,
                completed=now.with_fraction,
                total=now.total,
                rate=rate,
            )
            if display.disable and (label != said or time.monotonic() - said_at > _LINE_EVERY):
                left = f"{task.time_remaining} s left" if task.time_remaining else ""
                tell(", ".join(filter(None, [job.state + why, counts(now), rate, left])))
                said = label
                said_at = time.monotonic()
            if until(job):
                return
            tend()
            time.sleep(0.1 if log.reader.store.overlap == 1 else 0.5)
            log.catch_up(log.view)


def finish(view: JobView, command: str, as_json: bool) -> None:
    """Print the job that was waited for, and exit with what became of it."""
    if as_json:
        print_json(view.report)
    else:
        show_job(view, command)
    exit_as(view.report)


def exit_as(job: JobReport) -> NoReturn:
    needs_person = job.stuck or job.state == "paused"
    sys.exit(QUARANTINED_EXIT if needs_person else int(job.state != "succeeded"))
