"""`lazaretto costs`."""

import click

from lazaretto.cli.context import Context, json_option, with_context
from lazaretto.cli.output import print_json, say, table, tell
from lazaretto.formatting.text import size
from lazaretto.operations.reports import costs as pricing
from lazaretto.operations.reports.models import saving


@click.command()
@click.argument("task")
@click.option(
    "--last",
    type=click.IntRange(1),
    default=50,
    show_default=True,
    metavar="N",
    help="How many of the latest jobs to read.",
)
@click.option(
    "--worker-price",
    type=click.FloatRange(0, 10**6, min_open=True),
    default=pricing.WORKER_USD_PER_HOUR,
    show_default=True,
    metavar="USD",
    help="What one worker process costs you for an hour, in dollars.",
)
@json_option
@with_context
def costs(context: Context, task: str, last: int, worker_price: float, as_json: bool) -> None:
    """Show what each stage of a task has cost.

    TASK is the task's full name, or the part after any dot in it. The figures come from the logs
    of its latest jobs. The column BEST has the cheapest checkpoint= for each stage.
    """
    report = pricing.costs(context.client.catalog, task, last, worker_price)
    if as_json:
        print_json(report)
        return
    headings = (
        "STAGE",
        "UNITS",
        "TIME",
        "SPENT",
        "CHECKPOINTS",
        "WRITTEN",
        "FAILED",
        "CRASHES",
        "BEST",
    )
    table(headings, map(_row, report.stages))
    for stage in (stage for stage in report.stages if stage.reused):
        saved = saving(stage.usd_saved, stage.seconds_saved)
        say(f'Stage "{stage.stage}" reused {stage.reused} outputs, {saved}.')
    tell(f"Jobs of {report.task} read: {report.jobs}. BEST assumes one more crash than was seen.")
    if any(stage.best_interval_ms for stage in report.stages):
        tell('For "auto, N ms", set checkpoint="auto", checkpoint_after=Cost(ms=N).')


def _row(stage: pricing.StageCost) -> tuple[object, ...]:
    return (
        stage.stage,
        stage.units,
        f"{stage.seconds:.3g} s" if stage.seconds < 1000 else f"{stage.seconds:.0f} s",
        f"${stage.usd:.4f}" if stage.usd else "",
        f"{stage.checkpoints} of {stage.checkpoint_ms:.2g} ms, {stage.checkpoint_share:.0%}",
        size(stage.bytes),
        f"{stage.failure_rate:.2%}",
        stage.crashes,
        f"auto, {stage.best_interval_ms:g} ms" if stage.best_interval_ms else "each",
    )
