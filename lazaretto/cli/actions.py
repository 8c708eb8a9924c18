"""Commands that change jobs: one by its id, or a selection."""

import sys
from collections.abc import Callable
from typing import Any

import click

from lazaretto.cli.context import (
    Context,
    F,
    changing,
    confirm,
    id_argument,
    parse_arguments,
    pilot_option,
    with_context,
)
from lazaretto.cli.output import print_json, say, tell
from lazaretto.formatting.changes import change_lines
from lazaretto.model.events import Verb
from lazaretto.operations.jobs import UNCHANGED, row_after
from lazaretto.operations.reports.models import JobRow
from lazaretto.quarantine.actions import Options
from lazaretto.quarantine.plan import (
    Plan,
    plan_for_entries,
    plan_for_entries_of_job,
    plan_for_job,
    plan_for_jobs,
)
from lazaretto.quarantine.reports import Released, pick
from lazaretto.quarantine.selection import Selection
from lazaretto.values.typed_numbers import parse_typed

Decorator = Callable[[Any], Any]


def entry_options(command: F) -> F:
    """Add the options that pick one of a job's entries."""
    for option in (
        click.option(
            "--token",
            help="Pick the entry with this token, from `quarantine show`. Each time that a unit "
            "is parked, it gets a new token.",
        ),
        click.option(
            "--unit", type=int, metavar="N", help="Pick the entry of the unit with this number."
        ),
        click.option("--stage", metavar="NAME", help="Pick the entry in this stage."),
    ):
        command = option(command)
    return command


_SELECTING: list[Decorator] = [
    id_argument(required=False),
    click.option(
        "--fingerprint", help="Instead of ID: all in quarantine whose fingerprint starts with this."
    ),
    click.option(
        "--task", metavar="NAME", help="Instead of ID: all of the task with this full name."
    ),
    click.option(
        "--all", "everything", is_flag=True, help="Instead of ID: all that the action applies to."
    ),
]
_CHOOSING = ("job_id", "unit", "stage", "token", "fingerprint", "task")
_HOW_TO_SELECT = (
    "Give a job's ID, or select many with --fingerprint, --task or --all. A selection asks for "
    "confirmation, so in a script it needs --yes."
)


def _command(name: str, about: str, run: Callable[..., None], *more: Decorator) -> click.Command:
    def command(context: Context, /, everything: bool, **given: Any) -> None:
        chosen = Selection(**{name: given.pop(name, None) for name in _CHOOSING})
        filters = chosen.fingerprint, chosen.task
        if bool(chosen.job_id) == (everything or any(filters)) or "" in filters:
            raise click.UsageError("Give a job's ID, or else --fingerprint, --task or --all.")
        run(context, name, chosen, **given)

    made: Any = changing(with_context(command))
    for decorator in reversed([*_SELECTING, *more]):
        made = decorator(made)
    return click.command(name, help=f"{about}\n\n{_HOW_TO_SELECT}")(made)


