"""`limits` and `limits set`."""

from datetime import UTC, datetime

import click

from lazaretto.cli.context import Context, json_option, with_context
from lazaretto.cli.output import print_json, table, tell
from lazaretto.operations.upkeep.limits import LimitCalls, LimitReport


@click.group(invoke_without_command=True)
@json_option
@with_context
def limits(context: Context, as_json: bool) -> None:
    """Show the rate limits that jobs share, or change one.

    With no command, it lists what each limit allows, how much of that is in use, and whether it is
    paused. Use and pauses are in Redis, so they need -A, or a local stack that is up.
    """
    if click.get_current_context().invoked_subcommand:
        return
    found = LimitCalls(context.client).list()
    if as_json:
        print_json(found)
    elif found:
        _show(found)
    else:
        tell("No limit has been used or set.")
    if not context.client.channel.dispatcher:
        how = "start `lazaretto dev`" if context.home else "name your app: lazaretto -A APP limits"
        tell(f"Use and pauses are in Redis. To see them, {how}")


@limits.command("set")
@click.argument("name")
@click.option("--rate", metavar="RATE", help="The new rate, such as 40/s, 90000/min or 5/h.")
@click.option("--concurrent", type=int, metavar="N", help="How many calls may run at once.")
@click.option("--reset", is_flag=True, help="Go back to the values in the code.")
@click.option("--dry-run", is_flag=True, help="Show the result, and change nothing.")
@click.option(
    "-y", "--yes", is_flag=True, expose_value=False, hidden=True, help="Ignored: nothing is asked."
)
@json_option
@with_context
def set_limit(
    context: Context,
    name: str,
    rate: str | None,
    concurrent: int | None,
    reset: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Change a limit, for running jobs too.

    NAME is the name that the code gives to Limit(). What you set overrides the code until you use
    --reset.

    \b
        lazaretto -A tasks limits set openai --rate 20/s
    """
    report = LimitCalls(context.client).set(
        name, rate=rate, concurrent=concurrent, reset=reset, dry_run=dry_run
    )
    if as_json:
        print_json(report)
        return
    _show([report])
    is_known = report.declared.rate or report.declared.concurrent
    if context.client.channel.dispatcher and not is_known:
        tell("No recent job has used a limit of that name. To see the names: lazaretto limits")


def _show(found: list[LimitReport]) -> None:
    headings = "name", "rate", "used a second", "concurrent", "in use", "jobs waiting", "note"
    rows = (
        (
            each.name,
            each.rate,
            f"{each.used_per_second:g}",
            each.concurrent,
            each.in_use,
            each.waiting_jobs,
            "; ".join(filter(None, (_pause(each), _next_call(each), _override(each)))),
        )
        for each in found
    )
    table(headings, rows)


def _pause(limit: LimitReport) -> str:
    if not limit.paused_until:
        return ""
    left = (limit.paused_until - datetime.now(UTC)).total_seconds()
    until = f"for {left:.0f} s more" if left > 0 else "until a trial call succeeds"
    return f"paused {until}: {limit.pause_reason}"


def _next_call(limit: LimitReport) -> str:
    seconds = limit.next_call_seconds
    return f"the next call is in {seconds:.0f} s" if seconds > 1 else ""


def _override(limit: LimitReport) -> str:
    if not limit.set_by:
        return ""
    declared = limit.declared
    in_code = [declared.rate, declared.concurrent and f"{declared.concurrent} at once"]
    told = " and ".join(str(each) for each in in_code if each)
    return f"set by {limit.set_by}" + (f", where the code has {told}" if told else "")
