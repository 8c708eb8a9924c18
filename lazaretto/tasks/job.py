"""`Job`, the first argument of every job function."""

from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from typing import Any, TypeVar, TypeVarTuple, Unpack, overload

from lazaretto.tasks.options import MapOptions, StepOptions
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.stages.stages import Stages

Item = TypeVar("Item")
Tool = TypeVar("Tool")
Out = TypeVar("Out")
Args = TypeVarTuple("Args")


class _Loop(StepOptions, total=False):
    """For editors: the options of `Job.loop`."""

    max_turns: int
    label: Callable[[Any], object]
    setup: Callable[[], Any]


class _Review(StepOptions, total=False):
    """For editors: the options of `Job.review` and `Job.wait_for`."""

    timeout: float | timedelta
    default: Any


class _Delegation(StepOptions, total=False):
    """For editors: the options of `Job.delegate` and `Job.delegate_map`."""

    steps: int
    uses_tools: bool


class Job:
    """The first argument of a job function. Each of its methods runs one stage of the job.

    Stages store their progress. After a crash, the job function runs again from the top: finished
    stages return their stored outputs without running, and the unfinished stage continues at its
    next unit. So:

    - Do the work in stages. Code between them runs again on every resume.
    - Compute anything that must not change between runs, such as the time or a random id, in a
      step.
    - Give each stage a name that is unique in the job, and the same on every run.
    - Do not start a stage inside another. A unit can have inner steps, with `current_unit().step`.

    Outputs are stored as JSON, and the job always gets the stored copy, even on the first run.
    That copy has the same types as what the unit returned, with or without an annotation. A unit
    whose output cannot be stored like that is a poison unit.

    Example:
        ```python
        @lz.job
        def index(job: Job, folder: str) -> None:
            texts = job.map("extract", extract_text, sources.files(folder, "*.pdf"))
            job.step("publish", publish, texts)
        ```
    """

    def __init__(self, run: Run, stages: Stages) -> None:
        self._run = run
        self._stages = stages

    def _digested_as(self) -> str:
        """A function that holds its job is the same function in any job."""
        return "job"

    @property
    def id(self) -> str:
        """The job's id, which is its Celery task id. It is the same on every run."""
        return self._run.state.public_id

    @property
    def created_at(self) -> datetime:
        """When the job was created, in UTC. It is the same on every run."""
        assert self._run.job_log.state.created_at
        return self._run.job_log.state.created_at

    @overload
    def map(
        self,
        name: str,
        fn: Callable[[Item], Awaitable[Out]] | Callable[[Item, Tool], Awaitable[Out]],
        items: Iterable[Item],
        *,
        setup: Callable[[], Tool | Awaitable[Tool]] | None = None,
        key: Callable[[Item], str | int] | None = None,
        **options: Unpack[MapOptions],
    ) -> Outputs[Out]: ...

    @overload
    def map(
        self,
        name: str,
        fn: Callable[[Item], Out],
        items: Iterable[Item],
        *,
        key: Callable[[Item], str | int] | None = None,
        **options: Unpack[MapOptions],
    ) -> Outputs[Out]: ...

    @overload
    def map(
        self,
        name: str,
        fn: Callable[[Item, Tool], Out],
        items: Iterable[Item],
        *,
        setup: Callable[[], Tool],
        key: Callable[[Item], str | int] | None = None,
        **options: Unpack[MapOptions],
    ) -> Outputs[Out]: ...

    @overload
    def map(
        self,
        name: str,
        fn: Callable[[list[Item]], Iterable[Out] | None]
        | Callable[[list[Item], Tool], Iterable[Out] | None],
        items: Iterable[Item],
        *,
        batch_size: int,
        setup: Callable[[], Tool] | None = None,
        key: Callable[[Item], str | int] | None = None,
        **options: Unpack[MapOptions],
    ) -> Outputs[Out]: ...

    @overload
    def map(
        self,
        name: str,
        fn: Callable[..., Iterable[Out] | None],
        items: Iterable[Item],
        *,
        transaction: Any,
        batch_size: int,
        setup: Callable[[], Any] | None = None,
        key: Callable[[Item], str | int] | None = None,
        **options: Unpack[MapOptions],
    ) -> Outputs[Out]: ...

    @overload
    def map(
        self,
        name: str,
        fn: Callable[..., Out],
        items: Iterable[Item],
        *,
        transaction: Any,
        setup: Callable[[], Any] | None = None,
        key: Callable[[Item], str | int] | None = None,
        **options: Unpack[MapOptions],
    ) -> Outputs[Out]: ...

    def map(
        self, name: str, fn: Callable[..., Any], items: Iterable[Any], **options: Any
    ) -> Outputs[Any]:
        """Call `fn(item)` for each item, and return the outputs. Each item is one unit.

        By default, each output is stored before the next unit starts, so after a crash only the
        calls that were running are made again. With `checkpoint="auto"`, so are those since the
        last checkpoint. A unit that raises is retried until it has used `max_attempts`, and then
        `on_poison` applies.

        Args:
            name: The stage's name. It must be unique in the job, and the same on every run.
            fn: A plain or `async` function.
            items: A source from `lazaretto.sources`, the `Outputs` of an earlier stage, or any
                iterable that gives the same items in the same order on every run. A resume reads a
                plain iterable again from its start. A `set` is refused.
            **options: The options below, and those of `Lazaretto.job` from `max_attempts` to
                `idempotent`, which then apply to this stage only.

        Keyword Args:
            key (Callable): `key(item)` returns a string, int or UUID that identifies the unit, and
                is unique in the stage. Defaults to the source's key, or else the item's position.
            setup (Callable): Makes something expensive, such as a model or a connection, which `fn`
                gets as its last argument. It is called once in each process, and again when
                failures suggest that the value is broken.
            batch_size (int): Call `fn` with lists of up to this many items. It returns one output
                for each item, or `None`. A batch shares one checkpoint, and one that raises is
                split to find the bad item. Cannot be used with `idempotent=False`.
            concurrency (int): How many calls run at once in this process, up to 1,000. They run on
                threads or, if `fn` is `async`, on an event loop. Outputs keep their order.
            shards (int): Split the units among this many child jobs, up to 256, so that several
                workers can run them.
            transaction (Any): Commit each unit's changes to a database together with its outcome,
                so that they happen exactly once. Give a SQLAlchemy `Engine` or URL, and `fn` gets a
                `Connection` as its last argument; a `sessionmaker`, and it gets a `Session`; or in
                Django `True` or a database's alias. `fn` must not commit.
            pilot (int): Pause the job after this many units, with a forecast for the whole stage.
                `lazaretto resume` goes on.
            reuse (str): A name under which jobs share outputs. If any job has already finished an
                equal item under this name, its output is used and `fn` is not called. Data that
                is bound to `fn` must be equal too. If its code has changed, the job is parked once.
            reuse_by (Callable): With `reuse`, compare `reuse_by(item)` instead of the item.
            reuse_for (float | timedelta | str): With `reuse`, the greatest age of an output that is
                used, as seconds or as text such as `"30d"`. Defaults to the app's `retention`.
            returns (type): The type of one output. Defaults to the return annotation of `fn`.
            verify (Callable): `verify(output)` checks each output before it is stored. A false
                result or an exception uses an attempt.
            migrate (Callable): `migrate(old)` gets the JSON data of a stored output that no longer
                fits its type, as after a deploy, and returns a value that does.

        Returns:
            The outputs, in the order of the items, once the whole stage has finished.

        Raises:
            UnitFailed: The stage has `on_poison="raise"`, and met a poison unit.

        Example:
            ```python
            pages = job.map("fetch", fetch, urls, concurrency=16, on_poison="skip")
            titles = job.map("parse", parse_title, pages, checkpoint="auto")
            ```
        """
        return self._stages.map(name, fn, items, options)

    @overload
    def step(
        self,
        name: str,
        fn: Callable[[*Args], Awaitable[Out]],
        *args: *Args,
        **options: Unpack[StepOptions],
    ) -> Out: ...

    @overload
    def step(
        self, name: str, fn: Callable[[*Args], Out], *args: *Args, **options: Unpack[StepOptions]
    ) -> Out: ...

    @overload
    def step(
        self,
        name: str,
        fn: Callable[..., Out],
        *args: Any,
        setup: Callable[[], Any],
        **options: Unpack[StepOptions],
    ) -> Out: ...

    @overload
    def step(
        self,
        name: str,
        fn: Callable[..., Out],
        *args: Any,
        transaction: Any,
        setup: Callable[[], Any] | None = None,
        **options: Unpack[StepOptions],
    ) -> Out: ...

    def step(  # type: ignore[misc]
        self, name: str, fn: Callable[..., Any], *args: Any, **options: Any
    ) -> Any:
        """Call `fn(*args)` as a stage with one unit, and return its output.

        The output is stored before this returns, so a resume returns it without calling `fn`. With
        `checkpoint="auto"`, it may instead be stored later, with those of other cheap steps.

        Args:
            name: The stage's name. It must be unique in the job, and the same on every run.
            fn: A plain or `async` function.
            *args: The arguments for `fn`. To pass it keywords, use `functools.partial`.
            **options: `setup`, `transaction`, `returns`, `verify` and `migrate`, as for `map`, and
                the options of `Lazaretto.job` from `max_attempts` to `idempotent`.

        Returns:
            The stored copy of the output, or `None` if the step was skipped.

        Raises:
            UnitFailed: The stage has `on_poison="raise"`, and the step became a poison unit.

        Example:
            ```python
            total = job.step("total", add_up, order_id)
            job.step("charge", charge, order_id, total, idempotent=False)
            ```
        """
        return self._stages.step(name, fn, args, options)

    def loop(
        self,
        name: str,
        fn: Callable[..., Out | Awaitable[Out]],
        state: Out,
        until: Callable[[Out], object],
        **options: Unpack[_Loop],
    ) -> Out:
        """Repeat `state = fn(state)` until `until(state)` is true, and return the last state.

        Each turn is a unit. By default its state is stored before the next turn starts, and a
        resume continues from the last stored state. Each turn needs the one before it, so
        `on_poison="skip"` and `"defer"` are refused, and not taken from the job.

        Args:
            name: The stage's name. It must be unique in the job, and the same on every run.
            fn: A plain or `async` function that takes a state and returns the next.
            state: The first state.
            until: Takes a state, and returns true to stop. It is called before every turn,
                including the first.
            **options: The options below, and those of `step`.

        Keyword Args:
            max_turns (int): The job is parked if the loop has not ended after this many turns.
                Defaults to 100.
            label (Callable): `label(state)` names the turn that starts from that state. The name
                becomes part of the unit's key.

        Example:
            ```python
            notes = job.loop("research", think, Notes(), until=lambda notes: notes.done)
            ```
        """
        last: Out = self._stages.loop(name, fn, state, until, options)
        return last

    def review(self, name: str, payload: Any, **options: Unpack[_Review]) -> Any:
        """Ask a person a question, wait for the answer, and return it.

        The worker is free while the job waits. The question and the answer are kept in the store,
        so they survive the loss of workers and of Redis. Answer in Flower, with
        `lazaretto review answer`, or with `lz.reviews.answer`.

        Args:
            name: The stage's name. It must be unique in the job, and the same on every run.
            payload: What the person sees. It is stored as JSON, and secrets in it are not masked.
            **options: The options below, and `migrate` as for `map`.

        Keyword Args:
            returns (type): The type of the answer, from which Flower builds a form. By default any
                JSON value is accepted, and a refusal in words, such as `"no"`, is false to an `if`.
            verify (Callable): `verify(answer)` checks the answer. One that fails this check or does
                not fit `returns` is refused, and the question is asked again.
            timeout (float | timedelta): How long to wait, in seconds or as a `timedelta`. Needs
                `default`. By default there is no limit.
            default (Any): What to return once `timeout` has passed.

        Example:
            ```python
            if job.review("approve", draft, returns=bool, timeout=86400, default=False):
                job.step("publish", publish, draft)
            ```
        """
        return self._stages.review(name, payload, options)

    def sleep(self, name: str, until: float | timedelta | datetime) -> None:
        """Wait for a duration or until a given time, without holding a worker.

        The end time is stored when the job first reaches this stage, so a resume does not restart
        the wait. It survives the loss of workers and of Redis.

        Args:
            name: The stage's name. It must be unique in the job, and the same on every run.
            until: Seconds or a `timedelta` from now, or a `datetime` with a time zone.

        Example:
            ```python
            job.step("welcome", send_welcome, user_id)
            job.sleep("wait a week", timedelta(days=7))
            job.step("follow up", send_survey, user_id)
            ```
        """
        self._stages.sleep(name, until)

    def wait_for(self, name: str, **options: Unpack[_Review]) -> Any:
        """Wait until a value is sent to this job, and return it.

        Send the value with `lz.jobs.send(job_id, name, value)` or `lazaretto send`. It is kept in
        the store, and can be sent before the job reaches this stage. The worker is free while the
        job waits.

        Args:
            name: The stage's name, which the sender gives too. It must be unique in the job, and
                the same on every run.
            **options: The options below, and `migrate` as for `map`.

        Keyword Args:
            returns (type): The type of the value. By default any JSON value is accepted.
            verify (Callable): `verify(value)` checks the value. One that fails this check or does
                not fit `returns` parks the job.
            timeout (float | timedelta): How long to wait, in seconds or as a `timedelta`. Needs
                `default`. By default there is no limit.
            default (Any): What to return once `timeout` has passed.

        Example:
            ```python
            payment = job.wait_for("paid", returns=Payment | None, timeout=3600, default=None)
            if payment is None:
                job.step("cancel", cancel_order, order_id)
            ```
        """
        return self._stages.wait_for(name, options)

    def delegate(
        self, name: str, child: Callable[[*Args], Out], *args: *Args, **options: Unpack[_Delegation]
    ) -> Out:
        """Run another job as a child job, wait for it, and return its result.

        The child's id is stored before it starts, so a crash never starts a second child. The
        worker is free while this job waits. If the child is parked, this job keeps waiting. If this
        job is cancelled, so is the child.

        Args:
            name: The stage's name. It must be unique in the job, and the same on every run.
            child: A job of the same app.
            *args: The child's arguments.
            **options: The options below, and `returns`, `verify` and `migrate` as for `map`.
                `idempotent=False` becomes the default for the child's units. Set other options,
                such as `max_attempts`, on the child's own `@lz.job`.

        Keyword Args:
            steps (int): About how many steps the child has. With 1 or 2, it runs inline, as one
                step of this job: that is faster, but a crash repeats the whole child, and it cannot
                wait or ask for a review. A child never runs inline if it has an option that needs a
                job of its own, such as `idempotent=False` or `unit_timeout`.
            uses_tools (bool): Pass `True` if the child has side effects, so that it never runs
                inline. With `steps` of up to 5, it then defaults to `checkpoint="auto"`.

        Raises:
            UnitFailed: The child job failed or was cancelled.

        Example:
            ```python
            summary = job.delegate("summarize", summarize_report, report_id)
            job.step("send", send_email, summary)
            ```
        """
        result: Out = self._stages.delegate(name, child, args, options, single=True)
        return result

    def delegate_map(
        self,
        name: str,
        child: Callable[[Item], Out],
        items: Iterable[Item],
        **options: Unpack[_Delegation],
    ) -> list[Out]:
        """Run one child job for each item, in parallel, and return their results.

        Each child works as in `delegate`. Children that run inline run one after another.

        Args:
            name: The stage's name. It must be unique in the job, and the same on every run.
            child: A job of the same app that takes one item as its argument.
            items: An iterable of up to 10,000 items.
            **options: The same options as for `delegate`.

        Returns:
            The children's results, in the order of the items.

        Raises:
            UnitFailed: A child job failed or was cancelled. This is raised once all have ended.

        Example:
            ```python
            reports = job.delegate_map("regions", build_report, ["eu", "us", "apac"])
            job.step("merge", merge, reports)
            ```
        """
        results: list[Out] = self._stages.delegate(name, child, items, options, single=False)
        return results
