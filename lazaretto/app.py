"""The `Lazaretto` class and the `shared_job` decorator, which add jobs to a Celery app."""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar, overload

from celery import Celery, current_app
from celery.local import Proxy

from lazaretto import settings
from lazaretto.errors import UsageError
from lazaretto.model.events import OnPoison
from lazaretto.tasks.definition import Definition, Definitions
from lazaretto.tasks.job import Job
from lazaretto.tasks.options import Cost, ExceptionTypes, Governance, Limit, split_job_options
from lazaretto.worker.task import JobTask, register

# These are imported when they are first used, since most processes only define and send jobs.
if TYPE_CHECKING:
    from lazaretto.operations.client import Client
    from lazaretto.operations.jobs import Jobs
    from lazaretto.operations.reviews.questions import Reviews
    from lazaretto.quarantine.queue import Quarantine
    from lazaretto.worker.wiring import Wiring

P = ParamSpec("P")
R = TypeVar("R")

JobFunction = Callable[Concatenate[Job, P], R]


_instances: "weakref.WeakSet[Lazaretto]" = weakref.WeakSet()
_shared: list[tuple[Callable[..., Any], dict[str, Any]]] = []


class Lazaretto:
    """Adds resumable jobs to a Celery app.

    Create one beside your app. Every worker of that app then also runs a supervisor, which resumes
    the jobs of workers that have died.

    Each setting comes from the argument, or else from `app.conf.lazaretto_<name>`, or else from the
    environment variable `LAZARETTO_<NAME>`. Settings are read on first use, so you can configure
    the app afterwards.

    Args:
        app: The Celery app.
        store: Where checkpoints are kept: `s3://bucket/prefix`, `postgresql://...` or
            `file:///folder`.
        redis_url: The Redis that holds leases and job indexes. Defaults to the broker, if that is
            Redis.
        lease_seconds: How long a worker may be silent before other workers take over its jobs.
            Defaults to 10, and must be at least 2.
        retry_backoff_seconds: The wait after a unit's first failure. It doubles with each further
            failure, up to 5 minutes. Defaults to 1.
        retention: How long finished jobs are kept: text such as `"30d"`, seconds or a `timedelta`.
            By default they are never deleted.
        webhook_url: A URL that receives a Slack-compatible message when a job needs a person, or a
            unit is skipped or deferred.
        flower_url: The address at which people reach Flower, for the links in those messages.
        memory_guard: A share of the container's memory, such as `"90%"`. When that much is in use,
            the worker stops its largest unit. Off by default. Needs the prefork pool.
        quarantine_tasks: The plain Celery tasks whose crash loops and final failures go to the
            quarantine too: `True` for all, or patterns of names such as `["billing.*"]`. Off by
            default.

    Raises:
        UsageError: The app already has a `Lazaretto`.

    Example:
        ```python
        app = Celery("tasks", broker="redis://localhost")
        lz = Lazaretto(app, store="s3://my-bucket/jobs")
        ```
    """

    def __init__(
        self,
        app: Celery,
        *,
        store: str | None = None,
        redis_url: str | None = None,
        lease_seconds: float | None = None,
        retry_backoff_seconds: float | None = None,
        retention: str | float | timedelta | None = None,
        webhook_url: str | None = None,
        flower_url: str | None = None,
        memory_guard: str | float | None = None,
        quarantine_tasks: bool | str | Sequence[str] | None = None,
    ) -> None:
        if hasattr(app, "lazaretto"):
            raise UsageError(
                "This Celery app already has a Lazaretto. Import that one instead of creating "
                "another."
            )
        self.app = app
        self._arguments = {
            "store": store,
            "redis_url": redis_url,
            "lease_seconds": lease_seconds,
            "retry_backoff_seconds": retry_backoff_seconds,
            "retention": retention,
            "webhook_url": webhook_url,
            "flower_url": flower_url,
            "memory_guard": memory_guard,
            "quarantine_tasks": quarantine_tasks,
        }
        app.lazaretto = self
        app.steps["worker"].add("lazaretto.worker.main.boot:WorkerStep")
        app.steps["consumer"].add("lazaretto.worker.main.boot:ConsumerStep")
        _instances.add(self)
        for fn, options in _shared:
            self.job(**options)(fn)

    @property
    def _settings(self) -> settings.Settings:
        return settings.resolve(self._arguments, self.app.conf)

    @cached_property
    def _wiring(self) -> "Wiring":
        from lazaretto.storage.backends.urls import open_store
        from lazaretto.worker.wiring import connect

        found = self._settings
        return connect(self.app, found, open_store(found.store_url()))

    @property
    def _client(self) -> "Client":
        from lazaretto.dispatch.channel import RedisChannel
        from lazaretto.operations.client import Client

        dispatcher = self._wiring.dispatcher
        return Client(dispatcher.catalog, RedisChannel(dispatcher), Definitions(self.app))

    @property
    def jobs(self) -> "Jobs":
        """Lists, inspects and controls the jobs in the store: pause, resume, cancel and more."""
        return self._client.jobs

    @property
    def quarantine(self) -> "Quarantine":
        """Lists, inspects and releases parked jobs, and skipped or deferred units."""
        return self._client.quarantine

    @property
    def reviews(self) -> "Reviews":
        """Lists and answers the questions that jobs have asked with `job.review`."""
        return self._client.reviews

    @overload
    def job(self, fn: JobFunction[P, R], /) -> JobTask[P, R]: ...

    @overload
    def job(
        self,
        *,
        max_attempts: int = 3,
        on_poison: OnPoison = "park",
        max_poisoned: int | str = 10,
        transient: ExceptionTypes = (),
        retry_for: float | timedelta = 3600,
        unit_timeout: float | timedelta | None = None,
        unit_memory: int | str | None = None,
        escalate_to: str | None = None,
        checkpoint: Literal["each", "auto"] = "each",
        checkpoint_after: Cost = ...,
        cost: Cost = ...,
        limit: Limit | Sequence[Limit] | None = None,
        idempotent: bool = True,
        exclusive: bool | Callable[..., object] = False,
        on_conflict: Literal["wait", "skip"] = "wait",
        version: str | None = None,
        governance: Governance | None = None,
        max_cost_usd: float | None = None,
        redact: Sequence[str] | Callable[[str], str] = (),
        **task_options: Any,
    ) -> Callable[[JobFunction[P, R]], JobTask[P, R]]: ...

    def job(self, fn: Any = None, /, **options: Any) -> Any:  # type: ignore[misc]
        """Turn a function into a job: a Celery task that resumes where it stopped after a crash.

        Use it as `@lz.job` or `@lz.job(...)`. The function takes a `Job` as its first argument, and
        cannot be `async` or a generator. Start it like any task, with `.delay()` or
        `.apply_async()`, leaving that first argument out. A function that does not use it, other
        than for `id` and `created_at`, is run as one step named `run`.

        The options from `max_attempts` to `idempotent` are defaults for the job's stages, and each
        stage can override them. A duration is a number of seconds or a `timedelta`.

        Args:
            fn: The job function.
            **options: The options below. Any others, such as `name` and `queue`, are passed to
                `app.task`. `bind`, `autoretry_for` and Celery's other retry options are refused.

        Keyword Args:
            max_attempts (int): How many times a unit may fail or crash before it becomes a poison
                unit. Defaults to 3.
            on_poison (str): What happens to a poison unit. `"park"`, the default, stops the job and
                puts it in quarantine. `"defer"` finishes the stage's other units first, and then
                parks the job. `"skip"` leaves the unit out and continues. `"raise"` raises
                `UnitFailed` in the job function.
            max_poisoned (int | str): How many units of one stage may be skipped or deferred: a
                count, or a share such as `"1%"`. One more parks the job. Defaults to 10.
            transient (type | Sequence[type]): Exception types to treat like `RetryLater`: the unit
                is retried later, and uses no attempt.
            retry_for (float | timedelta): How long in total `RetryLater` and `transient` errors may
                postpone one unit before it becomes a poison unit. Defaults to an hour.
            unit_timeout (float | timedelta): How long one attempt of a unit may run. Only the
                prefork pool can stop every kind of unit.
            unit_memory (int | str): How much memory the process and its subprocesses may use while
                a unit runs: bytes, or text such as `"2GiB"`. Needs the prefork pool.
            escalate_to (str): The queue that the job moves to once it has run out of memory.
            checkpoint (str): When progress is stored. `"each"`, the default, stores it after every
                unit. `"auto"` lets cheap units share a checkpoint, which is faster, but a crash
                runs all units since the last checkpoint again.
            checkpoint_after (Cost): Under `checkpoint="auto"`, how much unsaved work triggers a
                checkpoint. Defaults to 500 ms or $0.01, whichever comes first. On a slow store the
                time is longer.
            cost (Cost): What one unit costs. It counts towards `checkpoint_after` and
                `max_cost_usd`.
            limit (Limit | Sequence[Limit]): Rate or concurrency limits that each unit waits for.
            idempotent (bool): Pass `False` if a unit must not run twice, as with a payment. A crash
                during such a unit parks the job until an operator decides what to do, and an
                exception makes it a poison unit at once.
            exclusive (bool | Callable): `True` allows only one unfinished job of this task at a
                time, parked ones included. A function of the job's arguments allows one for each
                value that it returns.
            on_conflict (str): What a second exclusive job does: `"wait"`, the default, or `"skip"`,
                which ends it as `cancelled`.
            version (str): The version of the job's code, written into every record. Defaults to a
                hash of the file that defines the job.
            governance (Governance): The agent and policy versions to record for the audit trail.
            max_cost_usd (float): A budget. Once the job has spent this much, it is paused before
                its next unit.
            redact (Sequence[str] | Callable): More field names whose values are masked wherever
                arguments and failures are shown, or a function that takes text and returns it
                masked.

        Returns:
            The Celery task or, if called with options only, a decorator that makes it.

        Raises:
            UsageError: An option is invalid, or the function cannot be a job.

        Example:
            ```python
            @lz.job(on_poison="skip", unit_timeout=60)
            def thumbnails(job: Job, folder: str) -> int:
                return len(job.map("resize", resize, sources.files(folder)))

            thumbnails.delay("photos")
            ```
        """

        def decorate(fn: Callable[..., Any]) -> Any:
            ours, celerys = split_job_options(fn.__name__, options)
            definition = Definition(fn, ours, lambda: self._settings.retention)
            return register(self.app, definition, celerys)

        return decorate(fn) if fn else decorate


