"""`doctor`, `gc` and `supervise`."""

import logging
import signal
import sys
import threading
import uuid
from contextlib import suppress

import click

from lazaretto.celery_internals.tasks import never_await_results
from lazaretto.cli.context import Context, changing, confirm, json_option, with_context
from lazaretto.cli.output import print_json, say, tell
from lazaretto.errors import ConfigError, Unavailable
from lazaretto.evidence.masking import storable
from lazaretto.local.stack import LOOPBACK
from lazaretto.operations.upkeep.doctor import (
    check_bucket,
    check_logs,
    check_store,
    check_workers,
    what_deleting_leaves,
    workers_unchecked,
)
from lazaretto.operations.upkeep.retention import Collector
from lazaretto.settings import seconds_in
from lazaretto.storage.backends.base import Store
from lazaretto.storage.cache.workers import Lease
from lazaretto.tasks.earlier_work.shared_outputs import SharedOutputs
from lazaretto.worker.periodic import repeat
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.supervisor import Supervisor
from lazaretto.worker.wiring import check_servers

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command()
@click.option(
    "--last",
    type=click.IntRange(1),
    default=200,
    show_default=True,
    metavar="N",
    help="How many of the latest jobs to read.",
)
@json_option
@with_context
def doctor(context: Context, last: int, as_json: bool) -> None:
    """Check the store, Redis, the workers and recent jobs.

    Each problem comes with advice. The logs of recent jobs are searched for resumes that did their
    work again, and for units that keep crashing. Redis and the workers are checked only with -A,
    or while a local stack is up. Exits with 1 if there is a problem, but not for a warning.
    """
    client = context.client
    findings = [*check_store(client.catalog.store)]
    if findings[0].level == "ok":
        dispatcher = client.channel.dispatcher
        findings += check_bucket(client.catalog.store)
        findings += check_workers(dispatcher) if dispatcher else [workers_unchecked()]
        findings += check_logs(client.catalog, client.channel, last)
    if as_json:
        print_json(findings)
    for finding in () if as_json else findings:
        click.secho(f"{finding.level:8}", fg=_COLOURS[finding.level], nl=False)
        say(f" {finding.check}: {finding.detail}")
        if finding.advice:
            say(f"{'':8} {finding.advice}", bold=True)
    sys.exit(any(finding.level == "problem" for finding in findings))


def _duration(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    try:
        seconds: float | None = seconds_in(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None
    return seconds


@click.command()
@click.option(
    "--older-than",
    metavar="AGE",
    callback=_duration,
    help="Delete jobs that finished longer ago than this, such as 30d. By default the "
    "retention setting.",
)
@click.option(
    "--governed", is_flag=True, help="Also delete jobs with governance=, which are otherwise kept."
)
@click.option(
    "--reuse",
    metavar="NAME",
    help="Instead of jobs, delete all outputs that are shared under reuse=NAME.",
)
@changing
@with_context
def gc(
    context: Context,
    older_than: float | None,
    governed: bool,
    reuse: str | None,
    reason: str,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Delete old finished jobs, with their logs and outputs.

    A job goes together with its child jobs. One that still has an entry in quarantine is kept. It
    is safe to interrupt this command, and to run it again.

    \b
        lazaretto gc --older-than 30d --dry-run
    """
    client = context.client
    if reuse is not None:
        if older_than is not None or governed:
            raise click.UsageError(
                "--reuse deletes shared outputs and no job, so it does not go with --older-than "
                "or --governed."
            )
        _clear_reuse(client.catalog.store, reuse, yes=yes, dry_run=dry_run, as_json=as_json)
        return
    retention = context.settings.retention
    if (seconds := retention if older_than is None else older_than) is None:
        raise click.UsageError("Say how old a job must be, as in --older-than 30d.")
    notice = what_deleting_leaves(client.catalog.store)
    if not dry_run:
        permanently = "" if notice else " permanently"
        confirm(f"This will delete old jobs from {client.catalog.store.url}{permanently}.", yes=yes)
    collector = Collector(
        client.catalog, client.channel, seconds, client.who, why=storable(reason), governed=governed
    )
    done = collector.collect(client.catalog.ids("jobs"), dry_run=dry_run)
    done = done.model_copy(update={"notice": notice})
    if as_json:
        print_json(done)
        return
    for job_id in done.deleted if dry_run else ():
        say(job_id)
    say(f"{'Would delete' if dry_run else 'Deleted'}: {len(done.deleted)}")
    for why, count in done.kept.items():
        say(f"Kept, as {why}: {count}")
    if notice:
        say(notice, fg="yellow")


def _clear_reuse(store: Store, name: str, *, yes: bool, dry_run: bool, as_json: bool) -> None:
    if not dry_run:
        confirm(f'All units under reuse="{name}" will have to run again.', yes=yes)
    count = SharedOutputs(store, name).clear(dry_run=dry_run)
    notice = what_deleting_leaves(store)
    if as_json:
        print_json({"reuse": name, "objects": count, "dry_run": dry_run, "notice": notice})
    elif count:
        say(f'{"Would clear" if dry_run else "Cleared"} reuse="{name}". Objects: {count}. {notice}')
    else:
        say(f'Nothing is stored under reuse="{name}".')


@click.command()
@click.option(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    default=9464,
    show_default=True,
    metavar="PORT",
    help="The port to serve /metrics on. 0 picks a free one.",
)
@click.option("--address", default=LOOPBACK, show_default=True, help="The address to listen on.")
@json_option
@with_context
def supervise(context: Context, metrics_port: int, address: str, as_json: bool) -> None:
    """Run a supervisor with no worker, and serve Prometheus metrics.

    A supervisor resumes the jobs of lost workers, and wakes jobs whose wait is over. Every worker
    has one already, so this is optional. It runs until Ctrl-C or SIGTERM.
    """
    import prometheus_client

    from lazaretto.operations.upkeep.metrics import Metrics

    lz = context.code()
    client = lz._client
    dispatcher = lz._wiring.dispatcher
    name = f"supervisor/{client.who}"
    logging.basicConfig(level=logging.WARNING, format="[%(asctime)s: %(levelname)s] %(message)s")
    logging.getLogger("lazaretto").setLevel(logging.INFO)
    check_servers(dispatcher)
    stop = threading.Event()
    metrics = Metrics()
    registry = prometheus_client.CollectorRegistry()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    registry.register(metrics)
    try:
        server, _ = prometheus_client.start_http_server(metrics_port, address, registry)
    except OSError as error:
        raise ConfigError(
            f"{address}:{metrics_port} cannot be served ({error.strerror}). Use --metrics-port."
        ) from None
    lease = Lease(id=uuid.uuid4().hex, worker=name)
    heartbeat = Heartbeat(dispatcher, lambda: lease)
    never_await_results()
    repeat(heartbeat.beat, 0.1)
    repeat(lambda: metrics.refresh(client.channel), 1)
    Supervisor(dispatcher, lz._wiring.settings, heartbeat, name).start()
    url = f"http://{address}:{server.server_port}/metrics"
    if as_json:
        print_json({"metrics": url})
    tell(f"Supervising {client.catalog.store.url}. Metrics: {url}")
    stop.wait()
    with suppress(Unavailable):
        heartbeat.end()
