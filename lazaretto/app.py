"""`Lazaretto`: settings in, and all the parts wired to one Celery app."""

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
from lazaretto.tasks.limit import Limit
from lazaretto.tasks.options import Cost, ExceptionTypes, Governance, split_job_options
from lazaretto.worker.task import JobTask, register

# These are imported when they are first used, since most processes only define and send jobs.
if TYPE_CHECKING:
    from lazaretto.operations.client import Client
    from lazaretto.operations.jobs import Jobs
    from lazaretto.operations.reviews import Reviews
    from lazaretto.quarantine.queue import Quarantine
    from lazaretto.worker.wiring import Wiring

P = ParamSpec("P")
R = TypeVar("R")

JobFunction = Callable[Concatenate[Job, P], R]


_instances: "weakref.WeakSet[Lazaretto]" = weakref.WeakSet()
_shared: list[tuple[Callable[..., Any], dict[str, Any]]] = []


class Lazaretto:
    """Gives a Celery app jobs, and every worker of that app a supervisor.

    An argument wins over `app.conf.lazaretto_<name>`, which wins over `LAZARETTO_<NAME>`. They are
    read when first needed, so the app may be configured after this.

    Args:
        app: the Celery app. It can have one Lazaretto.
        store: where logs are kept: `s3://bucket/prefix`, `postgresql://...` or `file://...`.
        redis_url: the Redis for leases and lists. By default the broker.
        lease_seconds: how long a worker may be silent before its jobs go to others. By default 10.
        retry_backoff_seconds: the wait after a first failure, which then doubles. By default 1.
        retention: how long finished jobs are kept, such as "30d". By default for ever.
        webhook_url: is sent a message when jobs are parked.
        memory_guard: such as "90%": once the worker's container has used that much of its memory,
            the largest unit is stopped. By default off.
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
        memory_guard: str | float | None = None,
    ) -> None:
        if hasattr(app, "lazaretto"):
            raise UsageError("This app has a Lazaretto already. Import that one.")
        self.app = app
        self._arguments = {
            "store": store,
            "redis_url": redis_url,
            "lease_seconds": lease_seconds,
            "retry_backoff_seconds": retry_backoff_seconds,
            "retention": retention,
            "webhook_url": webhook_url,
            "memory_guard": memory_guard,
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
        """Every job in the store: list, show, pause, resume, cancel, fork and audit."""
        return self._client.jobs

    @property
    def quarantine(self) -> "Quarantine":
        """The parked jobs: list, show and release."""
        return self._client.quarantine

    @property
    def reviews(self) -> "Reviews":
        """What jobs are waiting to hear from a person: list and answer."""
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
        """Make `fn(job, ...)` a Celery task that resumes at its next unit after any crash.

        The options up to `idempotent` are defaults, which a stage can override.

        Args:
            max_attempts: how many failures at one place poison it.
            on_poison: what becomes of a poisoned unit: "park", "defer", "skip" or "raise".
            max_poisoned: how many units of a stage may be set aside, or a share such as "1%".
            transient: exception types that use no attempt, as `RetryLater` does not.
            retry_for: how long one unit may be put off in all, as seconds or a `timedelta`.
            unit_timeout: how long one unit may run.
            unit_memory: how much memory its process may use, as bytes or "2GiB".
            escalate_to: the job's queue once it has run out of memory.
            checkpoint: "each" saves every unit. "auto" lets cheap ones share a checkpoint.
            checkpoint_after: how much work may go unsaved under "auto".
            cost: what redoing one unit costs.
            limit: one `Limit` or several, which every call of a unit waits for.
            idempotent: with False, a unit is never run twice unless a person says so.
            exclusive: True, or a function of the arguments: one such job at a time.
            on_conflict: whether a second exclusive job is to "wait" or "skip".
            version: is kept in every record. By default a hash of the job's file.
            governance: on whose authority the job acts, for its audit trail.
            max_cost_usd: the job is paused once it has spent this much.
            redact: more field names to mask in evidence, or a function from text to text.
            **task_options: go on to `app.task`, as `name` and `queue` do.
        """

        def decorate(fn: Callable[..., Any]) -> Any:
            ours, celerys = split_job_options(fn.__name__, options)
            return register(self.app, Definition(fn, ours), celerys)

        return decorate(fn) if fn else decorate


@overload
def shared_job(fn: JobFunction[P, R], /) -> JobTask[P, R]: ...


@overload
def shared_job(**options: Any) -> Callable[[JobFunction[P, R]], JobTask[P, R]]: ...


def shared_job(fn: Any = None, /, **options: Any) -> Any:
    """`@lz.job` for a module that cannot import the app: every app with a Lazaretto gets it.

    Args:
        **options: those of `Lazaretto.job`.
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