@overload
def shared_job(fn: JobFunction[P, R], /) -> JobTask[P, R]: ...


@overload
def shared_job(**options: Any) -> Callable[[JobFunction[P, R]], JobTask[P, R]]: ...


def shared_job(fn: Any = None, /, **options: Any) -> Any:
    """Define a job without importing the app, as Celery's `shared_task` does for a task.

    The job is registered with every app that has a `Lazaretto`, now or later.

    Args:
        fn: The job function.
        **options: The same options as for `Lazaretto.job`.

    Returns:
        A proxy for the current app's task or, if called with options only, a decorator.

    Example:
        ```python
        @shared_job(max_attempts=5)
        def send_invoices(job: Job) -> None:
            job.map("send", send_invoice, sources.queryset(Invoice.objects.all()))
        ```
    """

    def decorate(fn: Callable[..., Any]) -> Any:
        Definition(fn, split_job_options(fn.__name__, options)[0])  # to refuse a mistake at import
        _shared.append((fn, options))
        for lz in [*_instances]:
            lz.job(**options)(fn)

        def of_current_app() -> Any:
            if not hasattr(current_app, "lazaretto"):
                raise UsageError(
                    f"{fn.__name__} is a shared job, and the current Celery app has no Lazaretto. "
                    "Add lz = Lazaretto(app) beside your app, and import that module first."
                )
            name = options.get("name") or current_app.gen_task_name(fn.__name__, fn.__module__)
            return current_app.tasks[name]

        return Proxy(of_current_app)

    return decorate(fn) if fn else decorate
