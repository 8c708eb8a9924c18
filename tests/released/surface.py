"""All that a user's program may depend on, a line each: python tests/released/surface.py"""

import inspect
import typing

import click

import lazaretto
from lazaretto import sources, testing
from lazaretto.cli.main import lazaretto as command_line
from lazaretto.contrib import langgraph, pydantic_ai
from lazaretto.local.drill_report import DrillReport
from lazaretto.model import events, state, summary
from lazaretto.operations import audit, costs, doctor, jobs, redo_preview, retention, reviews
from lazaretto.operations.reports import JobReport, Request, StageReport
from lazaretto.quarantine import queue, reports
from lazaretto.settings import Settings
from lazaretto.tasks import options
from lazaretto.tasks.unit import Unit
from lazaretto.web import routes

REPORTS = (
    *(JobReport, StageReport, reports.EntryReport, reports.Attempt, reports.Group),
    *(
        reports.Note,
        reports.Released,
        Request,
        summary.Progress,
        reviews.Review,
        doctor.Finding,
        DrillReport,
    ),
    *(audit.AuditReport, audit.Chain, audit.Happening, costs.TaskCost, costs.StageCost),
    *(retention.Collected, redo_preview.RedoPreview, redo_preview.RedoStage),
)
OPTIONS = (
    options.JobOptions,
    options.StageOptions,
    options.LoopOptions,
    options.ReviewOptions,
    options.DelegateOptions,
    options.InnerStepOptions,
)
# Handed to users, and never made by them.
HANDED = (lazaretto.Job, lazaretto.Outputs, Unit, jobs.Jobs, queue.Quarantine, reviews.Reviews)


def of_function(name, fn):
    yield name
    for number, parameter in enumerate(inspect.signature(fn).parameters.values()):
        if parameter.name != "self" and not parameter.name.startswith("_"):
            place = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{number}: "
            default = parameter.default
            shown = repr(default) if isinstance(default, int | float | str | None) else "..."
            shown = "" if default is parameter.empty else f"={shown}"
            yield f"{name}({place}{parameter.name}{shown})"


def of_class(name, kind):
    made_by_users = kind not in HANDED and "__init__" in vars(kind)
    yield from of_function(name, kind) if made_by_users else [name]
    for member, value in vars(kind).items():
        if not member.startswith("_") and kind is not langgraph.LazarettoSaver:
            yield from (
                of_function(f"{name}.{member}", value)
                if inspect.isfunction(value)
                else [f"{name}.{member}"]
            )


def of_command(name, command):
    yield name
    for number, parameter in enumerate(command.params):
        flags = (
            parameter.opts if isinstance(parameter, click.Option) else [f"argument {number + 1}"]
        )
        yield from (f"{name} {flag}" for flag in flags)
    for sub, each in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {sub}", each)


def surface():
    for module in (lazaretto, sources, testing, langgraph, pydantic_ai):
        for name in module.__all__:
            full, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                yield from of_class(full, value)
            else:
                yield from of_function(full, value) if inspect.isfunction(value) else [full]
    for kind in HANDED[2:]:
        yield from of_class(kind.__name__, kind)
    for model in REPORTS:
        yield from (f"field {model.__name__}.{name}" for name in model.model_fields)
    for model in (*OPTIONS, Settings):
        word = "setting" if model is Settings else "option"
        yield from (
            f"{word} {name}={field.default!r}" for name, field in model.model_fields.items()
        )
    yield from of_command("$ lazaretto", command_line)
    yield from (f"route {pattern}" for pattern, _ in routes._ROUTES.values())
    yield from (f"state {name}" for name in typing.get_args(state.State))
    yield from (f"cause {name}" for name in typing.get_args(events.Cause))


if __name__ == "__main__":
    print(*sorted({*surface()}), sep="\n")