def value_option(name: str, about: str, *, required: bool = True) -> Decorator:
    """Return an option that gives its command `value`, or `UNCHANGED` if it is left out."""

    def parse(context: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            return UNCHANGED if text is None else parse_typed(text)
        except ValueError as error:
            raise click.BadParameter(
                f"not JSON ({error}). Text needs double quotes, as in '\"Bern\"'."
            ) from None

    return click.option(
        name, "value", required=required, metavar="JSON", callback=parse, help=about
    )


def _fields(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> Any:
    pairs = [text.partition("=") for text in texts]
    if not all(name and sign for name, sign, _ in pairs):
        raise click.BadParameter("give a field and its value, as in amount=5 or address.city=Bern.")
    return {name: parse_arguments((text,))[0] for name, _, text in pairs}


def _release(
    context: Context, verb: Verb, chosen: Selection, *, as_json: bool, **given: Any
) -> None:
    flags = {name: given.pop(name) for name in ("yes", "dry_run")}
    if verb == "patch":
        if bool(fields := given.pop("fields")) == (given["value"] is not UNCHANGED):
            raise click.UsageError(
                "Give either --set to change some fields, or --input to replace the whole input."
            )
        given |= {"value": fields, "partial": True} if fields else {}
    client = context.client_with_code() if "value" in given else context.client
    make_plan = plan_for_entries_of_job if chosen.job_id else plan_for_entries
    plan = make_plan(client, verb, chosen, Options(**given))
    try:
        results = _carry_out(plan, **flags)
    finally:
        for entry in plan.left[:10]:
            tell(f"If it had no effect: {context.command} quarantine retry {pick(entry)}")
    if any(each.state in ("queued", "waiting") and not each.dry_run for each in results):
        context.tell_if_no_worker()
    report(results, as_json, single=plan.is_for_one_job)


def _steer(context: Context, verb: Verb, chosen: Selection, *, as_json: bool, **given: Any) -> None:
    flags = {name: given.pop(name) for name in ("yes", "dry_run")}
    client, options = context.client, Options(**given)
    if not chosen.job_id:
        plan = plan_for_jobs(client, verb, chosen, options)
        report(_carry_out(plan, **flags), as_json, single=False)
        return
    [done] = _carry_out(plan_for_job(client, verb, chosen.job_id, options), **flags)
    job = row_after(client, done)
    if as_json:
        print_json(job)
    else:
        say(_steered(verb, job, done))
        if verb != "resume" and not done.dry_run:
            _say_what_still_runs(context, verb, job)
    if done.warning:
        tell(f"Warning: {done.warning}")


def _carry_out(plan: Plan, *, yes: bool, dry_run: bool) -> list[Released]:
    if not (dry_run or yes) and plan.must_confirm:
        confirm(plan.question, yes=False, needed=not plan.is_for_one_job)
    return plan.carry_out(dry_run=dry_run)


def report(results: list[Released], as_json: bool, *, single: bool) -> None:
    """Print what has become of an action, and exit with 1 if any part of it was refused."""
    every = [each for first in results for each in (first, *first.others)]
    refused = sum(each.refused is not None for each in every)
    if as_json:
        print_json(results[0] if single else results)
    else:
        for released in every:
            say(released.message)
            for line in change_lines(released.changes):
                say(f"  {line}")
        if len(every) > 1:
            done = "would be changed" if every[0].dry_run else "accepted"
            tell(f"{len(every) - refused} {done}, {refused} refused.")
    for why in (why for each in results for why in each.left):
        tell(why)
    for warning in dict.fromkeys(each.warning for each in every if each.warning):
        tell(f"Warning: {warning}")
    if not results:
        tell("Nothing matches.")
    if refused:
        sys.exit(1)


def _steered(verb: Verb, job: JobRow, done: Released) -> str:
    if done.job_id != job.id:  # a plain task, whose log has an id of its own
        return (
            f"Would {verb} task {done.job_id}."
            if done.dry_run
            else f"Task {done.job_id} is {job.state}."
        )
    if done.dry_run:
        return f"Would {verb} job {job.id}, which is {job.state}."
    if job.state in ("running", "queued", "waiting") and verb != "resume":
        return f"Job {job.id} is still {job.state}. The request to {verb} it is stored."
    return f"Job {job.id} is {job.state}."


def _say_what_still_runs(context: Context, verb: Verb, job: JobRow) -> None:
    catalog = context.client.catalog
    children = (log.state for log in catalog.views(catalog.view(job.id).state.open_children))
    running = [child for child in children if child.name == "running"]
    if running:
        kind = "shards" if running[0].is_shard else "children"
        say(f"Still running: {len(running)} of its {kind}. The request to {verb} them is stored.")


_queue_option = click.option(
    "--queue", metavar="NAME", help="Move the job to this Celery queue from now on."
)
_RELEASING = (
    entry_options,
    _queue_option,
    click.option(
        "--spread",
        type=click.FloatRange(0, 86400 * 7),
        metavar="SECONDS",
        help="Send the selected jobs back to work over this time. By default five go each second.",
    ),
)
RELEASES = (
    _command(
        "retry",
        "Try what failed again, with fresh attempts.\n\n"
        "Without --unit or --token, it retries all of the job's entries. An entry whose cause is "
        "outcome_unknown is retried only by itself, since that unit may have had its effect. "
        "A plain task's message is sent again, with all its retries.",
        _release,
        click.option(
            "--original", is_flag=True, help="Drop any patch, and use the source's input again."
        ),
        *_RELEASING,
    ),
    _command(
        "skip",
        "Let the job go on without the failed unit.\n\n"
        "The unit has no output. Once the job has ended, `lazaretto redo` can still run it.",
        _release,
        *_RELEASING,
    ),
    _command(
        "patch",
        "Run the failed unit on a corrected input.\n\n"
        "Use --set to change some fields, or --input to replace the whole input. The unit gets a "
        "new idempotency key. With -A the input is checked at once, and otherwise by a worker. "
        "The fields of a plain task are args.0, kwargs.NAME and so on.",
        _release,
        value_option(
            "--input",
            "The whole new input. For a step with several arguments, give a list.",
            required=False,
        ),
        click.option(
            "--set",
            "fields",
            multiple=True,
            metavar="FIELD=VALUE",
            callback=_fields,
            help="Change one field of the input, as in address.city=Bern. VALUE is JSON if it "
            "parses as JSON, and otherwise text. Repeat the option for more fields.",
        ),
        *_RELEASING,
    ),
    _command(
        "supply",
        "Give the failed unit its output by hand.\n\n"
        "The job goes on without running the unit. With -A the output is checked at once, and "
        "otherwise by a worker.",
        _release,
        value_option("--output", "The output. It must fit the unit's return type and verify=."),
        *_RELEASING,
    ),
    _command(
        "accept",
        "Let a job go on although its source has changed.\n\n"
        "This is for the cause source_changed. The job goes on after the last item that it "
        "finished. To run the whole stage on the changed source, use `restart`. If it is a "
        "function under reuse= that has changed, this keeps the name's outputs in use.",
        _release,
        *_RELEASING,
    ),
    _command(
        "restart",
        "Run the parked stage again from its first unit.\n\n"
        "Units that had finished run again with new idempotency keys, and so repeat their effects. "
        "If the entry is for a changed function, this also deletes the outputs under its reuse= "
        "name.",
        _release,
        *_RELEASING,
    ),
    _command(
        "dismiss",
        "Remove the entry of a skipped unit, or give a plain task up.\n\n"
        'A unit that on_poison="skip" has skipped stays skipped. A plain task that was held now '
        "fails, and its errbacks are called.",
        _release,
        *_RELEASING,
    ),
)
pause = _command(
    "pause",
    "Pause a job after its current unit.\n\n"
    "Its shards and children are paused too. A paused job holds no worker, and waits for "
    "`lazaretto resume`.",
    _steer,
)
resume = _command(
    "resume",
    "Let a paused job go on.\n\n"
    "Its paused shards and children go on too. With --queue, it also moves a job that is queued. "
    "For a parked job, use `lazaretto quarantine retry`.",
    _steer,
    _queue_option,
    click.option(
        "--budget",
        type=click.FloatRange(0, 10**12, min_open=True),
        metavar="USD",
        help="How many more dollars the job may spend. By default, a job that has spent its "
        "budget may spend as much again.",
    ),
    pilot_option("After a pilot: run only N more units, and pause again."),
)
cancel = _command(
    "cancel",
    "Cancel a job.\n\n"
    "On the prefork pool a running unit is killed, and on other pools it finishes first. The job's "
    "errbacks fire once, and its outputs stay readable.",
    _steer,
)
