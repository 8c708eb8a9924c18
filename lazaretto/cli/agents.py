"""`review`, `send`, `fork` and `audit`."""

import shlex
import sys
from typing import Any

import click

from lazaretto.cli.actions import report, value_option
from lazaretto.cli.context import Context, changing, id_argument, json_option, with_context
from lazaretto.cli.output import print_json, say, short_ids, table, tell
from lazaretto.formatting.text import as_text, when
from lazaretto.operations.audit import AuditReport, Happening

_PAYLOAD_SHOWN = 2000


@click.group()
def review() -> None:
    """What jobs are waiting to hear from a person."""


@review.command("list")
@click.option("--job", "job_id", metavar="ID", help="Only this job's and its children's, uncut.")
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
@value_option("--value", "The answer.")
@click.option("--stage", help="Refuse the answer if the job is at another review by now.")
@click.option("--token", help="From `list --json`. Refuse the answer if the question has changed.")
@changing
@with_context
def answer(
    context: Context, /, job_id: str, value: Any, yes: bool, as_json: bool, **options: Any
) -> None:
    """Answer the review that a job waits for."""
    report(
        [context.client_with_code().reviews.answer(job_id, value, **options)],
        as_json,
        single=True,
    )


@click.command()
@id_argument()
@click.argument("name")
@value_option("--value", "What the job's wait_for(NAME) is to return.")
@changing
@with_context
def send(
    context: Context, /, job_id: str, name: str, yes: bool, as_json: bool, **options: Any
) -> None:
    """Give a job the value that it waits for, or is going to. Sending it again is harmless."""
    job = context.jobs.send(job_id, name, **options)
    if as_json:
        print_json(job)
    elif options["dry_run"]:
        say(f'Would send "{name}" to job {job.id}, which is {job.state}.')
    else:
        say(f'Job {job.id} has its value for "{name}", and is {job.state}.')


@click.command()
@id_argument()
@click.option("--stage", required=True, help="The stage to begin at.")
@click.option("--unit", type=int, default=1, help="The unit to begin at. By default the first.")
@value_option("--output", "Use this for that unit, and do not run it.", required=False)
@changing
@with_context
def fork(
    context: Context, /, job_id: str, value: Any, yes: bool, as_json: bool, **options: Any
) -> None:
    """Start a new job from a stage or unit of another, and print its id."""
    new = context.client_with_code().jobs.fork(job_id, output=value, **options)
    if options["dry_run"]:
        print_json({"id": None, "dry_run": True}) if as_json else say(f"Would fork job {job_id}.")
    elif as_json:
        print_json({"id": new})
    else:
        say(new)
        if context.home:
            tell("It is in the local store, and runs when `lazaretto dev` does.")


@click.command()
@id_argument()
@json_option
@with_context
def audit(context: Context, job_id: str, as_json: bool) -> None:
    """Print a job's decision trace and check its hash chain. Exits with 1 if that is broken."""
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
