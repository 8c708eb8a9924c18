"""Keeps a job function with its options: what there is to run, wherever it is run.

It also finds out from the function's compiled code what that does with its first parameter.
"""

import dis
import functools
import hashlib
import inspect
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any

from celery import Celery, Task

from lazaretto.dispatch.shown import learn_secrets, masking_for
from lazaretto.errors import CorruptLog, Fail, Rejected, UnitFailed, UsageError
from lazaretto.evidence.masking import Masker
from lazaretto.model import rules
from lazaretto.model.events import Call, Claimed, Ended, Event, Owner
from lazaretto.storage.backends.base import Store
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.redo import RedoRun
from lazaretto.tasks.job import Job
from lazaretto.tasks.options import JobOptions
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import claim
from lazaretto.tasks.run.run import App, Run
from lazaretto.tasks.stages.stages import Stages
from lazaretto.values.arguments import ArgumentChanges, arguments
from lazaretto.values.codec import AS_JSON, Codec

# The name of the one step that a job with no stage of its own is run as.
_WHOLE_JOB = "run"


@dataclass
class Definition:
    """What `@lz.job` keeps of a function. Every way of running a job goes through it."""

    fn: Callable[..., Any]
    options: JobOptions
    retention: Callable[[], float | None] = lambda: None
    version: str | None = field(init=False)

    def __post_init__(self) -> None:
        fn = self.fn
        name = self.fn.__name__
        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(kind(fn) for kind in kinds):
            raise UsageError(f"Job {name} must be a plain function, without async or yield.")
        first = next(iter(inspect.signature(fn).parameters.values()), None)
        if first is None or not first.kind.name.startswith("POSITIONAL") or is_for_data(fn):
            raise UsageError(f"Job {name} must take the job first: def {name}(job: Job, ...).")
        self.version = self.options.version or _file_version(
            inspect.unwrap(fn).__code__.co_filename
        )

    @functools.cached_property
    def codec(self) -> Codec:
        codec = Codec.for_output(self.fn)
        return Codec() if "Outputs" in codec.name else codec

    @functools.cached_property
    def _job_uses(self) -> set[str]:
        return job_uses(self.fn)

    def claim(
        self, log: Log, owner: Owner, backoff: float = 0, dispatch: int | None = None
    ) -> bool:
        """Record that `owner` now runs the job, with this code's policy. False if it may not."""
        policy = self.options.policy(backoff)
        claimed = Claimed(owner=owner, policy=policy, governed=bool(self.options.governance))
        with suppress(CorruptLog):  # The run will meet that again, and park the job.
            if (
                masking := masking_for(self, log.created().call, log.state.masking)
            ) != log.state.masking:
                claimed = claimed.model_copy(update={"masking": masking})
        return claim(log, claimed, dispatch)

    def run(
        self, log: Log, hooks: Hooks, backoff: float, masker: Masker, work: Callable[[Run], Event]
    ) -> Run:
        """Do one run of a job that this process has taken, up to its final record."""
        app = App(self.fn, self.fn.__module__.partition(".")[0], self.retention)
        run = Run(log, self.options, hooks, backoff, masker, app)
        run.execute(work)
        return run

    def run_here(self, log: Log, hooks: Hooks) -> Run:
        """Take a job that no worker competes for, and run its function once, with no backoff."""
        self.claim(log, local_owner(log))
        masker = Masker(self.options.redact)
        return self.run(log, hooks, 0, masker, lambda run: self.call(run, log.created().call))

    def call(self, run: Run, call: Call, changes: ArgumentChanges | None = None) -> Ended:
        """Call the function from the top. `changes` are what a base class made to the arguments.

        For a job that has ended, the run stops at the stage whose commits the log may lack.
        """
        if run.only_catches_up:
            with suppress(Fail, UnitFailed):
                self._call_function(run, call, changes, None)
            raise UsageError("The job function no longer reaches its stage with transaction=.")
        if dropped := rules.shard_dropped(run.state, run.job_log.state):
            return dropped
        if why := rules.goes_nowhere(run.state):
            raise UsageError(why)
        redo = RedoRun(run) if run.job_log.state.redo and run.hooks.follows_original else None
        return self._call_function(run, call, changes, redo)

    def _call_function(
        self, run: Run, call: Call, changes: ArgumentChanges | None, redo: RedoRun | None
    ) -> Ended:
        job = Job(run, Stages(run, redo))
        learn_secrets(run.masker, call, run.state.masking)
        bound = arguments(self.fn, call, changes)
        # An inline child is one step already.
        function = self.fn if self._job_uses or run.hooks.inline else self._as_one_step
        result = run.hooks.job_function(function)(job, *bound.args, **bound.kwargs)
        run.owned.unwind_if_suspended()
        if run.state.parent and run.state.is_shard:
            raise UsageError(
                f'The job function no longer reaches its sharded stage "{run.state.parent.stage}". '
                "Put the stage back and retry, or cancel the job."
            )
        codec = self.codec.in_format(run.job_log.state.begun_in)
        try:
            data = codec.encode(list(result) if isinstance(result, Outputs) else result)
        except Rejected as error:
            raise Rejected(f"Job {run.state.id} returned {error}") from None
        return Ended(outcome="succeeded", result=run.log.reader.values.keep(data))

    def _as_one_step(self, job: Job, /, *args: Any, **kwargs: Any) -> Any:
        whole = functools.partial(self.fn, job, **kwargs)
        return job.step(_WHOLE_JOB, whole, *args, returns=self.codec.annotation)

    def exclusive_name(
        self, task: str, call: Call, changes: ArgumentChanges | None = None
    ) -> str | None:
        """Return an exclusive job's name, which only one unfinished job may have at a time."""
        exclusive = self.options.exclusive
        if not callable(exclusive):
            return json.dumps([task]) if exclusive else None
        bound = arguments(self.fn, call, changes)
        bound.apply_defaults()
        name = AS_JSON.encode(exclusive(*bound.args, **bound.kwargs))
        return json.dumps([task, name], sort_keys=True)


