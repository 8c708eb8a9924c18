"""`lazaretto drill`."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from lazaretto.cli.actions import value_option
from lazaretto.cli.context import Context, changing, confirm, parse_arguments, with_context
from lazaretto.cli.jobs import TAKES_ARGUMENTS, new_job
from lazaretto.cli.output import facts, print_json, say, tell
from lazaretto.formatting.text import as_text
from lazaretto.local import targets
from lazaretto.local.drill import Drill, DrillReport
from lazaretto.local.drill_worker import Plan
from lazaretto.local.home import Home
from lazaretto.operations.upkeep.doctor import drill_key


def _share(context: click.Context, option: click.Parameter, text: str) -> float:
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = 0
    share = number / 100 if text.endswith("%") or number >= 1 else number
    if not 0 < share < 1:
        raise click.BadParameter("give a share between 0 and 100%, such as 60%.")
    return share


@click.command(context_settings=TAKES_ARGUMENTS)
@click.argument("task")
@click.argument("args", metavar="[ARG]...", nargs=-1)
@click.option(
    "--at",
    "share",
    default="60%",
    show_default=True,
    callback=_share,
    help="Kill the worker when this share of the units is done.",
)
@click.option("--stage", help="The map to kill in. By default the first whose size is known.")
@click.option(
    "--compare", is_flag=True, help="Also run it without a kill, and compare the results."
)
@value_option("--answer", "The answer to give to the job's reviews.", required=False)
@changing
@with_context
def drill(
    context: Context,
    task: str,
    args: tuple[str, ...],
    share: float,
    stage: str | None,
    compare: bool,
    value: Any,
    reason: str,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Run a job, SIGKILL its worker, and check the resume.

    TASK is a job of the app, or FILE.py:JOB. It runs on a worker of its own, and has its real
    effects. It runs twice with --compare, or if the size of none of its stages is known.
    Exits with 1 if the drill fails.
    """
    file, _, name = task.rpartition(":")
    if file.endswith(".py"):
        context = Context(str(Path(file).resolve()))
        task = name
    lz = context.code()
    created = new_job(targets.find_job(lz, task), parse_arguments(args), reason)
    if dry_run:
        print_json({"task": created.task, "args": created.call.args, "dry_run": True})
        return
    confirm(f"This runs {created.task} with its real effects, perhaps twice.", yes=yes)
    assert context.code_target
    with tempfile.TemporaryDirectory(prefix="lazaretto-drill-") as folder:
        exercise = Drill(lz, context.code_target, Home.create(Path(folder)), tell, value)
        report = exercise.run(created, Plan(share=share, stage=stage), compare=compare)
    if report.passed and (context.home or lz._settings.store):
        context.client.catalog.store.create(drill_key(report.task), b"")
    if as_json:
        print_json(report)
    else:
        _show(report)
    sys.exit(not report.passed)


def _show(report: DrillReport) -> None:
    shown: dict[str, object] = {"Task": report.task, "State": report.state}
    if report.killed_at:
        resumed = f'stage "{report.resumed_stage}", unit {report.resumed_at}'
        shown |= {
            "Killed in": f'stage "{report.stage}", unit {report.killed_at}',
            "Resumed at": resumed if report.resumed_at else "no unit",
            "Done again": f"{report.redone} finished units",
            "Cost": f"{report.resume_seconds} s, for {report.remaining_seconds} s of work left",
        }
    shown["Result"] = as_text(report.result)[:500] if report.state == "succeeded" else None
    shown["Clean run"] = {True: "gives the same", False: "differs", None: None}[
        report.equals_clean_run
    ]
    facts(shown)
    for remark in report.remarks:
        say(remark)
    for problem in report.problems:
        say(problem, fg="red")
    say("The drill passed." if report.passed else "The drill failed.", bold=True)
