"""`lazaretto`, which is also `celery lazaretto`."""

import importlib
import io
import sys
from collections import UserDict
from typing import Any

import click

from lazaretto.errors import LazarettoError, UsageError

# The module of each command, and its line in `--help`, which thus imports none of them.
_COMMANDS = {
    "audit": ("agents", "Print a job's decision trace and check its hash chain."),
    "cancel": ("actions", "End a job."),
    "costs": ("costs", "Show what each stage of a task has cost."),
    "demo": ("demo", "See a job survive a killed worker and a segfault."),
    "dev": ("stack", "Start Redis, a store, a worker and Flower on this machine."),
    "doctor": ("operations", "Check the set-up, and logs for signs of failing checkpoints."),
    "drill": ("drill", "Run a job, SIGKILL its worker, and check the resume."),
    "enqueue": ("jobs", "Start a job and print its id."),
    "failures": ("failures", "Print a job's failed units, with their inputs and errors."),
    "flower": ("flower", "Start Flower with Quarantine and Jobs in it."),
    "fork": ("agents", "Start a new job from a stage or unit of another."),
    "gc": ("operations", "Delete old finished jobs, with their outputs."),
    "jobs": ("jobs", "List jobs, oldest first."),
    "limits": ("limits", "Show how shared limits are used, or change one."),
    "log": ("jobs", "Print a job's log."),
    "outputs": ("outputs", "Print a stage's outputs so far."),
    "pause": ("actions", "Pause a job after its current unit."),
    "quarantine": ("quarantine", "See and release parked jobs."),
    "redo": ("redo", "Run only the skipped or chosen units of an ended job again."),
    "resume": ("actions", "Let a paused job go on."),
    "review": ("agents", "What jobs are waiting to hear from a person."),
    "run": ("stack", "Run one job on a local stack."),
    "send": ("agents", "Give a job the value that it waits for."),
    "show": ("jobs", "Show one job: its goal, state, stages and result."),
    "supervise": ("operations", "Run a supervisor with no worker, and serve Prometheus metrics."),
    "watch": ("jobs", "Show a job's progress until it ends or is parked."),
}


class _ImportedOnUse(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        module, _ = self.data[name]
        return getattr(importlib.import_module(f"lazaretto.cli.{module}"), name)


class _Commands(click.Group):
    """Imports only the command that is run, and prints our errors as one line."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LazarettoError as error:
            from lazaretto.formatting.text import plain

            failure = click.ClickException(plain(str(error)))
            failure.exit_code = 2 if isinstance(error, UsageError) else 1  # type: ignore[misc]
            raise failure from None


@click.group(
    cls=_Commands,
    commands=_ImportedOnUse(_COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option("-A", "--app", envvar="CELERY_APP", help="Your Celery app, as for `celery -A`.")
@click.version_option(package_name="lazaretto")
@click.pass_context
def lazaretto(ctx: click.Context, app: str | None) -> None:
    """Celery jobs that resume after any crash, and a quarantine for poison inputs.

    Exit codes: 0 done, 1 failed, 2 wrong call, 3 the job that was waited for is in quarantine.

    For completion in bash: eval "$(_LAZARETTO_COMPLETE=bash_source lazaretto)"
    """
    from lazaretto.cli.context import Context

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    ctx.obj = Context(app or (ctx.parent.params.get("app") if ctx.parent else None))
