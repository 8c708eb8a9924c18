"""`review`, `send`, `fork` and `audit`."""

import shlex
import sys
from typing import Any

import click

from lazaretto.cli.actions import report, value_option
from lazaretto.cli.context import (
    Context,
    changing,
    id_argument,
    json_option,
    with_context,
)
from lazaretto.cli.output import print_json, say, short_ids, table, tell
from lazaretto.formatting.text import as_text, when
from lazaretto.operations.reports.audit import AuditReport, Happening

_PAYLOAD_SHOWN = 2000


@click.group()
def review() -> None:
    """List and answer the questions that jobs ask with job.review()."""


@review.command("list")
@click.option(
    "--job",
    "job_id",
    metavar="ID",
    help="Only the reviews of this job and its child jobs, with their whole payloads.",
)
@json_option
@with_context
def list_reviews(context: Context, job_id: str | None, as_json: bool) -> None:
    """List the open reviews, oldest first."""
    found = context.client.reviews.list(job_id=job_id)
    if as_json:
        print_json(found)
    elif not found:
        tell(f"Job {job_id} waits for no review." if job_id else "No job waits for a review.")
    else:
        ids = short_ids(each.job_id for each in found)
        rows = (
            (
                ids[r.job_id],
                r.task,
                r.stage,
                when(r.asked_at),
                r.due_at and when(r.due_at),
                as_text(r.payload) if job_id else _shortened(as_text(r.payload), ids[r.job_id]),
                as_text(r.default) if r.has_default else r.due_at and "(not recorded)",
            )
            for r in found
        )
        table(("ID", "TASK", "REVIEW", "ASKED", "DEFAULT AT", "PAYLOAD", "DEFAULT"), rows)
        for each in (each for each in found if each.refused):
            tell(f"{ids[each.job_id]}: {each.refused}")


def _shortened(payload: str, job_id: str) -> str:
    if len(payload) <= _PAYLOAD_SHOWN:
        return payload
    rest = f"--job {shlex.quote(job_id)} shows all {len(payload):,} characters"
    return f"{payload[:_PAYLOAD_SHOWN]}... ({rest})"


@review.command()
@id_argument()
@value_option("--value", "The answer, such as true, 42 or '\"some text\"'.")
@click.option(
    "--stage", metavar="NAME", help="Refuse the answer unless the open review has this name."
)
@click.option(
    "--token",
    help="A token from `review list --json`. Refuse the answer if the question has changed.",
)
@changing
@with_context
def answer(
    context: Context, /, job_id: str, value: Any, yes: bool, as_json: bool, **options: Any
) -> None:
    """Answer the review that a job waits for.

    The answer must fit the review's returns= and verify=. With -A it is checked at once. Otherwise
    a worker checks it, and asks again if it does not fit.

    \b
        lazaretto -A tasks review answer 7f3a --value true
    """
    report(
        [context.client_with_code().reviews.answer(job_id, value, **options)],
        as_json,
        single=True,
    )


@click.command()
@id_argument()
@click.argument("name")
@value_option("--value", "The value that job.wait_for(NAME) returns.")
@changing
@with_context
def send(
    context: Context, /, job_id: str, name: str, yes: bool, as_json: bool, **options: Any
) -> None:
    """Give a job the value for its job.wait_for(NAME).

    The job need not have reached the wait yet. Sending the same value again is harmless, but a
    different one is refused.

    \b
        lazaretto send 7f3a payment --value '{"amount": 120}'
    """
    job = context.jobs.send(job_id, name, **options)
    if as_json:
        print_json(job)
    elif options["dry_run"]:
        say(f'Would send "{name}" to job {job.id}, which is {job.state}.')
    else:
        say(f'Job {job.id} has its value for "{name}", and is {job.state}.')


@click.command()
@id_argument()
@click.option("--stage", required=True, metavar="NAME", help="The stage to start in.")
@click.option(
    "--unit",
    type=int,
    default=1,
    metavar="N",
    help="The number of the unit to start at. By default 1.",
)
@value_option("--output", "Use this as that unit's output, instead of running it.", required=False)
@changing
@with_context
def fork(
    context: Context, /, job_id: str, value: Any, yes: bool, as_json: bool, **options: Any
) -> None:
    """Start a new job from a stage or unit of another.

    The new job has a copy of every output before that unit, runs the current code and has new
    idempotency keys. Its id is printed. The original is not changed.

    \b
        lazaretto -A tasks fork 7f3a --stage think --unit 4
    """
    new = context.client_with_code().jobs.fork(job_id, output=value, **options)
    if options["dry_run"]:
        print_json({"id": None, "dry_run": True}) if as_json else say(f"Would fork job {job_id}.")
    elif as_json:
        print_json({"id": new})
    else:
        say(new)
        context.tell_if_no_worker()


@click.command()
@id_argument()
@json_option
@with_context
def audit(context: Context, job_id: str, as_json: bool) -> None:
    """Print what a job decided, and check that its log is intact.

    It lists the decisions, data accesses, failures and operators' actions of the job, its child
    jobs and its forks. Exits with 1 if the hash chain of any of their logs is broken.
    """
    found = context.jobs.audit(job_id)
    if as_json:
        print_json(found)
    else:
        _show_audit(found)
    sys.exit(not found.intact)


def _show_audit(found: AuditReport) -> None:
    ids = short_ids(chain.job_id for chain in found.chains)
    rows = ((when(e.at), ids[e.job_id], e.seq, e.kind, _told(e)) for e in found.trace)
    table(("AT", "JOB", "SEQ", "KIND", "WHAT"), rows)
    say()
    for line in dict.fromkeys(_authority(each) for each in found.trace if each.governance):
        say(line)
    for chain in found.chains:
        verdict = "BROKEN" if chain.problems else f"intact, head {chain.head}"
        role = {"self": "Job", "child": "Child", "fork": "Fork"}[chain.relation]
        say(f"{role} {ids[chain.job_id]}: {chain.records} records, {verdict}")
        for problem in chain.problems[:20]:
            say(f"  {problem}", fg="red")


def _told(happening: Happening) -> str:
    return happening.text + {
        "failed": " [in an attempt that failed]",
        "inherited": " [inherited]",
    }.get(happening.standing or "", "")


def _authority(happening: Happening) -> str:
    fields = ", ".join(f"{name} {value}" for name, value in happening.governance.items())
    return f"Under {fields}; code {happening.version}"
