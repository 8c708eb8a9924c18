"""`lazaretto dev` and `lazaretto run`."""

import shlex
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from lazaretto.cli import following
from lazaretto.cli.context import Context, json_option, parse_arguments, with_context
from lazaretto.cli.jobs import TAKES_ARGUMENTS, new_job, with_pilot
from lazaretto.cli.output import print_json, say, tell
from lazaretto.cli.views import show_job
from lazaretto.errors import LazarettoError
from lazaretto.local import targets
from lazaretto.local.connection import client_of
from lazaretto.local.home import Home
from lazaretto.local.stack import LocalStack
from lazaretto.operations.client import Client
from lazaretto.operations.reports.job import JobView
from lazaretto.storage.backends.urls import open_store

port_option = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=5555,
    show_default=True,
    metavar="PORT",
    help="Flower's port. If it is taken, a free one is used.",
)


def _open_home() -> Home:
    # SIGINT too, which a shell ignores in a command that it runs in the background.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    home = Home.find() or Home.create(Path.cwd())
    tell(f"State is kept in {home.path}. This store lives on one machine and is for development.")
    return home


@click.command()
@port_option
@json_option
@with_context
def dev(context: Context, port: int, as_json: bool) -> None:
    """Start Redis, a store, a worker and Flower on this machine.

    This is for development, and runs until Ctrl-C. It ignores the broker and the store that your
    app names, and keeps jobs in .lazaretto/. Start jobs from another terminal, with `lazaretto
    enqueue`.

    \b
        lazaretto -A tasks dev
    """
    if context.target:
        targets.load(context.target)
    home = _open_home()
    # Each stack has its own Redis, so two on one job would take each other's worker for dead.
    home.lock("stack", shared=False, otherwise="A `lazaretto dev` or `run` is using this folder.")
    target = context.target or home.recall("target")
    if target:
        home.remember("target", str(Path(target).resolve()) if target.endswith(".py") else target)
    else:
        tell("No app is named, so the worker has no jobs. Name yours: lazaretto -A tasks dev")
    with suppress(KeyboardInterrupt), LocalStack(home, target, tell) as stack:
        stack.start_worker(quiet=False)
        flower = stack.start_flower(port)
        if as_json:
            print_json({"flower": flower, "redis": stack.running.redis, "store": home.store_url})
        else:
            say(f"Flower is at {flower}. In another terminal: lazaretto enqueue JOB [ARG]...")
            say("To call .delay() from your own program, first run:")
            for line in (
                f"CELERY_BROKER_URL={stack.running.redis}",
                f"CELERY_RESULT_BACKEND={stack.running.redis}",
                f"LAZARETTO_STORE={home.store_url}",
            ):
                say(f"  export {shlex.quote(line)}")
        while True:
            stack.tend()
            time.sleep(0.2)


@click.command(context_settings=TAKES_ARGUMENTS)
@click.argument("spec", metavar="FILE.py:JOB")
@click.argument("args", metavar="[ARG]...", nargs=-1)
@with_pilot
@port_option
@json_option
def run(spec: str, args: tuple[str, ...], pilot: int | None, port: int, as_json: bool) -> None:
    """Run one job on this machine, with its own Redis and worker.

    JOB is the name of a job in FILE.py. Each ARG is a positional argument: JSON if it parses as
    JSON, and otherwise text. Progress is kept in .lazaretto/, so after Ctrl-C or a kill the same
    command resumes the job.

    After a pilot it asks at a terminal whether to go on. Elsewhere it exits, and the same command
    without --pilot goes on.

    Exits with 0 if the job succeeds, 1 if it fails or is cancelled, and 3 if it is parked or is
    left paused after a pilot.

    \b
        lazaretto run tasks.py:resize photos/ 800
    """
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise click.UsageError("Name the file and the job in it, as in tasks.py:index.")
    created = new_job(
        targets.find_job(targets.load(file), name), parse_arguments(args), pilot=pilot
    )
    home = _open_home()
    target = str(Path(file).resolve())
    this_run = home.run_name(f"{target}:{created.task}", created.call.args)
    home.lock("stack", shared=True, otherwise="`lazaretto dev` is running here. Use `enqueue`.")
    home.lock(this_run, shared=False, otherwise="The same command is running already.")
    home.remember("target", target)

    client = Client.on_store(open_store(home.store_url))
    job_id = home.recall(this_run)
    earlier = next(client.catalog.views([job_id] if job_id else []), None)
    if earlier and earlier.state.phase != "finished" and earlier.state.name != "cancelled":
        log = earlier
        if pilot and not log.state.pilot:
            raise click.UsageError(
                f"Job {log.state.id} has begun without --pilot. Leave that out, or cancel the job."
            )
        client.catalog.update_markers(log.state)
        tell(f"Resuming job {log.state.id}. Units done so far: {log.state.units_done}.")
    else:
        home.remember(this_run, created.id)
        client.submit(created)
        log = client.catalog.view(created.id)
    try:
        # Whoever leaves out the --pilot that they gave before means the whole job.
        if not pilot and log.state.pilot and client.catalog.summary(log.state).is_after_pilot:
            client.jobs.resume(log.state.id)
        with ExitStack() as running:
            stack = None
            while True:
                if not following.at_rest(client.catalog.summary(log.view().state)):
                    stack = stack or _start(running, home, target, log.state.id, port)
                    following.follow(log, tend=stack.tend, channel=client_of(stack.running).channel)
                is_paused = client.catalog.summary(log.state).is_after_pilot
                if as_json or not (is_paused and sys.stdin.isatty()):
                    break
                _ask_to_go_on(client_of(stack.running) if stack else client, log.state.id)
    except (KeyboardInterrupt, click.Abort):
        tell("Stopped. The same command goes on from the last checkpoint.")
        sys.exit(130)
    following.finish(JobView(client, log.state.id), "lazaretto", as_json)


def _start(running: ExitStack, home: Home, target: str, job_id: str, port: int) -> LocalStack:
    stack = running.enter_context(LocalStack(home, target, tell, only=job_id))
    stack.start_worker()
    flower = stack.start_flower(port)
    tell(f"Job {job_id}. Flower: {flower}. Output: {home.path / 'worker.log'}")
    return stack


def _ask_to_go_on(client: Client, job_id: str) -> None:
    """Show a job that is paused after its pilot, and resume it or exit."""
    show_job(view := JobView(client, job_id), "lazaretto")
    question = "Go on? Answer yes, no, a number of units for a further pilot, or a budget as $20"
    while (answer := click.prompt(question, "no", err=True).strip().lower()) not in ("n", "no"):
        if client.jobs.show(job_id).state != "paused":  # Somebody has used Flower meanwhile.
            return
        try:
            budget = float(answer[1:]) if answer.startswith("$") else None
            pilot = None if budget or answer in ("y", "yes") else int(answer)
            client.jobs.resume(job_id, budget=budget, pilot=pilot)
            return
        except LazarettoError as error:
            tell(str(error))
        except ValueError:
            tell("That is none of these.")
    following.exit_as(view.report)