class Definitions:
    """The jobs whose code this process has: those of an app, or none."""

    def __init__(self, *apps: Celery) -> None:
        self._apps = apps

    def get(self, task: str) -> Definition | None:
        found = (getattr(app.tasks.get(task), "_definition", None) for app in self._apps)
        return next(filter(None, found), None)

    @property
    def app(self) -> Celery | None:
        return next(iter(self._apps), None)

    def version_of(self, task: str) -> str | None:
        return definition.version if (definition := self.get(task)) else None

    def load_log(self, store: Store, job_id: str, by: str) -> Log:
        """Load a job's log for writing, so that new records name the version of its code here."""
        log = Log(store, job_id, by).load()
        log.version = self.version_of(log.state.task)
        return log


def queues_of(task: Task) -> set[str | None]:
    """Return the queue that a task is routed to and, for a job, the one that it escalates to."""
    options = {"queue": task.queue} if getattr(task, "queue", None) else {}
    definition = getattr(task, "_definition", None)
    routed = task.app.amqp.router.route(options, task.name)["queue"].name
    return {routed, definition and definition.options.escalate_to}


def local_owner(log: Log) -> Owner:
    """Describe this process as the one that runs a job, where there is no worker or lease."""
    return Owner(lease="", run="", worker=log.by, pid=os.getpid())


@functools.cache
def _file_version(path: str) -> str | None:
    with suppress(OSError):
        return "file-" + hashlib.sha256(Path(path).read_bytes()).hexdigest()[:8]
    return None


# Stands for any use but reading an attribute, such as passing the job to a helper.
_PASSED_ON = "*"
_NOT_STAGES = {"id", "created_at"}
# With these, code can reach a variable without naming it.
_REACHING = {"locals", "vars", "eval", "exec"}
_DATA_TYPE = re.compile(r"(str|bytes|int|float|bool|list|dict|tuple|set)\b")
_FOR_A_JOB = re.compile(r"job(?!_id)|^(..?|ctx|context|self|task|run|flow|workflow)$")


def job_uses(fn: Callable[..., Any]) -> set[str]:
    """Return the methods of `Job` that `fn` or its decorators name, and `*` for any other use."""
    found: set[str] = set()
    layer: Any = fn
    while layer is not None:
        if not inspect.isfunction(layer) or _REACHING & {*layer.__code__.co_names}:
            return {_PASSED_ON}
        code = layer.__code__
        # A decorator that takes only *args knows nothing of the job.
        if code.co_argcount:
            found.update(_uses(code, code.co_varnames[0]))
        layer = getattr(layer, "__wrapped__", None)
    return found - _NOT_STAGES


def is_for_data(fn: Callable[..., Any]) -> bool:
    """Return whether the first parameter is still a plain task's own, and not meant for the job."""
    first, *others = inspect.signature(fn).parameters.values()
    if (kind := first.annotation) is not first.empty:
        name = kind if isinstance(kind, str) else inspect.formatannotation(kind)
        return _DATA_TYPE.match(name) is not None
    # Otherwise a call with the task's arguments does not fit, and says so itself.
    may_shift = any(
        each.default is not each.empty or each.kind == each.VAR_POSITIONAL for each in others
    )
    if not may_shift or _FOR_A_JOB.search(first.name):
        return False
    return job_uses(inspect.unwrap(fn)) == {_PASSED_ON}


def _uses(code: CodeType, name: str) -> Iterator[str]:
    # Where inner functions share the variable, the other loads only make their closures.
    loads = "DEREF" if name in (*code.co_cellvars, *code.co_freevars) else "LOAD_FAST"
    instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for one, following in pairwise(instructions):
        if "LOAD" not in one.opname or loads not in one.opname:
            continue
        # Since Python 3.13 one instruction may load two variables.
        *first, last = one.argval if isinstance(one.argval, tuple) else [one.argval]
        if name in first:
            yield _PASSED_ON
        if name == last:
            is_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
            yield following.argval if is_attribute else _PASSED_ON
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and name in inner.co_freevars:
            yield from _uses(inner, name)
