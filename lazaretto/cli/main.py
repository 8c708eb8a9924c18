"""`lazaretto`, which is also `celery lazaretto`."""

import io
import sys
from typing import Any

import click

from lazaretto.cli import actions, agents, jobs, operations, stack
from lazaretto.cli.context import Context
from lazaretto.cli.costs import costs
from lazaretto.cli.demo import demo
from lazaretto.cli.drill import drill
from lazaretto.cli.flower import flower
from lazaretto.cli.quarantine import quarantine
from lazaretto.errors import LazarettoError, UsageError
from lazaretto.formatting.text import plain


class _OneLineErrors(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LazarettoError as error:
            failure = click.ClickException(plain(str(error)))
            failure.exit_code = 2 if isinstance(error, UsageError) else 1  # type: ignore[misc]
            raise failure from None


@click.group(cls=_OneLineErrors, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("-A", "--app", envvar="CELERY_APP", help="Your Celery app, as for `celery -A`.")
@click.version_option(package_name="lazaretto")
@click.pass_context
def lazaretto(ctx: click.Context, app: str | None) -> None:
    """Celery jobs that resume after any crash, and a quarantine for poison inputs.

    Exit codes: 0 done, 1 failed, 2 wrong call, 3 the job that was waited for is in quarantine.

    For completion in bash: eval "$(_LAZARETTO_COMPLETE=bash_source lazaretto)"
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    ctx.obj = Context(app or (ctx.parent.params.get("app") if ctx.parent else None))


for command in (
    *jobs.COMMANDS,
    *actions.STEERING,
    *agents.COMMANDS,
    *operations.COMMANDS,
    drill,
    quarantine,
    flower,
    stack.dev,
    stack.run,
    demo,
    costs,
):
    lazaretto.add_command(command)
