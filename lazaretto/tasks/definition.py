"""A job function with its options: what there is to run, wherever it is run."""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lazaretto.errors import Rejected, UsageError
from lazaretto.model import rules
from lazaretto.model.events import Call, Claimed, Ended, Owner
from lazaretto.tasks.job import Job
from lazaretto.tasks.options import JobOptions
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.run.run import Run
from lazaretto.values.arguments import ArgumentChanges, arguments
from lazaretto.values.codec import Codec


@dataclass
class Definition:
    fn: Callable[..., Any]
    options: JobOptions
    version: str | None = field(init=False)

    def __post_init__(self) -> None:
        fn, name = self.fn, self.fn.__name__
        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(kind(fn) for kind in kinds):
            raise UsageError(f"Job {name} must be a plain function, without async or yield.")
        first = next(iter(inspect.signature(fn).parameters.values()), None)
        if first is None or not first.kind.name.startswith("POSITIONAL"):
            raise UsageError(f"Job {name} must take the job first: def {name}(job: Job, ...).")
        self.version = self.options.version or _file_version(
            inspect.unwrap(fn).__code__.co_filename
        )

    @functools.cached_property
    def codec(self) -> Codec:
        codec = Codec.for_output(self.fn)
        return Codec() if "Outputs" in codec.name else codec

    def claim(self, owner: Owner, backoff_seconds: float) -> Claimed:
        policy, governed = self.options.policy(backoff_seconds), bool(self.options.governance)
        return Claimed(owner=owner, policy=policy, governed=governed)

    def call(self, run: Run, call: Call, changes: ArgumentChanges | None = None) -> Ended:
        """Run the function from the top."""
        stages = run.origin.state.stages.values()
        if run.state.is_shard and not any(run.state.id in stage.children for stage in stages):
            return Ended(outcome="cancelled", why="Its stage has been restarted without it.")
        if why := rules.goes_nowhere(run.state):
            raise UsageError(why)
        bound = arguments(self.fn, call, changes)
        result = self.fn(Job(run), *bound.args, **bound.kwargs)
        run.go_on()
        if run.state.parent and run.state.is_shard:
            raise UsageError(
                f'The job no longer comes to its sharded stage "{run.state.parent.stage}".'
            )
        try:
            data = self.codec.encode(list(result) if isinstance(result, Outputs) else result)
        except Rejected as error:
            raise Rejected(f"Job {run.state.id} returned {error}") from None
        return Ended(outcome="succeeded", result=run.log.reader.values.keep(data))

    def turn(self, task: str, call: Call, changes: ArgumentChanges | None = None) -> str | None:
        """The name under which only one job may be unfinished, for an exclusive job."""
        exclusive = self.options.exclusive
        if not callable(exclusive):
            return json.dumps([task]) if exclusive else None
        bound = arguments(self.fn, call, changes)
        bound.apply_defaults()
        name = Codec().encode(exclusive(*bound.args, **bound.kwargs))
        return json.dumps([task, name], sort_keys=True)


@functools.cache
def _file_version(path: str) -> str | None:
    with suppress(OSError):
        return "file-" + hashlib.sha256(Path(path).read_bytes()).hexdigest()[:8]
    return None
