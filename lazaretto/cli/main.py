"""`lazaretto`, which is also `celery lazaretto`."""

import atexit
import gc
import importlib
import io
import sys
from collections import UserDict
from typing import Any

import click

from lazaretto.errors import LazarettoError, UsageError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000

# The module of each command, and its line in `--help`, so that `--help` imports no module.
_COMMANDS = {
    "audit": ("agents", "Print what a job decided, and check that its log is intact."),
    "cancel": ("actions", "Cancel a job."),
    "costs": ("costs", "Show what each stage of a task has cost."),
    "demo": ("demo", "See a job survive a killed worker and a segfault."),
    "dev": ("stack", "Start Redis, a store, a worker and Flower on this machine."),
    "doctor": ("operations", "Check the store, Redis, the workers and recent jobs."),
    "drill": ("drill", "Run a job, SIGKILL its worker, and check the resume."),
    "enqueue": ("jobs", "Start a job and print its id."),
    "failures": ("exports", "Print a job's failed units, with their inputs and errors."),
    "flower": ("flower", "Start Flower with the Quarantine, Jobs and Reviews pages."),
    "fork": ("agents", "Start a new job from a stage or unit of another."),
    "gc": ("operations", "Delete old finished jobs, with their logs and outputs."),
    "jobs": ("jobs", "List jobs, oldest first."),
    "limits": ("limits", "Show the rate limits that jobs share, or change one."),
    "log": ("jobs", "Print a job's log, oldest record first."),
    "outputs": ("exports", "Print the outputs that a stage has stored so far."),
    "pause": ("actions", "Pause a job after its current unit."),
    "quarantine": ("quarantine", "Inspect and release parked jobs and failed units."),
    "redo": ("redo", "Run only some units of an ended job again, as a new job."),
    "resume": ("actions", "Let a paused job go on."),
    "review": ("agents", "List and answer the questions that jobs ask with job.review()."),
    "run": ("stack", "Run one job on this machine, with its own Redis and worker."),
    "send": ("agents", "Give a job the value for its job.wait_for(NAME)."),
    "show": ("jobs", "Show a job's arguments, state, stages and result."),
    "supervise": ("operations", "Run a supervisor with no worker, and serve Prometheus metrics."),
    "watch": ("jobs", "Show a job's progress until it ends or is parked."),
}


class _ImportedOnUse(UserDict[str, Any]):
    """The commands by name. Looking one up imports its module."""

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

            # Only a note names commands and flags, since the text may be shown in a page too.
            said = [str(error), *getattr(error, "__notes__", ())]
            failure = click.ClickException(plain(" ".join(said)))
            failure.exit_code = 2 if isinstance(error, UsageError) else 1  # type: ignore[misc]
            raise failure from None


@click.group(
    cls=_Commands,
    commands=_ImportedOnUse(_COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option(
    "-A",
    "--app",
    envvar="CELERY_APP",
    metavar="APP",
    help="Your Celery app, as for `celery -A`, or a Python file. By default CELERY_APP.",
)
@click.version_option(package_name="lazaretto")
@click.pass_context
def lazaretto(ctx: click.Context, app: str | None) -> None:
    """Run, inspect and repair Celery jobs that resume after a crash.

    Without -A, commands work on the store in LAZARETTO_STORE, or else on the local store in
    .lazaretto/. Wherever a command takes a job's ID, a prefix that no other id has will do.

    The exit code is 0 for success, 1 for a failure, 2 for wrong usage, and 3 if the job that the
    command waited for is parked in quarantine.

    For tab completion in bash, run:

    \b
        eval "$(_LAZARETTO_COMPLETE=bash_source lazaretto)"
    """
    from lazaretto.cli.context import Context

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    ctx.obj = Context(app or (ctx.parent.params.get("app") if ctx.parent else None))


def main() -> None:
    """Run a command in a process of its own."""
    # Most commands spend their time on imports, which leave much for the collector to go through
    # and nothing for it to free. It would go through all that once more at the exit.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    lazaretto(prog_name="lazaretto")
